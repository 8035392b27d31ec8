"""Seeded random weights, for checks and benchmarks."""

import math

import torch

from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.number_format import E8M0_BIAS, NumberFormat
from vllm_kimi_plugin.formats.weight import QuantizedWeight, scale_dtype


def random_weight(
    number_format: NumberFormat, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
) -> QuantizedWeight:
    """Return a weight with every code, with scales over three binades, and with a scale of its own for each row.

    A product with unit-variance inputs has about unit variance. The tensors are on the
    generator's device, and `dtype` is the model's.
    """
    *rows, columns = shape
    device = generator.device
    codes = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8, device=device, generator=generator)
    exponents = torch.rand(*rows, columns // number_format.group_size, device=device, generator=generator) * 3 - 2
    if number_format == MXFP4:
        scales = (exponents.round_() + E8M0_BIAS).to(torch.uint8)
    else:
        scales = exponents.exp2_().to(scale_dtype(number_format, dtype))
    row_scales = (1 + torch.rand(*rows, device=device, generator=generator)) / (0.8 * number_format.largest)
    zero_points = None
    if number_format.has_zero_points:
        scales = scales.half().float()  # As checkpoints have them.
        zero_points = torch.randint(16, scales.shape, dtype=torch.uint8, device=device, generator=generator)
    return QuantizedWeight(number_format, codes, scales, row_scales * columns**-0.5, zero_points)


def checkpoint_like_weight(
    number_format: NumberFormat, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
) -> QuantizedWeight:
    """Return a random weight with nothing that the published checkpoints lack, so that other kernels are at their best.

    Only NVFP4 has a scale beyond its groups', and then one for each matrix. INT4 has no code -8, and Humming has a
    faster kernel for such weights.
    """
    weight = random_weight(number_format, shape, dtype, generator)
    power = round(math.log2(weight.row_scales.mean().item()))
    weight.row_scales.fill_(2.0**power if number_format == NVFP4 else 1)
    if number_format == MXFP4:
        weight.scales.sub_(-power)
    elif number_format.is_integer:
        weight.scales.mul_(2.0**power)
    if number_format == INT4:
        for nibble, zero in ((0x0F, 0x08), (0xF0, 0x80)):
            weight.codes.add_((weight.codes & nibble) == 0, alpha=zero)
    return weight
