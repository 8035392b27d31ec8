import pytest
import torch

from tests.helpers.kernels.cases import TILE, each_backend, each_format, fitted, reference_for
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight, scale_dtype
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import relative_error


def multiply(x, weight, layout, tile=TILE):
    out = x.new_full((len(x), weight.rows), torch.nan)
    linear(out, x, pack(weight[None], layout), layout, fitted(tile, layout, x.dtype))
    return out


@each_format
@each_backend
@pytest.mark.parametrize("split_k", [1, 2])
def test_equals_the_reference(gpu, device, number_format, backend, split_k):
    layout, generator = Layout(number_format, backend, gpu.arch), torch.Generator(device).manual_seed(0)
    weight = random_weight(number_format, (72, 224), torch.bfloat16, generator)
    x = torch.randn(19, 224, generator=generator, device=device).bfloat16()
    result = multiply(x, weight, layout, TILE._replace(split_k=split_k))
    assert relative_error(result, reference_for(layout).linear(x, weight)) < 2e-3


@each_format
@each_backend
def test_every_code_with_every_scale(gpu, device, number_format, backend):
    """An identity matrix reads the weights back. Each row has one scale under test, beside a large one."""
    if number_format == NVFP4:
        scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
        largest = 448
    elif number_format == MXFP4:
        scales, largest = torch.arange(101, 128), 127
    else:  # Every bfloat16 mantissa with both signs, then a sweep into underflow.
        mantissas = torch.arange(128, 256) / 256
        scales, largest = torch.cat([mantissas, -mantissas, -(0.7 ** torch.arange(40)), torch.zeros(1)]), 1
    groups = torch.full((len(scales), 64 // number_format.group_size), largest, dtype=scales.dtype)
    groups[:, 1:3] = scales[:, None]
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8).repeat(len(scales), 4)
    groups = groups.to(device, scale_dtype(number_format, torch.bfloat16))
    weight = QuantizedWeight(number_format, codes.to(device), groups, torch.ones(len(scales), device=device))

    layout = Layout(number_format, backend, gpu.arch)
    result = multiply(torch.eye(64, dtype=torch.bfloat16, device=device), weight, layout, TILE._replace(block_m=32))
    assert torch.equal(result.T, reference_for(layout).round_weight(weight, torch.bfloat16).bfloat16())
    if backend == "w4a16" and number_format != INT4:
        assert torch.equal(result.T.float(), weight.dequantize())


def test_inputs_may_be_strided_or_misaligned(gpu, device):
    layout, generator = Layout(MXFP4, "w4a8", gpu.arch), torch.Generator(device).manual_seed(0)
    weight = random_weight(MXFP4, (16, 32), torch.bfloat16, generator)
    wide = torch.randn(3, 41, generator=generator, device=device).bfloat16()
    assert torch.equal(multiply(wide[:, 1:33], weight, layout), multiply(wide[:, 1:33].clone(), weight, layout))
