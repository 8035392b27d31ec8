"""The matrix product that every GEMM kernel shares.

Weights go from their packed order to the matrix instruction through registers alone.
"""

import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.unpack_exact import apply_scales, unpack_unscaled
from vllm_kimi_plugin.kernels.unpack_fp8 import unpack_fp8


@triton.jit
def _load_fragments(
    pointer: tl.tensor, ROWS: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, AMD: tl.constexpr
) -> tl.tensor:
    """One step of a tile, as [ROWS, 4, WIDTH]: WIDTH elements for each lane. See `pack._to_fragments`."""
    offsets = tl.arange(0, ROWS // 16)[:, None] * (K // 2 * WIDTH) + tl.arange(0, 64 * WIDTH)[None, :]
    if AMD:
        # A wider load would give a lane its neighbours' elements, to be passed on through shared memory.
        fragments = tl.load(pointer + tl.max_contiguous(offsets, [1, WIDTH]))
        return fragments.reshape(ROWS // 16, 4, 16, WIDTH).permute(0, 2, 1, 3).reshape(ROWS, 4, WIDTH)
    else:
        return tl.load(pointer + offsets).reshape(ROWS, 4, WIDTH)


@triton.jit
def _load_scales(pointer: tl.tensor, ROWS: tl.constexpr, K: tl.constexpr, AMD: tl.constexpr) -> tl.tensor:
    """[ROWS, 4]: each lane's scale element."""
    if not AMD and pointer.dtype.element_ty == tl.uint8:
        # Triton prefetches only loads of at least 4 bytes a thread, so these are read twice.
        offsets = tl.arange(0, ROWS // 16)[:, None] * (K // 2) + tl.arange(0, 128)[None, :] % 64
        scales, _ = tl.load(pointer + offsets).reshape(ROWS // 16, 2, 64).permute(0, 2, 1).split()
        return scales.reshape(ROWS, 4)
    elif pointer.dtype.element_ty == tl.int16:
        return _load_fragments(pointer, ROWS, K, 1, AMD).reshape(ROWS, 4).to(tl.uint16, bitcast=True)
    else:
        return _load_fragments(pointer, ROWS, K, 1, AMD).reshape(ROWS, 4)


@triton.jit
def _to_bytes(words: tl.tensor) -> tl.tensor:
    """Append two dimensions of size 2 that hold each word's bytes, lowest first. Costs no instruction."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
    return tl.join(even, odd)


@triton.jit
def _step(
    total: tl.tensor, inputs: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor, ROWS: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr, NATIVE: tl.constexpr, LANE_RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the product of 128 columns."""
    words = _load_fragments(words_ptr, ROWS, K, 4, AMD).to(tl.uint32, bitcast=True)
    scales = _load_scales(scales_ptr, ROWS, K, AMD)
    if NATIVE:
        return tl.dot_scaled(inputs, None, "e4m3", _to_bytes(words).reshape(ROWS, 64).T, scales, "e2m1", total)
    else:
        if inputs.dtype.is_fp8():
            first, second = unpack_fp8(words.reshape(ROWS, 4, 2, 2), scales.to(tl.uint32), FORMAT, AMD, PORTABLE)
            weights = _to_bytes(tl.join(first, second)).to(inputs.dtype, bitcast=True)
        else:
            first, second = unpack_unscaled(words, FORMAT, AMD, PORTABLE)
            top_bytes = _to_bytes(tl.join(first, second)).reshape(ROWS, 4, 2, 16)
            weights = apply_scales(top_bytes, scales, FORMAT).to(inputs.dtype)
        # See `Layout.lane_run`.
        weights = weights.reshape(ROWS, 4, 32 // LANE_RUN, LANE_RUN).permute(0, 2, 1, 3).reshape(ROWS, 128)
        if AMD:
            # On the right, they leave each lane adjacent outputs of one token, which store well.
            return tl.dot(inputs, weights.T, total, input_precision="ieee")
        else:
            # Only wgmma's left operand can be in registers, and its right one can be a few tokens.
            return tl.dot(weights, inputs.T, total, input_precision="ieee")


@triton.jit
def tile_rows(first: tl.tensor, end: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's input rows, and which of them to store. The last one repeats, so no load needs a mask."""
    rows = first + tl.arange(0, BLOCK_M)
    return tl.minimum(rows, end - 1), rows < end


@triton.jit
def input_pointers(
    inputs_ptr: tl.tensor, rows: tl.tensor, split: tl.tensor, K: tl.constexpr, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """The first step of a split."""
    return inputs_ptr + split * (K // SPLIT_K) + (rows[:, None] * K + tl.arange(0, 128)[None, :])


@triton.jit
def load_inputs(input_ptrs: tl.tensor, UNROLL: tl.constexpr) -> tuple[tl.tensor, ...]:
    # Triton compiles neither generators nor annotated variables.
    steps = ()
    for i in tl.static_range(UNROLL):
        steps += (tl.load(input_ptrs + i * 128),)  # type: ignore[assignment]
    return steps


@triton.jit
def multiply_tile(
    input_ptrs: tl.tensor, loaded_inputs: tl.tensor, words_ptr: tl.tensor, scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor, first_row: tl.tensor, split: tl.tensor,
    K: tl.constexpr, BLOCK_N: tl.constexpr, SPLIT_K: tl.constexpr, UNROLL: tl.constexpr,
    FORMAT: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr, NATIVE: tl.constexpr, LANE_RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [input rows, BLOCK_N]: the inputs times the weight rows from `first_row`, over one split of K.

    `first_row` counts through all experts. If UNROLL covers the split, `loaded_inputs` may
    be the result of `load_inputs`; otherwise it is None.
    """
    STEPS: tl.constexpr = K // 128 // SPLIT_K
    BLOCK_M: tl.constexpr = input_ptrs.shape[0]
    first_lane = first_row.to(tl.int64) * (K // 32) + split * (STEPS * 64)
    words_ptr += first_lane * 4
    scales_ptr += first_lane
    # Loaded early, they cost no wait. Hopper's tallest tile has no registers to hold them.
    EARLY_SCALES: tl.constexpr = AMD or BLOCK_M < 128
    if EARLY_SCALES:
        row_scales = tl.load(row_scales_ptr + first_row + tl.arange(0, BLOCK_N))

    total = tl.zeros((BLOCK_M, BLOCK_N) if AMD else (BLOCK_N, BLOCK_M), tl.float32)
    for turn in range(STEPS // UNROLL):
        step = turn * UNROLL
        inputs = load_inputs(input_ptrs + step * 128, UNROLL) if loaded_inputs is None else loaded_inputs
        for i in tl.static_range(UNROLL):
            total = _step(
                total, inputs[i], words_ptr + (step + i) * 256, scales_ptr + (step + i) * 64,
                BLOCK_N, K, FORMAT, AMD, PORTABLE, NATIVE, LANE_RUN,
            )  # fmt: skip
    if not EARLY_SCALES:
        row_scales = tl.load(row_scales_ptr + first_row + tl.arange(0, BLOCK_N))
    if not AMD:
        total = total.T
    return total * row_scales[None, :]
