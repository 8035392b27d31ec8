"""The exact reader: each code times the checkpoint's own scale, rounded at most once, to the operand's dtype.

The weights come out a power of two too large or too small, as suits the dtype's range. `exact_unit` says by how much.
Each reader makes four pairs of 16-bit weights from a word of eight codes. float32 operands, the portable variant, and
INT4 scales of another dtype than the operand's take a slower way, in float32.
"""

import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.gemm.intrinsics import fma_pairs, fp4_pairs, multiply_pairs, twice, words_of
from vllm_kimi_plugin.kernels.gemm.lookup import SIGNS, lookup_symmetric, lookup_unsigned
from vllm_kimi_plugin.kernels.gemm.permute import pick_bytes
from vllm_kimi_plugin.kernels.scales import (
    HALF_FLOOR,
    INT4_UNIT,
    ZERO_POINT_UNIT,
    decode_e5m3,
    decode_e8m0,
    int4_factor,
    split_zero_points,
)


@triton.constexpr_function
def exact_unit(number_format: str, dtype: tl.dtype, native: bool) -> float:
    """Return the ratio of a weight, as the exact reader reads it, to its code times its fitted scale."""
    if number_format == "int4":
        return INT4_UNIT.value
    if number_format == "int4-zp":
        return ZERO_POINT_UNIT.value
    return 2.0**7 if dtype == tl.float16 else 1.0 if native else 2.0**-7


@triton.jit
def _halves(pairs: tl.tuple) -> tl.tensor:
    """Append three dimensions of size 2 that hold the four pairs' halves in order. Costs no instruction."""
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return tl.join(joined.to(tl.uint16), (joined >> 16).to(tl.uint16))


@triton.jit
def _int4_pairs(words: tl.tensor, scales: tl.tensor, AMD: tl.constexpr) -> tl.tuple:
    """A masked code is a subnormal float, the code times the dtype's smallest number. So one FMA gives two weights.

    nibble   7 6 5 4   3 2 1 0
    column   7 3 5 1   6 2 4 0
    mask     . . . F   . . . F    columns 0 and 1, or after a shift 2 and 3
    mask     . . F .   . . F .    columns 4 and 5, or 6 and 7, 16 times too large
    """
    DTYPE: tl.constexpr = scales.dtype
    SIXTEENTH: tl.constexpr = 0x2C002C00 if tl.float16 == DTYPE else 0x3D803D80
    scale = twice(scales.to(tl.uint16, bitcast=True).to(tl.uint32), AMD)[:, :, None, None]
    sixteenth = multiply_pairs(scale, words_of(SIXTEENTH, scale), DTYPE, AMD)
    minus_eight = multiply_pairs(scale, words_of(0x80088008, scale), DTYPE, AMD)
    return (
        fma_pairs(words & 0x000F000F, scale, minus_eight, DTYPE, AMD),
        fma_pairs((words >> 8) & 0x000F000F, scale, minus_eight, DTYPE, AMD),
        fma_pairs(words & 0x00F000F0, sixteenth, minus_eight, DTYPE, AMD),
        fma_pairs((words >> 8) & 0x00F000F0, sixteenth, minus_eight, DTYPE, AMD),
    )


