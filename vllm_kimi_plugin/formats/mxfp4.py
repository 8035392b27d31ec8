"""MXFP4: E2M1 values and a power-of-two scale per 32."""

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.weight import E2M1_VALUES, NumberFormat

EXPONENT_BIAS = 127


def _decode_scales(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


MXFP4 = NumberFormat("mxfp4", 32, E2M1_VALUES, torch.uint8, _decode_scales)
