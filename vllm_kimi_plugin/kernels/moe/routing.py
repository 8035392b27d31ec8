"""Sort (token, expert) pairs by expert, and cut them into blocks of one expert each.

A slot is `token * top_k + choice`. A row is a slot's place in the sorted order. The order within
an expert varies from run to run, and no result depends on it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.config import overlap_arguments
from vllm_kimi_plugin.kernels.gemm.overlap import wait_for_previous
from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch
from vllm_kimi_plugin.kernels.launch.steps import launch, zero
from vllm_kimi_plugin.kernels.shapes import MAX_EXPERTS

_SLOTS_AT_ONCE = 1024
_ONE_PROGRAM_SLOTS = 4096
SPAN_ROWS = tl.constexpr(512)
"""Holds all of an expert's rows unless routing is skewed, and keeps a popular expert from ending up on one program."""
# int32 entries that fill the smallest shared memory, gfx942's.
_LARGEST_TABLE = tl.constexpr(2**14)


class Routing(NamedTuple):
    """A batch's slots, which are its token-expert pairs, sorted by expert into rows and cut into blocks."""

    slots: Tensor
    """The slot of each row."""
    blocks: Tensor
    """[most blocks, 4]: expert, first row, end row, unused."""
    block_count: Tensor
    row_count: Tensor
    ranks: Tensor
    """Each slot's place among its expert's, or -1 if no expert here takes it."""
    spans: Tensor | None = None
    """For large batches: the rows cut again as for `blocks`, SPAN_ROWS at a time."""
    span_count: Tensor | None = None

    def block_pointers(self) -> dict[str, Tensor]:
        """Return, by name, the arguments through which a GEMM finds its rows."""
        return {"slots_ptr": self.slots, "blocks_ptr": self.blocks, "block_count_ptr": self.block_count}

    def most_blocks(self, experts: int, block_rows: int) -> PerBatch:
        """Return how many blocks or spans a GEMM's grid must cover. Only the device knows how many there are."""
        return PerBatch(len(self.slots), lambda slot_count: _most_blocks(slot_count, experts, block_rows))


