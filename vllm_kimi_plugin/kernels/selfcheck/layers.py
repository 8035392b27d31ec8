"""Run kernels against the torch reference on the real device, with random weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.formats import NumberFormat
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.schedule import by_reader
from vllm_kimi_plugin.kernels.selfcheck.batched import try_batched
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.selfcheck.routing import check_routing
from vllm_kimi_plugin.kernels.selfcheck.trial import ExpertSample, random_tokens, try_linear
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape, Shape


@contextmanager
def _naming(config: object) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        raise MismatchError(f"{error} with {config}") from None


def _signed_weight(
    number_format: NumberFormat, shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
) -> QuantizedWeight:
    """Random, with every third INT4 scale negative, since the readers take that sign at run time."""
    weight = random_weight(number_format, shape, dtype, generator)
    if number_format.is_integer:
        weight.scales.view(-1)[::3] *= -1
    return weight


def _among(sample: PackedWeight, places: list[int], experts: int) -> PackedWeight:
    """In tensors of the layer's real size, which decides what Triton compiles. The other experts are never read."""
    whole = PackedWeight(*(part.new_empty(experts, *part.shape[1:]) for part in sample))
    for target, part in zip(whole, sample, strict=True):
        for place, expert in zip(places, part, strict=True):
            target[place] = expert
    return whole


def _random_map(shape: MoEShape, generator: torch.Generator) -> Tensor | None:
    if shape.expert_parallel == 1:
        return None
    places = torch.randperm(shape.experts, dtype=torch.int32, device=generator.device, generator=generator)
    return places.masked_fill_(places >= shape.local_experts, -1)


def _run(
    kernel: MoEKernel, packed: list[PackedWeight], expert_map: Tensor | None, x: Tensor, *routes: Tensor
) -> Tensor:
    (w13, w2), (weights, ids) = packed, routes
    out = torch.full_like(x, torch.nan)
    kernel(out, x, w13, w2, weights, ids, expert_map)
    return out


def _token_counts(config: MoEConfig, top_k: int) -> list[int]:
    """For experts that get a third of the slots each: a full block and a third of one, then each shorter tile."""
    block_m = config.gate_up.block_m
    heights = {tile.block_m >> i for tile in (config.gate_up, config.down) for i in range(1, tile.heights)}
    shorter = [max(1, 9 * height // (4 * top_k)) for height in sorted(heights) if height < block_m // 2]
    return [max(2, -(-4 * block_m // top_k)), *shorter]


def check_moe(
    layout: Layout,
    shape: MoEShape,
    configs: Iterable[MoEConfig],
    dtype: torch.dtype,
    device: torch.device | str,
    batched: bool = False,
) -> float:
    """Return the largest error, or raise. The layer has its real size, and its first and last experts have weights.

    With `batched`, each config runs in that format too.
    """
    generator, configs = torch.Generator(device).manual_seed(0), list(dict.fromkeys(configs))
    expert_map = _random_map(shape, generator)
    for block_m in {config.gate_up.block_m for config in configs}:
        check_routing(shape, expert_map, block_m, generator, layout.overlaps_launches)

    places = sorted({0, shape.local_experts - 1})
    w13 = _signed_weight(layout.format, (len(places), 2 * shape.intermediate, shape.hidden), dtype, generator)
    w2 = _signed_weight(layout.format, (len(places), shape.hidden, shape.intermediate), dtype, generator)
    packed = [_among(one, places, shape.local_experts) for one in (pack(w13, layout, gated=True), pack(w2, layout))]
    *chosen, elsewhere = [*places, -1] if expert_map is None else map(expert_map.tolist().index, [*places, -1])
    experts = ExpertSample(chosen, w13, w2, shape.activation, Reference.of(layout, layout.is_fp8))
    # A third of the slots go to no expert here.
    choices = torch.tensor([chosen[-1], chosen[0], -1, chosen[-1], chosen[0], elsewhere], device=device).int()
    errors = []
    for config, tokens in [(one, count) for one in configs for count in _token_counts(one, shape.top_k)]:
        weights = torch.rand(tokens, shape.top_k, dtype=torch.float32, device=device, generator=generator)
        ids = choices[torch.randperm(weights.numel(), device=device, generator=generator) % 6].view_as(weights)
        kernel = MoEKernel(layout, shape.activation, (config,) * len(TOKEN_BUCKETS))
        x = experts.inputs(tokens, dtype, generator)
        with _naming(config):
            errors.append(experts.try_kernel(partial(_run, kernel, packed, expert_map), x, weights, ids))
            if batched and not config.unsorted:
                buffer = x.new_empty(shape.local_experts, tokens * shape.top_k // 3 + 1, shape.hidden)
                errors.append(try_batched(kernel, packed, experts, places, buffer, tokens, shape.top_k, generator))
    return max(errors)


def check_linear(
    layout: Layout, shape: LinearShape, tiles: Iterable[Tile], dtype: torch.dtype, device: torch.device | str
) -> float:
    """Return the largest error, or raise."""
    generator = torch.Generator(device).manual_seed(0)
    weight = _signed_weight(layout.format, shape, dtype, generator)
    packed = pack(weight[None], layout)
    errors = []
    for tile in dict.fromkeys(tiles):
        kernel = LinearKernel(layout, shape.outputs, (tile,) * len(TOKEN_BUCKETS))
        x = random_tokens(tile.block_m + 3, shape.inputs, generator).to(dtype)
        with _naming(tile):
            errors.append(try_linear(partial(kernel, weight=packed), kernel.reference, x, weight))
    return max(errors)


def check_layer(
    layout: Layout,
    shape: Shape,
    configs: Iterable[Any],
    dtype: torch.dtype,
    device: torch.device | str,
    batched: bool = False,
) -> float:
    """Check a random layer, and return the largest error. For `adaptive`, each reader of the schedule is checked."""
    if layout.is_adaptive:
        readers = by_reader(layout, tuple(configs))
        return max(check_layer(reader, shape, schedule, dtype, device, batched) for reader, schedule in readers)
    if isinstance(shape, MoEShape):
        return check_moe(layout, shape, configs, dtype, device, batched)
    return check_linear(layout, shape, configs, dtype, device)
