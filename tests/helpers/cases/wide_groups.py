"""INT4 in groups of 64 and 128, from a checkpoint's tensors on the device to a kernel's result."""

import torch

from tests.helpers.cases.linear import multiply
from tests.helpers.kernels.cases import MoECase, each_backend
from vllm_kimi_plugin.formats import INT4
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.reference import relative_error

_LIMITS = {"w4a16": 0.01, "w4a8": 0.08}


def stored(group_size, rows, columns, generator):
    """One expert's matrix as it is read, and what its tensors stand for."""
    options = {"generator": generator, "device": generator.device}
    codes = torch.randint(-8, 8, (1, rows, columns), dtype=torch.int8, **options)
    scales = (torch.rand(1, rows, columns // group_size, **options) * 4 - 9).exp2().bfloat16()
    dialect = Dialect(INT4, "test", codes_type="int8", scale_repeats=group_size // 32, unpacked=True)
    values = codes.view(rows, -1, group_size) * scales.float().view(rows, -1, 1)
    return read_weight(dialect, {"weight": codes, "weight_scale": scales}, [rows]), values.flatten(1)


@each_backend
def test_a_dense_layer_in_groups_of_64(gpu, device, backend):
    generator = torch.Generator(device).manual_seed(0)
    weight, values = stored(64, 72, 192, generator)
    x = torch.randn(5, 192, generator=generator, device=device).bfloat16()
    result = multiply(x, weight[0], Layout(INT4, backend, gpu.arch))
    assert relative_error(result, x.float() @ values.T) < _LIMITS[backend]


@each_backend
def test_experts_in_groups_of_128(gpu, device, backend):
    generator = torch.Generator(device).manual_seed(0)
    (w13, gate_up), (w2, down) = stored(128, 256, 256, generator), stored(128, 256, 128, generator)
    x = torch.randn(5, 256, generator=generator, device=device).bfloat16()
    routes = torch.ones(5, 1, device=device), torch.zeros(5, 1, dtype=torch.int32, device=device)
    gate, up = (x.float() @ gate_up.T).chunk(2, -1)
    result = MoECase(Layout(INT4, backend, gpu.arch), x, w13, w2, *routes).run()
    assert relative_error(result, (torch.nn.functional.silu(gate) * up) @ down.T) < _LIMITS[backend]