def _most_blocks(slot_count: int, experts: int, block_rows: int) -> int:
    return min(slot_count, experts + slot_count // block_rows)


@triton.jit
def load_indices(pointers: tl.tensor, mask: tl.tensor, end: tl.tensor) -> tl.tensor:
    """int32, and -1 for any outside [0, end). They are compared first, so that narrowing brings none into range."""
    indices = tl.load(pointers, mask=mask, other=0)
    return tl.where(mask & (indices >= 0) & (indices < end), indices.to(tl.int32), -1)


@triton.jit
def _local_experts(
    ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, slots: tl.tensor, slot_count: tl.tensor, global_experts: tl.tensor,
    local_experts: tl.tensor,
) -> tl.tensor:  # fmt: skip
    ids = load_indices(ids_ptr + slots, slots < slot_count, global_experts)
    if expert_map_ptr is not None:
        ids = load_indices(expert_map_ptr + ids, ids >= 0, local_experts)
    return ids


@triton.jit
def _look_up(table: tl.tensor, experts: tl.tensor) -> tl.tensor:
    if table.shape[0] <= _LARGEST_TABLE:
        return tl.gather(table, experts, 0)
    else:
        even, odd = table.reshape(table.shape[0] // 2, 2).split()
        return tl.where(experts % 2 == 0, tl.gather(even, experts // 2, 0), tl.gather(odd, experts // 2, 0))


@triton.jit(
    do_not_specialize=[
        "ids_ptr", "expert_map_ptr", "slot_count", "global_experts", "local_experts", "block_m", "most_blocks",
        "counting", "placing",
    ]
)  # fmt: skip
def _route_kernel(
    ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, counts_ptr: tl.tensor, slots_ptr: tl.tensor, blocks_ptr: tl.tensor,
    block_count_ptr: tl.tensor, row_count_ptr: tl.tensor, ranks_ptr: tl.tensor,
    slot_count: tl.tensor, global_experts: tl.tensor, local_experts: tl.tensor, block_m: tl.tensor,
    most_blocks: tl.tensor, counting: tl.tensor, placing: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Counting and placing need a barrier between them: a lone program's, or the end of a launch."""
    wait_for_previous(PDL)
    if counting + placing == 2:
        tl.store(counts_ptr + tl.arange(0, EXPERTS), 0)
    tl.debug_barrier()

    start = tl.program_id(0) * BLOCK
    while start < slot_count * counting:
        slots = start + tl.arange(0, BLOCK)
        experts = _local_experts(ids_ptr, expert_map_ptr, slots, slot_count, global_experts, local_experts)
        ranks = tl.atomic_add(counts_ptr + experts, 1, mask=experts >= 0, sem="relaxed")
        tl.store(ranks_ptr + slots, tl.where(experts >= 0, ranks, -1), mask=slots < slot_count)
        start += tl.num_programs(0) * BLOCK
    tl.debug_barrier()
    if placing == 0:
        return
    # A second row of programs writes the spans, behind the blocks. Whatever else it stores is the same.
    block_m = tl.where(tl.program_id(1) == 0, block_m, SPAN_ROWS)
    blocks_ptr += tl.program_id(1) * 4 * most_blocks
    block_count_ptr += tl.program_id(1) * 4

    counts = tl.load(counts_ptr + tl.arange(0, EXPERTS), volatile=True)
    block_counts = (counts + block_m - 1) // block_m
    end_rows = tl.cumsum(counts, 0)
    first_blocks = tl.cumsum(block_counts, 0) - block_counts
    if tl.program_id(0) == 0:
        tl.store(row_count_ptr, tl.sum(counts, 0))
        tl.store(block_count_ptr, tl.sum(block_counts, 0))

    start = tl.program_id(0) * BLOCK
    while start < slot_count:
        slots = start + tl.arange(0, BLOCK)
        experts = _local_experts(ids_ptr, expert_map_ptr, slots, slot_count, global_experts, local_experts)
        experts = tl.maximum(experts, 0)
        ranks = tl.load(ranks_ptr + slots, mask=slots < slot_count, other=-1)
        rows = _look_up(end_rows - counts, experts) + ranks
        tl.store(slots_ptr + rows, slots, mask=ranks >= 0)

        opens_block = (ranks >= 0) & (ranks % block_m == 0)
        block_ptrs = blocks_ptr + 4 * (_look_up(first_blocks, experts) + ranks // block_m)
        tl.store(block_ptrs, experts, mask=opens_block)
        tl.store(block_ptrs + 1, rows, mask=opens_block)
        tl.store(block_ptrs + 2, _look_up(end_rows, experts), mask=opens_block)
        start += tl.num_programs(0) * BLOCK


@triton.jit
def load_block(blocks_ptr: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(blocks_ptr + 4 * block), tl.load(blocks_ptr + 4 * block + 1), tl.load(blocks_ptr + 4 * block + 2)


def route(topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_m: int, pdl: bool = False) -> Routing:
    """Sort the slots by expert. An id that names none of the `experts` here, after `expert_map`, gets no row."""
    if experts > MAX_EXPERTS:
        raise ValueError(f"{experts} experts on this rank are over the kernels' limit of {MAX_EXPERTS}")
    topk_ids = topk_ids.contiguous()
    expert_map = None if expert_map is None else expert_map.contiguous()
    slot_count = PerBatch(topk_ids.numel())
    most_blocks, most_spans = (_most_blocks(int(slot_count), experts, rows) for rows in (block_m, SPAN_ROWS.value))

    def integers(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=topk_ids.device)

    slots, ranks, row_count = integers(slot_count), integers(slot_count), integers(1)
    # The two counts lie 16 bytes apart, since Triton would compile again for a misaligned one.
    blocks, block_counts = integers(most_blocks + most_spans, 4), integers(5)
    routing = Routing(slots, blocks[:most_blocks], block_counts[:1], row_count, ranks)
    counts = integers(triton.next_power_of_2(max(experts, _SLOTS_AT_ONCE)))
    if slot_count <= _ONE_PROGRAM_SLOTS:
        passes = [((1, 1), 1, 1)]
    else:
        programs = slot_count.in_pieces_of(_SLOTS_AT_ONCE)
        passes = [((programs, 1), 1, 0), ((programs, 2), 0, 1)]
        routing = routing._replace(spans=blocks[most_blocks:], span_count=block_counts[4:])
        zero(counts)
    global_experts = experts if expert_map is None else len(expert_map)
    for grid, counting, placing in passes:
        launch(
            _route_kernel, grid, ids_ptr=topk_ids, expert_map_ptr=expert_map, counts_ptr=counts, slots_ptr=slots,
            blocks_ptr=blocks, block_count_ptr=block_counts, row_count_ptr=row_count, ranks_ptr=ranks,
            slot_count=slot_count, global_experts=global_experts, local_experts=experts, block_m=block_m,
            most_blocks=most_blocks, counting=counting, placing=placing,
            EXPERTS=len(counts), BLOCK=_SLOTS_AT_ONCE, num_warps=8, **overlap_arguments(pdl),
        )  # fmt: skip
    return routing
