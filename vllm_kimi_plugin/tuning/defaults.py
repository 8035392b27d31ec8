"""Default kernel configs, from the GPU's size and the compiled code. `vllm-kimi tune` can replace them."""

from typing import Any

import torch

from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels.config import MOST_DECODE_TOKENS, SHORT_K, TOKEN_BUCKETS, MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.schedule import AdaptiveSchedule, default_exact_tokens
from vllm_kimi_plugin.kernels.shapes import STEP, LinearShape, MoEShape, Shape

# A tall tile unpacks each weight once for many tokens; a short one keeps more loads in flight.
_NVIDIA_TILES = (
    Tile(16, 128, num_warps=4, num_stages=4),
    Tile(32, 128, num_warps=4, num_stages=4),
    Tile(64, 128, num_warps=4, num_stages=4),
    # With the cap, two programs share a multiprocessor, and one unpacks while the other multiplies.
    Tile(128, 128, num_warps=8, num_stages=4, max_registers=128),
)
# Triton lays AMD's warps along N, as the stored order needs, only where block_n is well above block_m.
_AMD_TILES = (
    Tile(16, 128, num_warps=4, num_stages=1, ring=4),
    Tile(32, 128, num_warps=4, num_stages=1, ring=4),
    Tile(64, 256, num_warps=4, num_stages=1, ring=2),
    Tile(128, 256, num_warps=4, num_stages=1, ring=2),
)

SIMDS = 4
"""In each of AMD's compute units."""
_FEWEST_STEPS_PER_SPLIT = 4
_FEWEST_EXACT_STEPS_ON_HOPPER = 6
_FEWEST_STEPS_PER_TALL_SPLIT = 12
_ALWAYS_UNSORTED_SLOTS, _MOST_UNSORTED_SLOTS = 16, 64
_PROGRAMS_PER_MULTIPROCESSOR = 5
_REPEATABLE_TOKENS = 512


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _is_scheduled(layout: Layout, dtype: torch.dtype) -> bool:
    """The portable variant and float32 are fallbacks. They get small, plain tiles that compile quickly."""
    return not layout.portable and (layout.is_fp8 or dtype.itemsize == 2)


def _base_tile(gpu: Gpu, layout: Layout, dtype: torch.dtype, rows: float, outputs: int) -> Tile:
    """For `rows` tokens to a block."""
    # Wider operands, and the portable lookup, need more registers and shared memory.
    is_float32 = not layout.is_fp8 and dtype.itemsize > 2
    # On AMD, 128 rows leave room for one wave on a SIMD, so none would unpack while another multiplies.
    takes_128 = layout.is_native if gpu.arch.is_amd else layout.is_fp8
    tallest = 16 if is_float32 else 32 if layout.portable else 128 if takes_128 else 64
    tiles = [tile for tile in (_AMD_TILES if gpu.arch.is_amd else _NVIDIA_TILES) if tile.block_m <= tallest]
    tile = next((tile for tile in tiles if rows <= tile.block_m), tiles[-1])
    if outputs % tile.block_n or not layout.is_fp8:
        tile = tile._replace(block_m=min(tile.block_m, 64), block_n=64 if is_float32 else 128)
    if not _is_scheduled(layout, dtype):
        return tile._replace(num_stages=2, ring=0)
    return tile if layout.is_fp8 else tile._replace(num_stages=min(tile.num_stages, 3))


