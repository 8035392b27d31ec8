"""The exact reader, for every code and scale, within the ranges that docs/dev/numerics.md gives."""

import pytest
import torch

from tests.helpers.kernels.cases import TILE, each_format, fitted, ones
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import Reference

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
each_path = pytest.mark.parametrize(
    ("dtype", "portable"),
    [(BF16, False), (F16, False), (F32, False), (BF16, True)],
    ids=["bfloat16", "float16", "float32", "portable"],
)


def with_every_code(number_format, scales, device):
    """128 columns. Each run of 16 holds every code, and starts one code later than in the row above."""
    codes = ((torch.arange(len(scales))[:, None] + torch.arange(128)) % 16).to(torch.uint8)
    parts = codes[:, 0::2] | codes[:, 1::2] << 4, scales, torch.ones(len(scales))
    return QuantizedWeight(number_format, *(part.to(device) for part in parts))


def read_back(weight, gpu, dtype, portable=False):
    """The product with an identity matrix, in float32, so that no rounding hides a wrong bit."""
    layout = Layout(weight.format, "w4a16", gpu.arch, portable)
    x = torch.eye(128, dtype=dtype, device=weight.codes.device)
    out = x.new_full((128, weight.rows), 12345.0, dtype=F32)
    linear(out, x, pack(weight[None], layout), layout, fitted(TILE._replace(block_m=64), layout, dtype))
    return out.T


def assert_exact(weight, gpu, dtype, portable=False):
    torch.testing.assert_close(read_back(weight, gpu, dtype, portable), weight.dequantize(), rtol=0, atol=0)


def assert_rounded_once(weight, gpu, dtype, portable=False):
    """It also equals the torch reference, which receipts and the start-up check rely on."""
    layout, result = Layout(INT4, "w4a16", gpu.arch, portable), read_back(weight, gpu, dtype, portable)
    torch.testing.assert_close(result, Reference.of(layout, False).round_weight(weight, dtype), rtol=0, atol=0)
    exact, operand = weight.dequantize(), layout.operand_dtype(dtype)
    largest = weight.scales.float().abs().amax(1, keepdim=True)
    if operand == F16:
        assert ((result - exact).abs() <= torch.maximum(exact.abs() * 2.0**-11, largest * 2.0**-14)).all()
    else:
        in_range = (weight.scales.float().abs() >= largest * 2.0**-28).repeat_interleave(32, 1)
        assert torch.equal(result[in_range], exact.to(operand).float()[in_range])


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def int4_weight(scales, dtype, device):
    """Without the scales whose weights overflow, or are beyond any model's."""
    sizes = scales.float().abs()
    scales = scales[(sizes * 8).to(dtype).isfinite() & ((sizes == 0) | (sizes.log2().abs() < 97))]
    return with_every_code(INT4, torch.cat([scales, scales[: -len(scales) % 4]]).view(-1, 4), device)


@each_path
def test_every_nvfp4_weight(gpu, device, dtype, portable):
    """Negative, zero and subnormal scales too, each in every group of a step."""
    finite = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], dtype=torch.uint8)
    scales = torch.stack([finite.roll(37 * group) for group in range(8)], 1).view(torch.float8_e4m3fn)
    assert_exact(with_every_code(NVFP4, scales, device), gpu, dtype, portable)


@each_path
def test_every_mxfp4_weight(gpu, device, dtype, portable):
    """Every exponent as its row's largest, beside ones as far below it as the dtype reaches."""
    reach = 26 if Layout(MXFP4, "w4a16", gpu.arch, portable).operand_dtype(dtype) == F16 else 118
    largest = torch.arange(225)
    scales = torch.stack([largest, largest - 1, largest - largest % reach, largest - reach], 1)
    assert_exact(with_every_code(MXFP4, scales.clamp(min=0).to(torch.uint8), device), gpu, dtype, portable)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.slow)], ids=str)
def test_every_int4_weight(gpu, device, dtype):
    """Both signs, and every tie."""
    assert_rounded_once(int4_weight(every_value(dtype), dtype, device), gpu, dtype)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_int4_groups_far_below_their_rows_largest(gpu, device, dtype):
    mantissas, falls = torch.arange(128, 256) / 256, torch.arange(128) % 24
    scales = torch.stack([mantissas.roll(9), -mantissas / 64, mantissas * (-falls).exp2(), mantissas.flip(0) / 32], 1)
    weight = with_every_code(INT4, scales.bfloat16().to(dtype), device)
    assert_rounded_once(weight, gpu, dtype)
    if Layout(INT4, "w4a16", gpu.arch).operand_dtype(dtype) == F16:
        assert_exact(weight[falls <= 6], gpu, dtype)


@pytest.mark.parametrize(
    ("scale_dtype", "dtype", "portable"),
    [(F16, BF16, False), (F32, BF16, False), (BF16, F16, False), (F32, F32, False), (BF16, BF16, True)],
    ids=str,
)
def test_int4_scales_of_any_dtype(gpu, device, scale_dtype, dtype, portable):
    scales = every_value(F16)[::67].to(scale_dtype)
    if scale_dtype == F32:
        scales = torch.cat([scales[::2], scales[1::2] / 3])
    assert_rounded_once(int4_weight(scales, dtype, device), gpu, dtype, portable)


@each_format
def test_a_nan_scale_spoils_its_row_and_no_other(gpu, device, number_format):
    weight = ones(number_format, (3, 128), device)
    weight.scales.view(torch.uint8)[1, :2] = 0xFF
    result = read_back(weight, gpu, BF16)
    assert result[1].isnan().all()
    assert (result[::2] == 1).all()
