"""Default kernel configs, from the GPU's size and the compiled code. `vllm-kimi tune` can replace them."""

from typing import Any

import torch

from vllm_kimi_plugin.hardware import GFX942, Gpu
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.shapes import STEP, LinearShape, MoEShape, Shape

# By block_m. A tall tile unpacks each weight once for many tokens; a short one keeps more loads in flight.
_NVIDIA_TILES = {
    16: Tile(16, 128, num_warps=4, num_stages=4),
    32: Tile(32, 128, num_warps=4, num_stages=4),
    64: Tile(64, 128, num_warps=4, num_stages=4),
    # With the cap, two programs share a multiprocessor, and one unpacks while the other multiplies.
    128: Tile(128, 128, num_warps=8, num_stages=4, max_registers=128),
}
# Triton lays AMD's warps along N, as the stored order needs, only where block_n is well above block_m.
_AMD_TILES = {
    16: Tile(16, 128, num_warps=4, num_stages=2),
    32: Tile(32, 128, num_warps=4, num_stages=2),
    64: Tile(64, 256, num_warps=4, num_stages=2),
    128: Tile(128, 256, num_warps=4, num_stages=2),
}

_SHORT_K_STEPS = 4
_FEWEST_STEPS_PER_SPLIT = 4
_FEWEST_STEPS_PER_TALL_SPLIT = 12
_DECODE_TOKENS = 256
_REPEATABLE_TOKENS = 512


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _base_tile(gpu: Gpu, layout: Layout, dtype: torch.dtype, rows: float, outputs: int) -> Tile:
    """For `rows` tokens to a block."""
    tiles = _AMD_TILES if gpu.arch.is_amd else _NVIDIA_TILES
    # Wider operands, and the portable lookup, need more registers and shared memory.
    tallest = 32 if layout.portable else 128 if layout.is_fp8 else 64 if dtype.itemsize == 2 else 16
    tile = tiles[next((height for height in tiles if rows <= height < tallest), tallest)]
    if outputs % tile.block_n or not layout.is_fp8:
        tile = tile._replace(block_m=min(tile.block_m, 64), block_n=128 if layout.is_fp8 or dtype.itemsize == 2 else 64)
    return tile if layout.is_fp8 and not layout.portable else tile._replace(num_stages=2)


