"""Seeded random weights, for checks and benchmarks."""

import torch

from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.formats.number_format import E8M0_BIAS, NumberFormat
from vllm_kimi_plugin.formats.weight import QuantizedWeight, scale_dtype


def random_weight(
    number_format: NumberFormat, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
) -> QuantizedWeight:
    """Every code, scales over three binades, and a scale of its own for each row.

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
    return QuantizedWeight(number_format, codes, scales, row_scales * columns**-0.5)
