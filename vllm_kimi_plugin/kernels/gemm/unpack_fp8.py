"""The FP8 reader: each group's scale is folded into its own table of FP8 bytes.

Doubling a normal FP8 number adds 8 to its byte, so a table follows from the bytes of a few multiples of the scale.
A scale so small that a product would be subnormal is raised to the smallest that is safe. See `scales.raised_groups`.

The tables are OCP bytes, which gfx942 reads as half the value.
"""

import triton
import triton.language as tl

from vllm_kimi_plugin.formats.fp8 import OCP_MIN_NORMAL
from vllm_kimi_plugin.kernels.gemm.intrinsics import fp8_bytes, max_pairs, words_of
from vllm_kimi_plugin.kernels.gemm.lookup import SIGNS, lookup_asymmetric, lookup_symmetric
from vllm_kimi_plugin.kernels.gemm.permute import permute, pick_bytes
from vllm_kimi_plugin.kernels.scales import int4_factor, split_zero_points

_INT4_FLOOR = tl.constexpr(OCP_MIN_NORMAL)
_E8M0_FLOOR, _E5M3_FLOOR = tl.constexpr(127 - 5), tl.constexpr((15 + 7 - 5) << 3)
"""2^-5 as each is stored. Its half is FP8's smallest normal number."""
_BIASES = tl.constexpr(0x78787878)
"""A stored E5M3 byte is 120 more than the FP8 byte of its scale."""


@triton.constexpr_function
def fp8_unit(dtype: tl.dtype) -> float:
    """Return the ratio of a weight, as the FP8 reader reads it, to its code times its fitted scale."""
    return 0.5 if dtype == tl.float8e4b8 else 1.0


