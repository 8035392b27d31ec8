"""Which die of an AMD GPU gets which of gate/up's tiles."""

from itertools import product

import pytest
import torch
import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.config import XCDS
from vllm_kimi_plugin.kernels.moe.gate_up import tile_by_die


@triton.jit
def _places(out_ptr, block_count, DIES: tl.constexpr):
    tile, block = tile_by_die(block_count, DIES)
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(out_ptr + 2 * program, tile)
    tl.store(out_ptr + 2 * program + 1, block)


@pytest.mark.parametrize("tiles", [1, 3, 4])
@pytest.mark.parametrize("blocks", [0, 5, 19, 32])
def test_each_die_takes_one_run_of_whole_blocks(device, tiles, blocks):
    places = torch.empty(32 * tiles, 2, dtype=torch.int32, device=device)
    _places[tiles, 32](places, blocks, XCDS)
    # Programs go to the dies in turn.
    taken = [(block, tile, program % XCDS) for program, (tile, block) in enumerate(places.tolist()) if block < blocks]
    share = -(-blocks // XCDS)
    assert sorted(taken) == [(block, tile, block // share) for block, tile in product(range(blocks), range(tiles))]
