"""The gated activation of an expert."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.shapes import Activation

_LOG2_E = tl.constexpr(math.log2(math.e))


def activation_constants(activation: Activation) -> dict[str, Any]:
    return {"LIMIT": activation.limit, "BETA": activation.beta, "LINEAR_BETA": activation.linear_beta}


def activate_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    limit, beta, linear_beta = activation
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if linear_beta is not None:
        up = linear_beta * torch.tanh(up / linear_beta)
    bounded = gate if beta is None else beta * torch.tanh(gate / beta)
    return bounded * torch.sigmoid(gate) * up


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """On AMD, the IEEE division of `tl.sigmoid` takes about ten instructions. A reciprocal root is one everywhere."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def _soft_clamp(x: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """BOUND * tanh(x / BOUND). Near zero the sigmoid form cancels, so a series takes over."""
    x *= 1.0 / BOUND
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0)))
    return BOUND * tl.where(square < 0.01, series, 2.0 * _sigmoid(2.0 * x) - 1.0)


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, BETA: tl.constexpr, LINEAR_BETA: tl.constexpr
) -> tl.tensor:
    if LIMIT is not None:
        # A plain minimum would turn NaN into the limit.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    # The gate is finished first, or SiTU spills under Hopper's register cap.
    gate = _sigmoid(gate) * (gate if BETA is None else _soft_clamp(gate, BETA))
    return gate * (up if LINEAR_BETA is None else _soft_clamp(up, LINEAR_BETA))
