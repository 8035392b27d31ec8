"""The routing's result is made of integers, so it can be checked exactly, and over all experts."""

import torch
from torch import Tensor

from vllm_kimi_plugin.kernels.bounds import MismatchError
from vllm_kimi_plugin.kernels.reference import local_ids
from vllm_kimi_plugin.kernels.routing import Routing, route
from vllm_kimi_plugin.kernels.shapes import MoEShape

_CASES = ((1100, torch.int64), (4200, torch.int32))
"""A number of slots for each of the routing's paths. They share a kernel, which is compiled for each dtype of ids."""


def _wrong_part(routing: Routing, ids: Tensor, experts: int, block_m: int) -> str | None:
    taken = (ids >= 0).nonzero()[:, 0]
    slots = routing.slots[: len(taken)].long()
    if int(routing.row_count) != len(taken) or not torch.equal(slots.sort().values, taken):
        return "set of rows"
    if (ids[slots].diff() < 0).any():
        return "order of rows"
    if not torch.equal(routing.ranks >= 0, ids >= 0):
        return "ranks"
    blocks, first = [], 0
    for expert, count in enumerate(ids[taken].bincount(minlength=experts).tolist()):
        blocks += [[expert, row, first + count] for row in range(first, first + count, block_m)]
        first += count
    if int(routing.block_count) != len(blocks) or routing.blocks[: len(blocks), :3].tolist() != blocks:
        return "blocks"
    return None


def check_routing(shape: MoEShape, expert_map: Tensor | None, block_m: int, generator: torch.Generator) -> None:
    for slot_count, dtype in _CASES:
        size = -(-slot_count // shape.top_k), shape.top_k
        ids = torch.randint(-1, shape.experts, size, dtype=dtype, device=generator.device, generator=generator)
        routing = route(ids, expert_map, shape.local_experts, block_m)
        if part := _wrong_part(routing, local_ids(ids, expert_map).flatten(), shape.local_experts, block_m):
            raise MismatchError(f"the routing of {len(ids)} tokens has the wrong {part}")
