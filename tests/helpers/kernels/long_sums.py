"""Products over K2's 7,168 columns, and how far Hopper's FP8 sums may be off in them.

Its tensor cores cut each term to 13 bits below the largest, so terms of one sign lose more the longer the sum.
"""

from typing import NamedTuple

import pytest
import torch

from tests.helpers.kernels.cases import ones
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight


class LongSum(NamedTuple):
    one_sign: bool
    split_k: int
    hopper_limit: float

    def operands(self, device):
        """The same on every device."""
        generator = torch.Generator().manual_seed(0)
        x, weight = (
            torch.randn(4, 7168, generator=generator),
            random_weight(MXFP4, (32, 7168), torch.float32, generator),
        )
        if self.one_sign:
            return x.abs().to(device), ones(MXFP4, (1, 7168), device)
        parts = (part.to(device) for part in (weight.codes, weight.scales, weight.row_scales))
        return x.to(device), QuantizedWeight(MXFP4, *parts)


each_long_sum = pytest.mark.parametrize(
    "case",
    [LongSum(False, 1, 0.002), LongSum(True, 1, 0.13), LongSum(True, 8, 0.008)],
    ids=["both-signs", "one-sign", "one-sign-split"],
)
