import pytest
import torch

from vllm_kimi_plugin.kernels.moe.routing import route
from vllm_kimi_plugin.kernels.shapes import MAX_EXPERTS


def experts_of_slots(routing, block_m):
    """Read back from the blocks, which must hold no slot twice. -1 for a slot in none."""
    slots = routing.slots.cpu()
    found = torch.full_like(slots, -1)
    for expert, first, end, _ in routing.blocks[: routing.block_count].tolist():
        block = slots[first : min(end, first + block_m)]
        assert len(block)
        assert (found[block] == -1).all()
        found[block] = expert
    assert torch.equal(routing.ranks.cpu() >= 0, found >= 0)
    assert routing.row_count.item() == (found >= 0).sum()
    return found.tolist()


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "ranks", "block_m"),
    [
        (1, 8, 384, 1, 16),
        (1, 6, 256, 8, 16),
        (256, 16, 896, 1, 16),
        (700, 6, 16, 2, 128),
        (300, 16, 1500, 1, 32),
        (100, 8, MAX_EXPERTS, 1, 16),
    ],
)
def test_blocks_hold_each_local_slot_once(device, tokens, top_k, experts, ranks, block_m):
    generator = torch.Generator().manual_seed(tokens)
    # Skewed, with duplicates and with ids out of range on both sides.
    ids = (torch.rand(tokens, top_k, generator=generator) ** 3 * (experts + 2)).long() - 1
    expert_map = torch.where(torch.arange(experts) % ranks == 0, torch.arange(experts) // ranks, -1).int()
    local = torch.where((ids >= 0) & (ids < experts), expert_map[ids % experts], -1).flatten()

    routing = route(ids.to(device), expert_map.to(device) if ranks > 1 else None, experts // ranks, block_m)
    assert experts_of_slots(routing, block_m) == local.tolist()


def test_ids_and_the_expert_map_may_be_strided_or_misaligned(device):
    ids = torch.tensor([[0, 2], [1, 3]], device=device).T
    maps = torch.tensor([0, -1, 0, 1, 1, -1, 1, 0], dtype=torch.int32, device=device)
    assert experts_of_slots(route(ids, maps[1::2], 2, 16), 16) == [-1, 1, -1, 0]
    assert experts_of_slots(route(ids, maps[1:5], 2, 16), 16) == [-1, 0, 1, 1]
    assert experts_of_slots(route(ids, maps[3].expand(4), 2, 16), 16) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("dtype", "ids", "expert_map", "expected"),
    [
        (torch.int64, [2**32 + 1, 1 - 2**32, 1], None, [-1, -1, 1]),
        (torch.uint32, [2**32 - 1, 0, 1], None, [-1, 0, 1]),
        (torch.uint8, [255, 0, 1], None, [255, 0, 1]),
        (torch.int64, [0, 1, 2], [2**32, 256, 255], [-1, -1, 255]),
    ],
)
def test_no_index_wraps_or_points_past_the_experts(device, dtype, ids, expert_map, expected):
    ids, expert_map = torch.tensor([ids], dtype=dtype).to(device), expert_map and torch.tensor(expert_map).to(device)
    assert experts_of_slots(route(ids, expert_map, 256, 16), 16) == expected


def test_too_many_experts_are_refused(device):
    with pytest.raises(ValueError, match="32769 experts on this rank are over the kernels' limit of 32768"):
        route(torch.zeros(1, 1, dtype=torch.int32, device=device), None, MAX_EXPERTS + 1, 16)
