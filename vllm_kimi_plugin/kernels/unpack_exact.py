"""w4a16 weights: each code times the checkpoint's own scale, rounded once to the model's dtype.

A group has eight scaled magnitudes. In a 16-bit model their lower bytes make one table and their
upper bytes another, so a weight takes two lookups and no arithmetic.

float32 models, and the portable variant with its costly lookups, look up the unscaled value and
multiply. Every E2M1 and INT4 value fits the top byte of a float16, so one table serves every group.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.formats import MXFP4, NVFP4
from vllm_kimi_plugin.formats.fp8 import power_of_two
from vllm_kimi_plugin.formats.number_format import E8M0_BIAS
from vllm_kimi_plugin.formats.weight import QuantizedWeight, decode_scales
from vllm_kimi_plugin.kernels.lookup import (
    SIGNS,
    lookup_asymmetric,
    lookup_symmetric,
    lookup_unsigned,
    zeroing_selectors,
)
from vllm_kimi_plugin.kernels.permute import permute, pick_bytes


def fit_to_tables(weight: QuantizedWeight) -> QuantizedWeight:
    """The same matrix, with what the tables cannot hold moved out of its group scales.

    A scale that is not finite spoils its row's result, so it goes to the row scale. An NVFP4
    scale's sign goes to its codes, and so does a scale of zero.
    """
    scales = decode_scales(weight.scales)
    weight = replace(weight, row_scales=weight.row_scales.where(scales.isfinite().all(-1), torch.nan))
    if weight.format != NVFP4:
        return weight
    scale_bytes = weight.scales.view(torch.uint8)
    groups = weight.codes.unflatten(-1, (-1, NVFP4.group_size // 2))
    groups = (groups ^ (scale_bytes >> 7)[..., None] * 0x88) * (scales != 0)[..., None]
    return replace(weight, codes=groups.flatten(-2), scales=(scale_bytes & 0x7F).view(weight.scales.dtype))


def encode_scales(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """One stored scale element per 32 weights, and the row scales that go with them."""
    if weight.format == NVFP4:
        return weight.scales.contiguous().view(torch.int16), weight.row_scales
    if weight.format == MXFP4:
        # E8M0 outranges float16, so each row's largest scale becomes 2^13, whose sixfold float16 still holds.
        shift = (E8M0_BIAS + 13 - weight.scales.amax(-1).int()).clamp(max=120)
        exponents = (weight.scales + shift[..., None]).clamp(min=0).to(torch.uint8)
        return exponents, weight.row_scales * power_of_two(-shift)
    return weight.scales, weight.row_scales


@triton.jit
def _decode_e4m3(byte: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    # In a float16's place, the exponent's bias is 8 too large. This needs no OCP hardware.
    bits = (byte & 0x7F) << 7
    if SIGNED:
        bits |= (byte & 0x80) << 8
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _decode_scales(scales: tl.tensor, FORMAT: tl.constexpr, SIGNED: tl.constexpr) -> tl.tensor:
    """Stored elements [rows, 4] to float32 [rows, 4, their groups, 1]."""
    if FORMAT == "nvfp4":
        return tl.join(_decode_e4m3(scales, SIGNED), _decode_e4m3(scales >> 8, SIGNED))[:, :, :, None]
    elif FORMAT == "mxfp4":
        return (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)[:, :, None, None]
    else:
        return scales.to(tl.float32)[:, :, None, None]


@triton.jit
def unpack_unscaled(
    words: tl.tensor, FORMAT: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each word to two words of float16 top bytes."""
    zero = tl.zeros(words.shape, tl.uint32)
    if FORMAT == "int4":
        low, high = zero + 0x42403C00, zero + 0x47464544  # 3 2 1 0, 7 6 5 4
        return lookup_asymmetric(words, low, high, (low | 0x48) ^ SIGNS, high ^ SIGNS, AMD, PORTABLE)
    else:
        low, high = zero + 0x3E3C3800, zero + 0x46444240  # 1.5 1 0.5 0, 6 4 3 2
        return lookup_symmetric(words, low, high, AMD, PORTABLE)


