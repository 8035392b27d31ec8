"""One step of a GEMM: 128 columns of a tile of weights, from their packed order to the matrix instruction.

They pass through registers alone.
"""

import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.gemm.unpack_exact import exact_unit, unpack_exact
from vllm_kimi_plugin.kernels.gemm.unpack_fp8 import fp8_unit, unpack_fp8


@triton.jit
def fragment_starts(pointer: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Return the offset of each fragment of 16 rows. It is zero where each already has a pointer of its own."""
    return tl.arange(0, ROWS // 16)[:, None] * (STRIDE if len(pointer.shape) == 0 else 0)


@triton.jit
def _load_fragments(
    pointer: tl.tensor, ROWS: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, AMD: tl.constexpr,
    STREAM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[ROWS, 4, WIDTH]: WIDTH elements for each lane. See `pack._to_fragments`."""
    starts, within = fragment_starts(pointer, ROWS, K // 2 * WIDTH), tl.arange(0, 64 * WIDTH)[None, :]
    if AMD:
        # A wider load would give a lane its neighbours' elements, to be passed on through shared memory.
        # Triton also widens it to match any other access of the same shape, and none has a third dimension.
        pointers = pointer + tl.max_contiguous(starts[None, :, :] + within, [1, 1, WIDTH])
        fragments = tl.load(pointers, cache_modifier=".cg" if STREAM else "")
        return fragments.reshape(ROWS // 16, 4, 16, WIDTH).permute(0, 2, 1, 3).reshape(ROWS, 4, WIDTH)
    else:
        return tl.load(pointer + (starts + within)).reshape(ROWS, 4, WIDTH)


@triton.jit
def _load_shared_scales(pointer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, 4], where SCALE_LANES lanes have one element. Each is read that often."""
    SHARE: tl.constexpr = C.SCALE_LANES
    starts, within = fragment_starts(pointer, C.BLOCK_N, C.K // 2 // SHARE), tl.arange(0, 64)[None, :]
    if C.AMD:
        offsets = tl.max_contiguous(starts[None, :, :] + (within // 16 // SHARE * 16 + within % 16), [1, 1, 1])
        scales = tl.load(pointer + offsets, cache_modifier=".cg" if C.STREAM else "")
        return scales.reshape(C.BLOCK_N // 16, 4, 16).permute(0, 2, 1).reshape(C.BLOCK_N, 4)
    else:
        # The copies follow one another whole, since Triton prefetches only loads of at least 4 bytes a thread.
        scales = tl.load(pointer + (starts + within % (64 // SHARE)))
        return scales.reshape(C.BLOCK_N // 16, SHARE, 64 // SHARE).permute(0, 2, 1).reshape(C.BLOCK_N, 4)


@triton.jit
def _load_scales(
    pointer: tl.tensor, ROWS: tl.constexpr, K: tl.constexpr, AMD: tl.constexpr, STREAM: tl.constexpr
) -> tl.tensor:
    """[ROWS, 4]: each lane's scale element."""
    if not AMD and pointer.dtype.element_ty == tl.uint8:
        # Triton prefetches only loads of at least 4 bytes a thread, so these are read twice.
        offsets = fragment_starts(pointer, ROWS, K // 2) + tl.arange(0, 128)[None, :] % 64
        scales, _ = tl.load(pointer + offsets).reshape(ROWS // 16, 2, 64).permute(0, 2, 1).split()
        return scales.reshape(ROWS, 4)
    elif pointer.dtype.element_ty == tl.int16:
        return _load_fragments(pointer, ROWS, K, 1, AMD, STREAM).reshape(ROWS, 4).to(tl.uint16, bitcast=True)
    else:
        return _load_fragments(pointer, ROWS, K, 1, AMD, STREAM).reshape(ROWS, 4)


@triton.jit
def weight_pointers(
    words_ptr: tl.tensor, scales_ptr: tl.tensor, first_row: tl.tensor, first_step: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`first_row` counts through all experts. As [fragments, 1], it and `first_step` are each fragment's own.

    No term of an offset may be negative: AMD's buffer loads check the range before the sum wraps round.
    """
    first_lane = first_row.to(tl.int64) * (C.K // 32) + first_step * 64
    first_scale = first_row.to(tl.int64) * (C.K // 32 // C.SCALE_LANES) + first_step * (64 // C.SCALE_LANES)
    return words_ptr + first_lane * 4, scales_ptr + first_scale


@triton.jit
def load_weights(pointers: tl.tuple, step: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load one step's words and scales through the pointers that `weight_pointers` gave."""
    words = _load_fragments(pointers[0] + step * 256, C.BLOCK_N, C.K, 4, C.AMD, C.STREAM).to(tl.uint32, bitcast=True)
    if C.SCALE_LANES > 1:
        return words, _load_shared_scales(pointers[1] + step * (64 // C.SCALE_LANES), C)
    else:
        return words, _load_scales(pointers[1] + step * 64, C.BLOCK_N, C.K, C.AMD, C.STREAM)


@triton.jit
def _to_bytes(words: tl.tensor) -> tl.tensor:
    """Append two dimensions of size 2 that hold each word's bytes, lowest first. Costs no instruction."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
    return tl.join(even, odd)


@triton.jit
def unpack(packed: tl.tuple, DTYPE: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Turn what `load_weights` gave into the matrix instruction's operand. Only native MXFP4 still needs the scales."""
    words, scales = packed
    ROWS: tl.constexpr = words.shape[0]
    if C.NATIVE and DTYPE.is_fp8():
        # Triton lays the warps out to suit scales that it can trace to a load, and then moves the weights through LDS.
        untraced, _ = tl.join(scales, scales).split()
        return _to_bytes(words).reshape(ROWS, 64), untraced
    else:
        if DTYPE.is_fp8():
            first, second = unpack_fp8(words.reshape(ROWS, 4, 2, 2), scales, DTYPE, C.FORMAT, C.AMD, C.PORTABLE)
            weights = _to_bytes(tl.join(first, second)).to(DTYPE, bitcast=True)
        else:
            weights = unpack_exact(words.reshape(ROWS, 4, 2, 2), scales, DTYPE, C.FORMAT, C.AMD, C.PORTABLE, C.NATIVE)
        # See `Layout.lane_run`.
        return weights.reshape(ROWS, 4, 32 // C.LANE_RUN, C.LANE_RUN).permute(0, 2, 1, 3).reshape(ROWS, 128), scales


@triton.jit
def row_factors(row_scales: tl.tensor, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Return what the products of `unpack`'s weights must be multiplied by."""
    return row_scales * (1.0 / (fp8_unit(DTYPE) if DTYPE.is_fp8() else exact_unit(C.FORMAT, DTYPE, C.NATIVE)))


@triton.jit
def empty_total(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, AMD: tl.constexpr) -> tl.tensor:
    """Transposed on NVIDIA, as `add_product` needs it."""
    return tl.zeros((BLOCK_M, BLOCK_N) if AMD else (BLOCK_N, BLOCK_M), tl.float32)


@triton.jit
def add_product(total: tl.tensor, inputs: tl.tensor, unpacked: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Add the product of one step's inputs and unpacked weights to the accumulator."""
    weights, scales = unpacked
    if C.NATIVE and inputs.dtype.is_fp8():
        return tl.dot_scaled(inputs, None, "e4m3", weights.T, scales, "e2m1", total)
    elif C.AMD:
        # On the right, they leave each lane adjacent outputs of one token, which store well.
        return tl.dot(inputs, weights.T, total, input_precision="ieee")
    else:
        # Only wgmma's left operand can be in registers, and its right one can be a few tokens.
        return tl.dot(weights, inputs.T, total, input_precision="ieee")