def _fill_gpu(tile: Tile, gpu: Gpu, layout: Layout, blocks: int, shape: LinearShape) -> Tile:
    """Cut the work finer until each unit has two programs, or a program would be mostly overhead."""
    outputs, inputs = shape.padded
    steps = inputs // STEP
    if blocks * outputs // tile.block_n >= 2 * gpu.units:
        return tile
    fewest = _FEWEST_STEPS_PER_SPLIT if layout.is_fp8 or gpu.arch.is_amd else _FEWEST_EXACT_STEPS_ON_HOPPER
    splits = [split for split in _divisors(steps) if steps // split >= fewest] or [1]
    if tile.block_m <= 32:
        # On AMD each wave keeps its 32 rows, and so its loads in flight.
        tile = tile._replace(block_n=64, num_warps=2 if gpu.arch.is_amd else 4)
    programs = blocks * outputs // tile.block_n
    # The parts of a tall tile are large, so one program for each unit must do.
    wanted = gpu.units * (2 if tile.block_m <= 32 else 1)
    split = next((split for split in splits if programs * split >= wanted), splits[-1])
    # With one warp, Triton would emulate the scaled matrix instruction.
    if gpu.arch.is_amd and tile.block_m == 16 and programs * split < gpu.units and not layout.is_native:
        tile = tile._replace(block_n=32, num_warps=1)
    # Storing float32 parts would spill under a register cap.
    return tile._replace(split_k=split, max_registers=None) if split > 1 else tile


def _in_pairs_of_steps(tile: Tile, layout: Layout, dtype: torch.dtype, shape: LinearShape) -> Tile:
    """With one step to a turn, ptxas copies the exact reader's operands between registers at the end of each."""
    paired = tile._replace(unroll=2, num_stages=2)
    is_exact_on_hopper = not (layout.is_fp8 or layout.arch.is_amd) and _is_scheduled(layout, dtype)
    return paired if is_exact_on_hopper and tile.block_m >= 32 and paired.fits(*shape.padded) else tile


def _short_k_tile(gpu: Gpu, layout: Layout, rows: float, shape: LinearShape) -> Tile:
    """As many weights as the registers hold, since each program has its set-up to pay for."""
    outputs, inputs = shape.padded
    steps = inputs // STEP
    block_m = 32 if rows > 96 else 16
    block_n = 256 if layout.is_fp8 and steps <= 2 and outputs % 256 == 0 else 128
    if gpu.arch.is_amd:
        return Tile(block_m, block_n, num_warps=4, num_stages=1, unroll=steps, ring=1)
    widest = 64 if steps > 2 and not layout.is_fp8 else 128 if block_m > 16 else 256
    return Tile(block_m, min(block_n, widest), num_warps=4, num_stages=3, unroll=steps)


def _passing_tile(gpu: Gpu, blocks: int, shape: LinearShape, block_m: int) -> Tile:
    """For `wide_down`. A program takes as many tiles as still leaves two rounds of programs for the GPU."""
    outputs, inputs = shape.padded
    tiles, wanted = outputs // 64, 2 * _PROGRAMS_PER_MULTIPROCESSOR * gpu.units
    repeat = max(one for one in _divisors(tiles) if one <= 2 or (one <= 16 and blocks * tiles // one >= wanted))
    stages = 3 if inputs < SHORT_K else 2  # With the longest K, a third would leave room for only four programs.
    return Tile(block_m, 64, num_warps=4, num_stages=stages, unroll=inputs // STEP, repeat=repeat)


def _unsorted_down_tile(tile: Tile, gpu: Gpu, layout: Layout, shape: MoEShape, tokens: int) -> Tile:
    outputs, inputs = shape.down.padded
    steps = inputs // STEP
    if shape.expert_parallel > 1 and steps % 4 == 0:
        # Most of a token's experts are elsewhere, so the tile takes pieces of one, side by side.
        tile = tile._replace(block_n=64, num_warps=2 if gpu.arch.is_amd else 4, split_k=4)
        if gpu.arch.is_amd and steps % 8 == 0 and tokens * outputs // 16 * 4 < SIMDS * gpu.units:
            tile = tile._replace(block_n=128, split_k=8)
    elif gpu.arch.is_amd and steps <= 6 and tile.ring and not layout.is_native:
        # A short K leaves each warp few weights to set against its set-up.
        tile = tile._replace(num_warps=1 if steps <= 2 else 2)
    # But an idle SIMD costs more. A warp needs 16 rows.
    programs = tokens * outputs * tile.parts(shape.top_k) // tile.block_n
    while tile.ring and programs * tile.num_warps < SIMDS * gpu.units and tile.num_warps < tile.block_n // 16:
        tile = tile._replace(num_warps=2 * tile.num_warps)
    return tile


def _widened(tile: Tile, gpu: Gpu, blocks: int, shape: LinearShape) -> Tile:
    """On Hopper, join two programs into one, which reads their inputs once. A thread's work stays as it is."""
    outputs, wide = shape.padded[0], tile._replace(block_n=2 * tile.block_n, num_warps=2 * tile.num_warps)
    is_wanted = not gpu.arch.is_amd and blocks * outputs // wide.block_n >= 2 * gpu.units
    return wide if is_wanted and wide.fits(*shape.padded) else tile


def _is_unsorted(layout: Layout, shape: MoEShape, tokens: int) -> bool:
    """Sorting takes up to six launches, so a bucket that holds any batch of few slots does without it.

    But each slot then reads its expert's weights. With three slots to eight experts that is a fifth more bytes.
    """
    sorts_in_four = not (layout.is_fp8 or layout.arch.is_amd)
    is_few = (tokens if sorts_in_four else tokens // 2 + 1) * shape.top_k <= _MOST_UNSORTED_SLOTS
    return is_few and tokens * shape.top_k <= max(_ALWAYS_UNSORTED_SLOTS, 3 * shape.experts // 8)


def moe_config(gpu: Gpu, layout: Layout, dtype: torch.dtype, shape: MoEShape, tokens: int) -> MoEConfig:
    slots, is_scheduled = tokens * shape.top_k, _is_scheduled(layout, dtype)
    # Routing is uneven, and an expert that overflows its block reads its weights again.
    rows = 1.5 * slots / shape.experts
    gate_up, down = (_base_tile(gpu, layout, dtype, rows, one.padded[0]) for one in (shape.gate_up, shape.down))
    if is_scheduled:
        gate_up, down = (tile._replace(heights=min(3, tile.block_m.bit_length() - 4)) for tile in (gate_up, down))
    local_slots = max(1, slots // shape.expert_parallel)
    blocks = max(min(local_slots, shape.local_experts), local_slots // gate_up.block_m)
    is_unsorted, is_short = _is_unsorted(layout, shape, tokens), shape.down.padded[1] <= SHORT_K
    is_decode = tokens <= MOST_DECODE_TOKENS
    if is_unsorted:
        down = _unsorted_down_tile(down, gpu, layout, shape, tokens)
    elif is_short and is_scheduled and not gpu.arch.is_amd and gate_up.block_m == 16:
        down = _passing_tile(gpu, blocks, shape.down, gate_up.block_m)
    elif is_short and is_scheduled:
        down = _short_k_tile(gpu, layout, rows, shape.down)
    elif is_decode:
        down = _fill_gpu(down, gpu, layout, blocks, shape.down)
    if is_decode:
        gate_up = _fill_gpu(gate_up, gpu, layout, blocks, shape.gate_up)
        gate_up, down = (tile._replace(stream=gpu.arch.is_amd) for tile in (gate_up, down))
    elif is_scheduled and gate_up.block_m > 32:
        gate_up, down = _widened(gate_up, gpu, blocks, shape.gate_up), _widened(down, gpu, blocks, shape.down)
    # The fused sum rounds once for each expert, which only FP8 can afford. After a short K, AMD's atomics would be
    # the limit.
    fused_sum = layout.is_fp8 and not is_decode and not (gpu.arch.is_amd and is_short)
    return MoEConfig(_in_pairs_of_steps(gate_up, layout, dtype, shape.gate_up), down, fused_sum, is_unsorted)


def linear_tile(gpu: Gpu, layout: Layout, dtype: torch.dtype, shape: LinearShape, tokens: int) -> Tile:
    tile = _base_tile(gpu, layout, dtype, tokens, shape.padded[0])
    if tokens > MOST_DECODE_TOKENS:
        return _widened(tile, gpu, tokens // tile.block_m, shape) if _is_scheduled(layout, dtype) else tile
    tile = _fill_gpu(tile, gpu, layout, -(-tokens // tile.block_m), shape)
    if (
        tile.block_m > 64
        and tile.split_k > 1
        and shape.padded[1] // STEP // tile.split_k < _FEWEST_STEPS_PER_TALL_SPLIT
    ):
        # Storing the parts would outweigh the product. Shorter tiles make more programs too.
        return _fill_gpu(_base_tile(gpu, layout, dtype, 64, shape.padded[0]), gpu, layout, -(-tokens // 64), shape)
    return tile._replace(stream=gpu.arch.is_amd and tokens <= tile.block_m)


def default_schedule(
    gpu: Gpu, layout: Layout, dtype: torch.dtype, shape: Shape, repeatable: bool = False
) -> tuple[Any, ...]:
    """Return a config for each token bucket. With `repeatable`, a token's result has the same bits in every batch.

    For `adaptive` it is an `AdaptiveSchedule`, which `repeatable` holds to the exact reader.
    """
    if layout.is_adaptive:
        exact, fp8 = (default_schedule(gpu, layout.reader(fp8), dtype, shape, repeatable) for fp8 in (False, True))
        return AdaptiveSchedule(exact, fp8, None if repeatable else default_exact_tokens(layout.format.name, shape))
    if isinstance(shape, LinearShape):
        if repeatable:
            return (_base_tile(gpu, layout, dtype, 32, shape.padded[0]),) * len(TOKEN_BUCKETS)
        return tuple(linear_tile(gpu, layout, dtype, shape, tokens) for tokens in TOKEN_BUCKETS)
    if repeatable:
        config = moe_config(gpu, layout, dtype, shape, _REPEATABLE_TOKENS)._replace(fused_sum=False)
        return (config,) * len(TOKEN_BUCKETS)
    return tuple(moe_config(gpu, layout, dtype, shape, tokens) for tokens in TOKEN_BUCKETS)
