"""The routing's result is made of integers, so it can be checked exactly, and over all experts."""

from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.kernels.moe.routing import SPAN_ROWS, Routing, route
from vllm_kimi_plugin.kernels.reference import local_ids
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.shapes import MoEShape

_CASES = ((1100, torch.int64), (4200, torch.int32))
"""A number of slots for each of the routing's paths. They share a kernel, which is compiled for each dtype of ids."""


def _is_cut_right(table: Tensor, length: Any, counts: list[int], rows: int) -> bool:
    pieces, first = [], 0
    for expert, count in enumerate(counts):
        pieces += [[expert, row, first + count] for row in range(first, first + count, rows)]
        first += count
    return int(length) == len(pieces) and table[: len(pieces), :3].tolist() == pieces


def _wrong_part(routing: Routing, ids: Tensor, experts: int, block_m: int) -> str | None:
    taken = (ids >= 0).nonzero()[:, 0]
    slots = routing.slots[: len(taken)].long()
    if int(routing.row_count) != len(taken) or not torch.equal(slots.sort().values, taken):
        return "set of rows"
    if (ids[slots].diff() < 0).any():
        return "order of rows"
    if not torch.equal(routing.ranks >= 0, ids >= 0):
        return "ranks"
    counts = ids[taken].bincount(minlength=experts).tolist()
    if not _is_cut_right(routing.blocks, routing.block_count, counts, block_m):
        return "blocks"
    if routing.spans is not None and not _is_cut_right(routing.spans, routing.span_count, counts, SPAN_ROWS.value):
        return "spans"
    return None


def check_routing(
    shape: MoEShape, expert_map: Tensor | None, block_m: int, generator: torch.Generator, pdl: bool = False
) -> None:
    for slot_count, dtype in _CASES:
        size = -(-slot_count // shape.top_k), shape.top_k
        ids = torch.randint(-1, shape.experts, size, dtype=dtype, device=generator.device, generator=generator)
        routing = route(ids, expert_map, shape.local_experts, block_m, pdl)
        if part := _wrong_part(routing, local_ids(ids, expert_map).flatten(), shape.local_experts, block_m):
            raise MismatchError(f"the routing of {len(ids)} tokens has the wrong {part}")
