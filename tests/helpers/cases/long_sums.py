"""A case for devices that sum as hardware does."""

from tests.helpers.cases.linear import multiply
from tests.helpers.kernels.cases import TILE, reference_for
from tests.helpers.kernels.long_sums import each_long_sum
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.reference import relative_error


@each_long_sum
def test_long_sums_keep_their_precision(gpu, device, case):
    layout, (x, weight) = Layout(MXFP4, "w4a8", gpu.arch), case.operands(device)
    result = multiply(x, weight, layout, TILE._replace(split_k=case.split_k))
    limit = 0.001 if gpu.arch.is_amd else case.hopper_limit
    assert relative_error(result, reference_for(layout).linear(x, weight)) < limit