@triton.jit
def _interleave(lower: tl.tuple, upper: tl.tuple, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tuple:
    """Four pairs, from the lower and the upper bytes of eight weights."""
    return (
        pick_bytes(lower[0], upper[0], 0x5140, AMD, PORTABLE),
        pick_bytes(lower[0], upper[0], 0x7362, AMD, PORTABLE),
        pick_bytes(lower[1], upper[1], 0x5140, AMD, PORTABLE),
        pick_bytes(lower[1], upper[1], 0x7362, AMD, PORTABLE),
    )


@triton.jit
def _times(pairs: tl.tuple, scales: tl.tensor, DTYPE: tl.constexpr, AMD: tl.constexpr) -> tl.tuple:
    return (
        multiply_pairs(pairs[0], scales, DTYPE, AMD),
        multiply_pairs(pairs[1], scales, DTYPE, AMD),
        multiply_pairs(pairs[2], scales, DTYPE, AMD),
        multiply_pairs(pairs[3], scales, DTYPE, AMD),
    )


@triton.jit
def _zero_point_pairs(words: tl.tensor, stored: tl.tensor, AMD: tl.constexpr) -> tl.tuple:
    """As `_int4_pairs`, in float16. It subtracts first, since a zero point times a scale would have to be rounded."""
    scale, minus_zero = twice(stored & 0xFFFF, AMD)[:, :, None, None], twice(stored >> 16, AMD)[:, :, None, None]
    # 2^15 and 2^11 bring a code from either place to the code times ZERO_STEP.
    low, high = words_of(0x78007800, words), words_of(0x68006800, words)
    centred = (
        fma_pairs(words & 0x000F000F, low, minus_zero, tl.float16, AMD),
        fma_pairs((words >> 8) & 0x000F000F, low, minus_zero, tl.float16, AMD),
        fma_pairs(words & 0x00F000F0, high, minus_zero, tl.float16, AMD),
        fma_pairs((words >> 8) & 0x00F000F0, high, minus_zero, tl.float16, AMD),
    )
    return _times(centred, scale, tl.float16, AMD)


@triton.jit
def _unscaled_e2m1(words: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tuple:
    """As pairs of float16. Every E2M1 value fits the upper byte of one."""
    low, high = words_of(0x3E3C3800, words), words_of(0x46444240, words)  # 1.5 1 0.5 0, and 6 4 3 2
    zeros = words_of(0, words)
    return _interleave((zeros, zeros), lookup_symmetric(words, low, high, AMD, PORTABLE), AMD, PORTABLE)


@triton.jit
def _e2m1_float16_pairs(words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, AMD: tl.constexpr) -> tl.tuple:
    if FORMAT == "mxfp4":
        # A power of two only moves the exponent, so it goes into the table. `ones` has the upper byte of the scale.
        ones = ((tl.maximum(scales, HALF_FLOOR) - (127 - 7 - 15)) << 2)[:, :, None, None]
        ones, zeros = pick_bytes(ones, ones, 0x0000, AMD, False), words_of(0, words)
        low, high = (ones << 8) + (0x02000000 - 0x0400), ones + 0x0A080604
        return _interleave((zeros, zeros), lookup_symmetric(words, low, high, AMD, False), AMD, False)
    else:
        scale = tl.join(twice((scales & 0xFF) << 7, AMD), twice((scales >> 8) << 7, AMD))[:, :, :, None]
        return _times(_unscaled_e2m1(words, AMD, False), scale, tl.float16, AMD)


@triton.jit
def _e2m1_bfloat16_pairs(words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """For Hopper. A bfloat16 with only a sign in its upper byte is its lower byte times 2^-133.

    So the table holds 32 times each magnitude, and the scale is 2^121 times the fitted one.
    """
    if FORMAT == "mxfp4":
        scale = (scales * 0x00800080 + 121 * 0x00800080)[:, :, None, None]
    else:
        both = tl.join(
            pick_bytes(scales, scales, 0x3030, False, False), pick_bytes(scales, scales, 0x3131, False, False)
        )
        scale = (both * 16 + (121 - 7 - 15 + 127) * 0x00800080)[:, :, :, None]
    # The scale's sign is zero. Given a constant here, ptxas would copy it to a register before every lookup.
    magnitudes = lookup_unsigned(words, (scale & 0x8000) | 0x30201000, words_of(0xC0806040, words), False, False)
    pairs = _interleave(magnitudes, ((words << 4) & SIGNS, words & SIGNS), False, False)
    return _times(pairs, scale, tl.bfloat16, False)


@triton.jit
def _converted_pairs(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """For MXFP4 on gfx950, which has an instruction for it."""
    exponents = tl.maximum(scales, HALF_FLOOR) + 7 if tl.float16 == DTYPE else scales
    powers = decode_e8m0(exponents)[:, :, None, None]
    return (
        fp4_pairs(words, powers, 0, DTYPE),
        fp4_pairs(words, powers, 1, DTYPE),
        fp4_pairs(words, powers, 2, DTYPE),
        fp4_pairs(words, powers, 3, DTYPE),
    )


@triton.jit
def _through_float32(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, AMD: tl.constexpr,
    PORTABLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if FORMAT == "int4" or FORMAT == "int4-zp":
        minus_zero = -8.0
        if FORMAT == "int4-zp":
            scales, minus_zero = split_zero_points(scales)
            minus_zero = minus_zero[:, :, None, None]
        codes = _halves((words, words >> 8, words >> 4, words >> 12)) & 15
        values = codes.reshape(words.shape[0], 4, 2, 16).to(tl.float32) + minus_zero
        fitted = (scales.to(tl.float32) * (1.0 / int4_factor(scales.dtype)))[:, :, None]
    else:
        values = _halves(_unscaled_e2m1(words, AMD, PORTABLE)).to(tl.float16, bitcast=True).to(tl.float32)
        stored = scales.to(tl.uint32)
        if FORMAT == "nvfp4":
            fitted = tl.join(decode_e5m3(stored & 0xFF), decode_e5m3(stored >> 8))
        else:
            fitted = decode_e8m0(tl.maximum(stored, HALF_FLOOR) if tl.float16 == DTYPE else stored)[:, :, None]
    return values.reshape(words.shape[0], 4, 2, 16) * (fitted * exact_unit(FORMAT, DTYPE, False))[:, :, :, None]


@triton.jit
def unpack_exact(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, AMD: tl.constexpr,
    PORTABLE: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Words [rows, 4, 2, 2] and their lanes' scales [rows, 4] to weights, in a shape that flattens to [rows, 4, 32]."""
    IS_E2M1: tl.constexpr = FORMAT == "nvfp4" or FORMAT == "mxfp4"
    tl.static_assert(IS_E2M1 or (FORMAT == "int4" or FORMAT == "int4-zp"), "no exact reader for this format")
    if NATIVE:
        PAIR: tl.constexpr = tl.bfloat16 if tl.float32 == DTYPE else DTYPE
        return _halves(_converted_pairs(words, scales.to(tl.uint32), PAIR)).to(PAIR, bitcast=True).to(DTYPE)
    elif (PORTABLE or tl.float32 == DTYPE) or (FORMAT == "int4" and scales.dtype != DTYPE):
        return _through_float32(words, scales, DTYPE, FORMAT, AMD, PORTABLE).to(DTYPE)
    elif FORMAT == "int4":
        return _halves(_int4_pairs(words, scales, AMD)).to(DTYPE, bitcast=True)
    elif FORMAT == "int4-zp":
        return _halves(_zero_point_pairs(words, scales.to(tl.uint32), AMD)).to(DTYPE, bitcast=True)
    elif tl.float16 == DTYPE:
        return _halves(_e2m1_float16_pairs(words, scales.to(tl.uint32), FORMAT, AMD)).to(DTYPE, bitcast=True)
    else:
        return _halves(_e2m1_bfloat16_pairs(words, scales.to(tl.uint32), FORMAT)).to(DTYPE, bitcast=True)