@triton.jit
def apply_scales(top_bytes: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Bytes [rows, 4, 2, 16] times their lanes' scales [rows, 4], in float32."""
    values = (top_bytes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    return values * _decode_scales(scales, FORMAT, SIGNED=True)


@triton.jit
def _pair(
    a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, AMD: tl.constexpr, ROUND_A: tl.constexpr = False,
    ROUND_B: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Two float32 as DTYPE in one word, b:a. The flags mark those that bfloat16 may not hold exactly."""
    if tl.float16 == DTYPE or ((ROUND_A or ROUND_B) and not AMD):
        a, b = a.to(DTYPE).to(tl.uint16, bitcast=True), b.to(DTYPE).to(tl.uint16, bitcast=True)
        return a.to(tl.uint32) | (b.to(tl.uint32) << 16)
    else:
        # To nearest, ties to even. gfx942 has no instruction for it, and Triton's cast spends more on NaN.
        a, b = a.to(tl.uint32, bitcast=True), b.to(tl.uint32, bitcast=True)
        if ROUND_A:
            a += 0x7FFF + ((a >> 16) & 1)
        if ROUND_B:
            b += 0x7FFF + ((b >> 16) & 1)
        return pick_bytes(a, b, 0x7632, AMD, False)


@triton.jit
def _magnitudes(
    scales: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, AMD: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each group's eight scaled magnitudes, two to a word. Their order is that of the lookup that reads them."""
    if FORMAT == "nvfp4" and not AMD:
        # Hopper converts both with one instruction.
        s = tl.join(scales.to(tl.uint8), (scales >> 8).to(tl.uint8)).to(tl.float8e4nv, bitcast=True)
        s = s.to(tl.float32)[:, :, :, None]
    else:
        s = _decode_scales(scales, FORMAT, SIGNED=False)
    if FORMAT == "int4":
        # A scale of the model's own dtype stays exact when it is doubled.
        FOREIGN: tl.constexpr = scales.dtype != DTYPE
        return (
            _pair(s * (4 if AMD else 8), s, DTYPE, AMD, FOREIGN, FOREIGN),
            _pair(s * 2, s * 3, DTYPE, AMD, FOREIGN, True),
            _pair(s * (8 if AMD else 4), s * 5, DTYPE, AMD, FOREIGN, True),
            _pair(s * 6, s * 7, DTYPE, AMD, True, True),
        )
    elif FORMAT == "mxfp4":
        return (
            # Given a tensor of zeros here, Triton passes Hopper's weights through shared memory.
            _pair(s * 0.5, s * 0.5, DTYPE, AMD) << 16,
            _pair(s, s * 1.5, DTYPE, AMD),
            _pair(s * 2, s * 3, DTYPE, AMD),
            _pair(s * 4, s * 6, DTYPE, AMD),
        )
    else:
        # NVFP4 needs twice the tables. But its products are all normal, so an add to the exponent doubles them.
        DOUBLE: tl.constexpr = 1 << DTYPE.fp_mantissa_width
        pair = _pair(s, s * 1.5, DTYPE, AMD)
        return (pair - DOUBLE) << 16, pair, pair + DOUBLE * 0x10001, pair + DOUBLE * 0x20002


@triton.jit
def _lookup_scaled(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, AMD: tl.constexpr
) -> tl.tensor:
    """Words [rows, 4, 2, 2] to their weights, in three more dimensions of size 2."""
    a, b, c, d = _magnitudes(scales, DTYPE, FORMAT, AMD)
    lower_low, lower_high = pick_bytes(a, b, 0x6420, AMD, False), pick_bytes(c, d, 0x6420, AMD, False)
    upper_low, upper_high = pick_bytes(a, b, 0x7531, AMD, False), pick_bytes(c, d, 0x7531, AMD, False)
    if FORMAT != "int4":
        lower = lookup_unsigned(words, lower_low, lower_high, AMD, False)
        upper = lookup_symmetric(words, upper_low, upper_high, AMD, False)
    elif AMD:
        first, first_signs = zeroing_selectors(words)
        second, second_signs = zeroing_selectors(words >> 4)
        lower = permute(lower_low, lower_high, first, AMD, False), permute(lower_low, lower_high, second, AMD, False)
        upper = (
            permute(upper_low, upper_high, first, AMD, False) ^ first_signs,
            permute(upper_low, upper_high, second, AMD, False) ^ second_signs,
        )
    else:
        lower = lookup_asymmetric(words, lower_low & 0xFFFFFF00, lower_high, lower_low, lower_high, AMD, False)
        upper = lookup_asymmetric(
            words, upper_low & 0xFFFFFF00, upper_high, upper_low ^ SIGNS, upper_high ^ SIGNS, AMD, False
        )
    pairs = tl.join(
        tl.join(pick_bytes(lower[0], upper[0], 0x5140, AMD, False), pick_bytes(lower[1], upper[1], 0x5140, AMD, False)),
        tl.join(pick_bytes(lower[0], upper[0], 0x7362, AMD, False), pick_bytes(lower[1], upper[1], 0x7362, AMD, False)),
    )
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def unpack_exact(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, AMD: tl.constexpr,
    PORTABLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Words [rows, 4, 4] and their lanes' scales [rows, 4] to weights, in a shape that flattens to [rows, 4, 32]."""
    tl.static_assert((FORMAT == "nvfp4" or FORMAT == "mxfp4") or FORMAT == "int4", "w4a16 cannot unpack this format")
    ROWS: tl.constexpr = words.shape[0]
    if PORTABLE or tl.float32 == DTYPE:
        first, second = unpack_unscaled(words, FORMAT, AMD, PORTABLE)
        both = tl.join(first, second)
        even = tl.join(both.to(tl.uint8), (both >> 16).to(tl.uint8))
        odd = tl.join((both >> 8).to(tl.uint8), (both >> 24).to(tl.uint8))
        return apply_scales(tl.join(even, odd).reshape(ROWS, 4, 2, 16), scales, FORMAT).to(DTYPE)
    else:
        return _lookup_scaled(words.reshape(ROWS, 4, 2, 2), scales, DTYPE, FORMAT, AMD)