def _fill_gpu(tile: Tile, gpu: Gpu, blocks: int, shape: LinearShape) -> Tile:
    """Cut the work finer until each unit has two programs, or a program would be mostly overhead."""
    outputs, inputs = shape.padded
    steps = inputs // STEP
    if blocks * outputs // tile.block_n >= 2 * gpu.units:
        return tile
    splits = [split for split in _divisors(steps) if steps // split >= _FEWEST_STEPS_PER_SPLIT] or [1]
    if tile.block_m <= 32:
        # On AMD, fewer warps stay along N.
        tile = tile._replace(block_n=64, num_warps=2 if gpu.arch.is_amd and tile.block_m > 16 else 4)
    programs = blocks * outputs // tile.block_n
    # The parts of a tall tile are large, so one program for each unit must do.
    wanted = gpu.units * (2 if tile.block_m <= 32 else 1)
    split = next((split for split in splits if programs * split >= wanted), splits[-1])
    if gpu.arch.is_amd and tile.block_m == 16 and programs * split < gpu.units:
        tile = tile._replace(block_n=32, num_warps=2)
    # Storing float32 parts would spill under a register cap.
    return tile._replace(split_k=split, max_registers=None) if split > 1 else tile


def _short_k_tile(tile: Tile, gpu: Gpu, layout: Layout, blocks: int, shape: LinearShape) -> Tile:
    """Storing the result outweighs the product, so take less of it at a time and walk along N."""
    outputs, inputs = shape.padded
    if gpu.arch.is_amd:
        # gfx942's bfloat16 atomics are branches, which a second stage would double.
        stages = 1 if gpu.arch == GFX942 and tile.block_m > 16 else 2
        tile = Tile(min(tile.block_m, 32), 128, num_warps=4, num_stages=stages)
    else:
        tile = Tile(min(tile.block_m, 64), 128, num_warps=8 if tile.block_m >= 64 else 4, num_stages=3)
    tile = tile._replace(unroll=inputs // STEP)
    tiles = outputs // tile.block_n
    repeats = [count for count in _divisors(tiles) if 4 <= count <= 8 and blocks * tiles // count >= 2 * gpu.units]
    if repeats:
        return tile._replace(repeat=repeats[0])
    if gpu.arch.is_amd and tile.block_m == 16:
        # With no loop, each warp's set-up counts against its few weights. The native instruction has room for that.
        return tile._replace(block_n=64, num_warps=4 if layout.is_native else 1)
    return tile


def moe_config(gpu: Gpu, layout: Layout, dtype: torch.dtype, shape: MoEShape, tokens: int) -> MoEConfig:
    slots = tokens * shape.top_k
    # Routing is uneven, and an expert that overflows its block reads its weights again.
    rows = 1.5 * slots / shape.experts
    gate_up = _base_tile(gpu, layout, dtype, rows, shape.gate_up.padded[0])
    down = _base_tile(gpu, layout, dtype, rows, shape.down.padded[0])
    local_slots = max(1, slots // shape.expert_parallel)
    blocks = max(min(local_slots, shape.local_experts), local_slots // gate_up.block_m)
    if shape.down.padded[1] <= _SHORT_K_STEPS * STEP and layout.is_fp8 and not layout.portable:
        down = _short_k_tile(down, gpu, layout, blocks, shape.down)
    elif tokens <= _DECODE_TOKENS:
        down = _fill_gpu(down, gpu, blocks, shape.down)
    if tokens <= _DECODE_TOKENS:
        gate_up = _fill_gpu(gate_up, gpu, blocks, shape.gate_up)
    # The fused sum rounds once for each expert, which only w4a8 can afford.
    return MoEConfig(gate_up, down, fused_sum=layout.is_fp8 and tokens > _DECODE_TOKENS)


def linear_tile(gpu: Gpu, layout: Layout, dtype: torch.dtype, shape: LinearShape, tokens: int) -> Tile:
    tile = _base_tile(gpu, layout, dtype, tokens, shape.padded[0])
    if tokens > _DECODE_TOKENS:
        return tile
    tile = _fill_gpu(tile, gpu, -(-tokens // tile.block_m), shape)
    if (
        tile.block_m > 64
        and tile.split_k > 1
        and shape.padded[1] // STEP // tile.split_k < _FEWEST_STEPS_PER_TALL_SPLIT
    ):
        # Storing the parts would outweigh the product. Shorter tiles make more programs too.
        return _fill_gpu(_base_tile(gpu, layout, dtype, 64, shape.padded[0]), gpu, -(-tokens // 64), shape)
    return tile


def default_schedule(
    gpu: Gpu, layout: Layout, dtype: torch.dtype, shape: Shape, repeatable: bool = False
) -> tuple[Any, ...]:
    """A config for each token bucket. With `repeatable`, a token's result has the same bits in every batch."""
    if isinstance(shape, LinearShape):
        if repeatable:
            return (_base_tile(gpu, layout, dtype, 32, shape.padded[0]),) * len(TOKEN_BUCKETS)
        return tuple(linear_tile(gpu, layout, dtype, shape, tokens) for tokens in TOKEN_BUCKETS)
    if repeatable:
        return (moe_config(gpu, layout, dtype, shape, _REPEATABLE_TOKENS)._replace(fused_sum=False),) * len(
            TOKEN_BUCKETS
        )
    return tuple(moe_config(gpu, layout, dtype, shape, tokens) for tokens in TOKEN_BUCKETS)
