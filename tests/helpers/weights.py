"""Weights with chosen scales."""

import torch

from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.formats.random import random_weight


def spread_weight(number_format, binades, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = random_weight(number_format, (64, 512), torch.bfloat16, generator)
    exponents = torch.randint(-binades, 1, weight.scales.shape, generator=generator)
    if number_format == MXFP4:
        weight.scales.copy_(exponents + torch.randint(40, 200, (64, 1), generator=generator))
    else:
        weight.scales.copy_(weight.scales.float() * 2.0 ** (exponents + 7))
    return weight


def set_scales(weight, groups, exponent):
    weight.scales[..., groups] = torch.tensor(127 + exponent if weight.format == MXFP4 else 2.0**exponent)
