import pytest
import torch

from vllm_kimi_plugin.kernels.routing import route


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "ranks", "block_m"),
    [(1, 8, 384, 1, 16), (1, 6, 256, 8, 16), (256, 16, 896, 1, 16), (700, 6, 16, 2, 128), (300, 16, 1500, 1, 32)],
)
def test_blocks_hold_each_local_slot_once(device, tokens, top_k, experts, ranks, block_m):
    generator = torch.Generator().manual_seed(tokens)
    # Skewed, with duplicates and with ids out of range on both sides.
    ids = (torch.rand(tokens, top_k, generator=generator) ** 3 * (experts + 2)).long() - 1
    expert_map = torch.where(torch.arange(experts) % ranks == 0, torch.arange(experts) // ranks, -1).int()
    local = torch.where((ids >= 0) & (ids < experts), expert_map[ids % experts], -1).flatten()

    routing = route(ids.to(device), expert_map.to(device) if ranks > 1 else None, experts // ranks, block_m)

    found, slots = torch.full_like(local, -1), routing.slots.cpu()
    for expert, first, end, _ in routing.blocks[: routing.block_count].tolist():
        block = slots[first : min(end, first + block_m)]
        assert len(block)
        assert (found[block] == -1).all()
        found[block] = expert
    assert torch.equal(found, local)
    assert torch.equal(routing.ranks.cpu() >= 0, local >= 0)
    assert routing.row_count == (local >= 0).sum()
