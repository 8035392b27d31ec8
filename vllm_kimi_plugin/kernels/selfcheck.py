"""Run kernels against the torch reference on the real device."""

from collections.abc import Iterable
from typing import Any

import torch

from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.moe import moe
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape, Shape

# Gate and up then spread well past V4's limit of 10 and into SiTU's bend at 25.
_INPUT_SCALE = 12.0


class MismatchError(RuntimeError):
    pass


def tolerance(layout: Layout, dtype: torch.dtype, is_moe: bool) -> float:
    """The relative error that another order of summing can explain. Faults give 10% and more."""
    if layout.is_fp8:
        # Allows for Hopper's sums being 0.2% off (not measured), which tips some hidden values to the next FP8 number.
        return 0.04 if is_moe else 0.015
    return 1e-4 if dtype == torch.float32 else 0.01


def _compare(result: torch.Tensor, expected: torch.Tensor, allowed: float, config: object) -> float:
    error = relative_error(result, expected)
    if error > allowed:
        raise MismatchError(f"the result is {error:.2%} off the reference ({allowed:.2%} is allowed) with {config}")
    return error


def check_moe(
    layout: Layout, shape: MoEShape, configs: Iterable[MoEConfig], dtype: torch.dtype, device: torch.device | str
) -> float:
    """Return the largest error, or raise. Uses the layer's real matrix sizes, and two experts."""
    generator = torch.Generator(device).manual_seed(0)
    w13 = random_weight(layout.format, (2, 2 * shape.intermediate, shape.hidden), dtype, generator)
    w2 = random_weight(layout.format, (2, shape.hidden, shape.intermediate), dtype, generator)
    packed = pack(w13, layout, gated=True), pack(w2, layout)
    reference = Reference(layout.is_fp8, layout.arch.fnuz)
    errors = []
    for config in dict.fromkeys(configs):
        # Each expert fills one block and starts another; a third of the slots go to no expert.
        tokens = -(-4 * config.gate_up.block_m // shape.top_k)
        x = (torch.randn(tokens, shape.hidden, device=device, generator=generator) * _INPUT_SCALE).to(dtype)
        weights = torch.rand(tokens, shape.top_k, dtype=torch.float32, device=device, generator=generator)
        ids = (torch.randperm(weights.numel(), device=device, generator=generator) % 3 - 1).int().view_as(weights)
        out = torch.full_like(x, torch.nan)
        moe(out, x, *packed, weights, ids, None, shape.activation, layout, config)
        expected = reference.moe(x, w13, w2, weights, ids, None, shape.activation)
        errors.append(_compare(out, expected, tolerance(layout, dtype, is_moe=True), config))
    return max(errors)


def check_linear(
    layout: Layout, shape: LinearShape, tiles: Iterable[Tile], dtype: torch.dtype, device: torch.device | str
) -> float:
    """Return the largest error, or raise."""
    generator = torch.Generator(device).manual_seed(0)
    weight = random_weight(layout.format, shape, dtype, generator)
    packed = pack(weight[None], layout)
    tiles = list(dict.fromkeys(tiles))
    tokens = max(tile.block_m for tile in tiles) + 3
    x = torch.randn(tokens, shape.inputs, device=device, generator=generator).to(dtype)
    expected = Reference(layout.is_fp8, layout.arch.fnuz).linear(x, weight)
    errors = []
    for tile in tiles:
        rows = slice(tile.block_m + 3)
        out = torch.full_like(expected[rows], torch.nan)
        linear(out, x[rows], packed, layout, tile)
        errors.append(_compare(out, expected[rows], tolerance(layout, dtype, is_moe=False), tile))
    return max(errors)


def check_layer(
    layout: Layout, shape: Shape, configs: Iterable[Any], dtype: torch.dtype, device: torch.device | str
) -> float:
    if isinstance(shape, MoEShape):
        return check_moe(layout, shape, configs, dtype, device)
    return check_linear(layout, shape, configs, dtype, device)
