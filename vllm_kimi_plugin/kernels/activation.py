"""The gated activation of an expert."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Activation(NamedTuple):
    """SwiGLU, or with `limit` DeepSeek-V4's clamped SwiGLU, or with `beta` Kimi K3's SiTU."""

    limit: float | None = None
    beta: float | None = None
    linear_beta: float | None = None

    def constants(self) -> dict[str, Any]:
        return {"LIMIT": self.limit, "BETA": self.beta, "LINEAR_BETA": self.linear_beta}

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.linear_beta is not None:
            up = self.linear_beta * torch.tanh(up / self.linear_beta)
        bounded = gate if self.beta is None else self.beta * torch.tanh(gate / self.beta)
        return bounded * torch.sigmoid(gate) * up


@triton.jit
def _soft_clamp(x: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """BOUND * tanh(x / BOUND). Near zero the sigmoid form cancels, so a series takes over."""
    x *= 1.0 / BOUND
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0)))
    return BOUND * tl.where(square < 0.01, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr
) -> tl.tensor:
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT)
        up = tl.maximum(tl.minimum(up, LIMIT), -LIMIT)
    if LINEAR_BETA is not None:
        up = _soft_clamp(up, LINEAR_BETA)
    bounded = gate
    if BETA is not None:
        bounded = _soft_clamp(gate, BETA)
    return bounded * tl.sigmoid(gate) * up
