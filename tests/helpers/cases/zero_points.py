"""INT4 with zero points or float16 scales, in each size of group, through both readers."""

import pytest
import torch

from tests.helpers.kernels import float64
from tests.helpers.kernels.cases import TILE, MoECase, each_backend, fitted
from vllm_kimi_plugin.formats import INT4_FP16, INT4_ZP
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.config import MoEConfig
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape

_COLUMNS = 256


def every_code_and_zero_point(number_format, device):
    """Each group has every code, and 16 rows give it every zero point. A third of the scales are negative."""
    weight = random_weight(number_format, (32, _COLUMNS), torch.bfloat16, torch.Generator().manual_seed(0))
    rows, groups = torch.arange(32)[:, None], torch.arange(weight.scales.shape[1])
    codes = ((rows + torch.arange(_COLUMNS)) % 16).byte()
    weight.scales.view(-1)[::3] *= -1
    zero_points = ((rows + 5 * groups) % 16).byte() if number_format.has_zero_points else None
    parts = codes[:, 0::2] | codes[:, 1::2] << 4, weight.scales, torch.ones(32), zero_points
    return QuantizedWeight(number_format, *parts).map(lambda tensor: tensor.to(device))


def as_read(weight, layout, dtype=torch.bfloat16):
    x = torch.eye(_COLUMNS, dtype=dtype, device=weight.codes.device)
    out = x.new_full((_COLUMNS, weight.rows), torch.nan, dtype=torch.float32)
    linear(out, x, pack(weight[None], layout), layout, fitted(TILE._replace(block_m=64), layout, dtype))
    return out.T


def assert_reads_every_weight(gpu, device, number_format, backend, portable=False, dtype=torch.bfloat16):
    """Against arithmetic in float64, and against the reference that the start-up check relies on."""
    layout = Layout(number_format, backend, gpu.arch, portable)
    weight = every_code_and_zero_point(number_format, device)
    result, expected = as_read(weight, layout, dtype), float64.matrix(weight.map(torch.Tensor.cpu), layout.is_fp8)
    if not layout.is_fp8:
        expected = expected.to(layout.operand_dtype(dtype))
    # An identity matrix in FP8 is 448 and a scale that undoes it.
    bounds = {"rtol": 1e-6 * layout.is_fp8, "atol": 0}
    torch.testing.assert_close(result.cpu(), expected.float(), **bounds)
    torch.testing.assert_close(result, Reference.of(layout, layout.is_fp8).round_weight(weight, dtype), **bounds)


@each_backend
@pytest.mark.parametrize("number_format", [*INT4_ZP.values(), *INT4_FP16.values()], ids=str)
def test_every_code_with_every_zero_point(gpu, device, number_format, backend):
    assert_reads_every_weight(gpu, device, number_format, backend)


@pytest.mark.parametrize(
    ("backend", "portable", "dtype"),
    [("w4a16", True, torch.bfloat16), ("w4a8", True, torch.bfloat16), ("w4a16", False, torch.float32)],
    ids=str,
)
def test_zero_points_on_the_slower_ways(gpu, device, backend, portable, dtype):
    assert_reads_every_weight(gpu, device, INT4_ZP[64], backend, portable, dtype)


@each_backend
def test_groups_with_zero_points_far_below_their_rows_largest(gpu, device, backend):
    """One is zero, and one has a scale that is not finite, which spoils its row and no other."""
    weight, layout = every_code_and_zero_point(INT4_ZP[64], device), Layout(INT4_ZP[64], backend, gpu.arch)
    weight.scales[:, 1] *= (-torch.arange(32.0, device=device)).exp2()
    weight.scales[::2, 2] = 0
    expected = Reference.of(layout, layout.is_fp8).round_weight(weight, torch.bfloat16)
    peaks = weight.dequantize().abs().amax(1, keepdim=True)
    assert ((expected - weight.dequantize()).abs() <= peaks * (2**-4 if layout.is_fp8 else 2**-11)).all()
    weight.scales[31, 3], expected[31] = torch.inf, torch.nan
    torch.testing.assert_close(as_read(weight, layout), expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("backend", "size", "down"),
    [("w4a8", 128, {"unroll": 2}), ("w4a16", 64, {"unroll": 2, "repeat": 2, "block_n": 64}), ("w4a16", 128, None)],
    ids=["short", "wide", "unsorted"],
)
def test_each_down_kernel_with_zero_points(gpu, device, backend, size, down):
    case = MoECase.random(Layout(INT4_ZP[size], backend, gpu.arch), MoEShape(3, 2, 128, 256), 3, device)
    result = case.run(MoEConfig(TILE, TILE._replace(**down or {}), unsorted=not down))
    assert relative_error(result, case.expected()) < 0.02