@triton.jit
def _mxfp4_table(scales: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """With `a` for the FP8 byte of the scale:

             1.5  1  0.5  0             6     4     3     2
    low  = [ a+4, a, a-8, 0 ]  high = [ a+20, a+16, a+12, a+8 ]
    """
    one = (tl.maximum(scales, _E8M0_FLOOR) - (127 - 7)) << 3
    ones = pick_bytes(one, one, 0x0000, AMD, PORTABLE)
    return (ones << 8) + (0x04000000 - 0x0800), ones + 0x14100C08


@triton.jit
def _nvfp4_table(
    ones: tl.tensor, halves: tl.tensor, BYTE: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As MXFP4's, with byte BYTE of `halves` in place of that of `ones` for 1.5, 3 and 6. Their top bytes are zero."""
    low = pick_bytes(ones, halves, 0x4003 + BYTE * 0x1110, AMD, PORTABLE) - (_BIASES - 0x78 - 0x04000000 + 0x0800)
    high = pick_bytes(ones, halves, 0x4040 + BYTE * 0x1111, AMD, PORTABLE) - (_BIASES - 0x14100C08)
    return low, high


@triton.jit
def _nvfp4_tables(scales: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A last dimension holds those of the lane's two groups."""
    ones = pick_bytes(scales, scales, 0x3120, AMD, PORTABLE)
    ones = max_pairs(ones, words_of(_E5M3_FLOOR * 0x10001, ones), AMD, PORTABLE)
    mantissas = ones & 0x00070007 if AMD else pick_bytes(ones, ones, 0x3320, AMD, PORTABLE) & 0x0707
    # With a mantissa from 1 to 5, 1.5 times the scale rounds to 5 steps above it, and not to 4.
    halves = ones + permute(words_of(0x01010100, ones), words_of(0x00000101, ones), mantissas, AMD, PORTABLE)
    first, second = _nvfp4_table(ones, halves, 0, AMD, PORTABLE), _nvfp4_table(ones, halves, 2, AMD, PORTABLE)
    return tl.join(first[0], second[0]), tl.join(first[1], second[1])


@triton.jit
def _raised_int4_scales(stored: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    """As float32, with each magnitude at the floor or above."""
    FLOOR: tl.constexpr = _INT4_FLOOR * int4_factor(stored.dtype)
    if AMD and stored.dtype.is_fp16():
        # Given float16 arithmetic here, LLVM would pair the scales of two steps, and so wait for the later load.
        # Positive floats compare as their bits do.
        bits = stored.to(tl.uint16, bitcast=True).to(tl.uint32)
        floors = tl.full(bits.shape, FLOOR, tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
        raised = max_pairs(bits & 0x7FFF, floors, AMD, PORTABLE) | (bits & 0x8000)
        return raised.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        bits = stored.to(tl.float32).to(tl.uint32, bitcast=True)
        magnitudes = tl.maximum(tl.abs(stored.to(tl.float32)), FLOOR).to(tl.uint32, bitcast=True)
        return (magnitudes | (bits & 0x80000000)).to(tl.float32, bitcast=True)


@triton.jit
def _int4_tables(scales: tl.tensor, DTYPE: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tuple:
    """The bytes of codes 0 to 15, four to a word. The hardware rounds four products, and the rest are their halves."""
    scale = _raised_int4_scales(scales, AMD, PORTABLE)
    ONE: tl.constexpr = fp8_unit(DTYPE) / int4_factor(scales.dtype)
    plus = fp8_bytes(scale * (4 * ONE), scale * (5 * ONE), scale * (6 * ONE), scale * (7 * ONE), DTYPE, AMD, PORTABLE)
    minus = plus ^ SIGNS
    return (
        pick_bytes(minus, minus, 0x1230, AMD, PORTABLE) + 0x00000008,  # -5 -6 -7 -8
        pick_bytes(minus, minus, 0x0020, AMD, PORTABLE) - 0x10080800,  # -1 -2 -3 -4
        pick_bytes(plus, words_of(0, plus), 0x2004, AMD, PORTABLE) - 0x08081000,  # 3 2 1 0
        plus,  # 7 6 5 4
    )


@triton.jit
def _zero_point_tables(stored: tl.tensor, DTYPE: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tuple:
    """As `_int4_tables`. The hardware rounds all sixteen products, each of which float32 holds exactly."""
    scales, minus_zero = split_zero_points(stored)
    step = _raised_int4_scales(scales, AMD, PORTABLE) * (fp8_unit(DTYPE) / int4_factor(tl.float16))
    first = minus_zero * step
    tables = ()
    for code in tl.static_range(0, 16, 4):
        a, b = first if code == 0 else tl.fma(step, code + 0.0, first), tl.fma(step, code + 1.0, first)
        c, d = tl.fma(step, code + 2.0, first), tl.fma(step, code + 3.0, first)
        tables += (fp8_bytes(a, b, c, d, DTYPE, AMD, PORTABLE),)  # type: ignore[assignment]
    return tables


@triton.jit
def unpack_fp8(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, AMD: tl.constexpr,
    PORTABLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Words [rows, 4, 2, 2] and their lanes' scales [rows, 4] to two words of FP8 bytes for each."""
    if FORMAT == "mxfp4":
        low, high = _mxfp4_table(scales.to(tl.uint32), AMD, PORTABLE)
        return lookup_symmetric(words, low[:, :, None, None], high[:, :, None, None], AMD, PORTABLE)
    elif FORMAT == "nvfp4":
        low, high = _nvfp4_tables(scales.to(tl.uint32), AMD, PORTABLE)
        return lookup_symmetric(words, low[:, :, :, None], high[:, :, :, None], AMD, PORTABLE)
    elif FORMAT == "int4-zp":
        tables = _zero_point_tables(scales[:, :, None, None], DTYPE, AMD, PORTABLE)
        return lookup_asymmetric(words, tables, AMD, PORTABLE)
    else:
        tl.static_assert(FORMAT == "int4", "no FP8 reader for this format")
        return lookup_asymmetric(words, _int4_tables(scales[:, :, None, None], DTYPE, AMD, PORTABLE), AMD, PORTABLE)
