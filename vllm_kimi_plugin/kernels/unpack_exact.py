"""w4a16 weights: look up the unscaled value, then multiply by the checkpoint's own scale.

Every E2M1 and INT4 value fits the top byte of a float16, so one table serves every group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.formats import MXFP4, NVFP4
from vllm_kimi_plugin.formats.fp8 import headroom, power_of_two
from vllm_kimi_plugin.formats.weight import QuantizedWeight, decode_scales
from vllm_kimi_plugin.kernels.lookup import SIGNS, lookup_asymmetric, lookup_symmetric


def encode_scales(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """One stored scale element per 32 weights, and the row scales that go with them."""
    if weight.format == NVFP4:
        return weight.scales.contiguous().view(torch.int16), weight.row_scales
    if weight.format == MXFP4:
        # E8M0 outranges float16, so each row is moved to the top of float16's range.
        peaks = decode_scales(weight.scales.amax(-1)) * MXFP4.largest
        shift = headroom(peaks, torch.finfo(torch.float16).max)
        exponents = (weight.scales + shift[..., None]).clamp(min=0).to(torch.uint8)
        return exponents, weight.row_scales * power_of_two(-shift)
    return weight.scales, weight.row_scales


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
def _decode_e4m3(byte: tl.tensor) -> tl.tensor:
    # In a float16's place, the exponent's bias is 8 too large. This needs no OCP hardware.
    bits = ((byte & 0x7F) << 7) | ((byte & 0x80) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def apply_scales(top_bytes: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Bytes [rows, 4, 2, 16] times their lanes' scales [rows, 4], in float32."""
    values = (top_bytes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    if FORMAT == "nvfp4":
        return values * tl.join(_decode_e4m3(scales), _decode_e4m3(scales >> 8))[:, :, :, None]
    elif FORMAT == "mxfp4":
        return values * (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)[:, :, None, None]
    else:
        return values * scales.to(tl.float32)[:, :, None, None]
