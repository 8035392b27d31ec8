"""Unpack 4-bit codes by table lookup, and put them in the order that this needs.

An E2M1 code is a sign and a 3-bit index into a table of eight bytes, `high:low`. A word of eight
codes becomes two words of four bytes: weights 0-3 and weights 4-7.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.formats.weight import interleave_nibbles
from vllm_kimi_plugin.kernels.gemm.intrinsics import mask_and_set
from vllm_kimi_plugin.kernels.gemm.permute import permute
from vllm_kimi_plugin.kernels.layout import Layout

SIGNS = tl.constexpr(0x80808080)
_INDEX_BITS, _SIGN_BITS = 0x77777777, -0x77777778  # the second is 0x88888888 as an int32


@triton.jit
def _selectors(words: tl.tensor, AMD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The indices of weights 0-3 and 4-7, each where `permute` reads its selectors."""
    if AMD:
        return words & 0x07070707, (words >> 4) & 0x07070707
    else:
        indices = words & 0x77777777
        return indices, indices >> 16


@triton.jit
def _rotate(words: tl.tensor) -> tl.tensor:
    return (words >> 4) | (words << 28)


@triton.jit
def lookup_unsigned(
    words: tl.tensor, low: tl.tensor, high: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Look up the magnitude of each E2M1 code, without its sign."""
    if AMD:
        first, second = words & 0x07070707, _rotate(words) & 0x07070707
    else:
        first, second = _selectors(words, AMD)
    return permute(low, high, first, AMD, PORTABLE), permute(low, high, second, AMD, PORTABLE)


@triton.jit
def lookup_symmetric(
    words: tl.tensor, low: tl.tensor, high: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Look up the magnitude of each E2M1 code, then copy its sign.

             nibble     7  6  5  4  3  2  1  0
    NVIDIA   index of   7  6  5  4  3  2  1  0
             sign of    7  3  6  2  5  1  4  0
    AMD      index of   7  3  6  2  5  1  4  0
             sign of    3  6  2  5  1  4  0  7    so that one rotation brings both to weights 4-7
    """
    first, second = lookup_unsigned(words, low, high, AMD, PORTABLE)
    if AMD:
        first_signs, second_signs = words, _rotate(words)
    else:
        first_signs, second_signs = words << 4, words
    return first | (first_signs & SIGNS), second | (second_signs & SIGNS)


@triton.jit
def _lookup_either(
    indices: tl.tensor, sides: tl.tensor, tables: tl.tuple, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tl.tensor:
    lower = permute(tables[0], tables[1], indices, AMD, PORTABLE)
    upper = permute(tables[2], tables[3], indices, AMD, PORTABLE)
    return permute(lower, upper, sides, AMD, PORTABLE)


@triton.jit
def lookup_asymmetric(
    words: tl.tensor, tables: tl.tuple, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Look up INT4 codes in `tables`, four words with the bytes of codes 0 to 15. The top bit picks one of two lookups.

    The nibbles are in the exact reader's order, so the bytes come out in that of `Layout.swap_run`.
    """
    first, second = _selectors(words, AMD)
    # Byte i comes from byte i of the first lookup, or, with the top bit worth 4, of the second.
    if AMD:
        first_sides = ((words >> 1) & 0x04040404) | 0x03020100
        second_sides = ((words >> 5) & 0x04040404) | 0x03020100
    else:
        first_sides = mask_and_set(words >> 1, 0x44444444, 0x32103210, PORTABLE)
        second_sides = first_sides >> 16
    return (
        _lookup_either(first, first_sides, tables, AMD, PORTABLE),
        _lookup_either(second, second_sides, tables, AMD, PORTABLE),
    )


def encode_words(codes: Tensor, layout: Layout) -> Tensor:
    """Turn a format's bytes [..., K / 2] into the int32 words [..., K / 8] that both readers take."""
    words = codes.contiguous().view(torch.int32)
    if layout.format.is_integer:
        # Nibbles 1 and 3 change places with 4 and 6. See `unpack_exact._int4_pairs`.
        difference = (words ^ (words >> 12)) & 0xF0F0
        return words ^ difference ^ (difference << 12)
    indices = words & _INDEX_BITS
    # Adding 7 carries into the sign unless the index is 0. That drops -0, FNUZ's NaN.
    signs = words & (indices + _INDEX_BITS) & _SIGN_BITS
    if layout.keeps_fp4:
        return indices | signs
    signs = interleave_nibbles(signs)
    if layout.arch.is_amd:
        return interleave_nibbles(indices) | signs << 4 | (signs >> 28) & 8
    return indices | signs
