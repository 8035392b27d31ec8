"""w4a8 weights: each group's scale is folded into its own table of FP8 bytes.

Doubling a normal FP8 number adds 8 to its byte, so a table follows from the bytes of a few
odd multiples of the scale. Those are rounded at load and stored in place of the scale:

    MXFP4   0aaaaaaa            a: the byte of 1 * scale
    NVFP4   caaaaaaa            c: 1.5 * scale is a + 4 + c
    INT4    00ffddee aaaaaaaa   3, 5 and 7 * scale are a + 11 + d, a + 17 + e, a + 21 + f

The tables are OCP bytes. gfx942 reads the same bytes as half the value, and its row scales
are doubled.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.formats import MXFP4, NVFP4
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.lookup import SIGNS, lookup_asymmetric, lookup_symmetric
from vllm_kimi_plugin.kernels.permute import pick_bytes


def encode_scales(scales: Tensor, layout: Layout) -> Tensor:
    """Scales from `fit_to_fp8` to one stored integer per 32 weights."""

    def byte_of(multiple: float) -> Tensor:
        return (scales * multiple).to(torch.float8_e4m3fn).view(torch.uint8).short()

    if layout.is_native:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)
    one = byte_of(1)
    if layout.format == MXFP4:
        return one.to(torch.uint8)
    if layout.format == NVFP4:
        return (one | (byte_of(1.5) - one - 4) << 7).to(torch.uint8).view(torch.int16)
    return one | (byte_of(5) - one - 17) << 8 | (byte_of(3) - one - 11) << 10 | (byte_of(7) - one - 21) << 12


@triton.jit
def _e2m1_table(
    ones: tl.tensor, halves: tl.tensor, GROUP: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Byte GROUP of `ones` is a, and of `halves` is a + c. Their top bytes are zero."""
    #        1.5      1   0.5  0           6         4       3        2
    # low = [a+c+4,   a,  a-8, 0]   high = [a+c+20,  a+16,   a+c+12,  a+8]
    low = pick_bytes(ones, halves, 0x4003 + GROUP * 0x1110, AMD, PORTABLE) + (0x04000000 - 0x0800)
    high = pick_bytes(ones, halves, 0x4040 + GROUP * 0x1111, AMD, PORTABLE) + 0x14100C08
    return low, high


@triton.jit
def unpack_fp8(
    words: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Words [rows, 4, 2, 2] and their lanes' scales [rows, 4] to two words of FP8 bytes for each."""
    if FORMAT == "mxfp4":
        low, high = _e2m1_table(scales, scales, 0, AMD, PORTABLE)
        return lookup_symmetric(words, low[:, :, None, None], high[:, :, None, None], AMD, PORTABLE)
    elif FORMAT == "nvfp4":
        ones = scales & 0x7F7F
        halves = ones + ((scales >> 7) & 0x0101)
        low0, high0 = _e2m1_table(ones, halves, 0, AMD, PORTABLE)
        low1, high1 = _e2m1_table(ones, halves, 1, AMD, PORTABLE)
        low, high = tl.join(low0, low1), tl.join(high0, high1)
        return lookup_symmetric(words, low[:, :, :, None], high[:, :, :, None], AMD, PORTABLE)
    else:
        tl.static_assert(FORMAT == "int4", "w4a8 cannot unpack this format")
        scales = scales[:, :, None, None]
        # The multiplication moves e, d and f to a byte each.
        #         7        6        5        4
        # high = [a+21+f,  a+19+d,  a+17+e,  a+16]
        corrections = ((scales & 0x3F00) * 0x1041) & 0x03030300
        high = pick_bytes(scales, scales, 0x0000, AMD, PORTABLE) + corrections + 0x15131110
        # 3, 2, 1 and 8 are 6 / 2, 4 / 2, 4 / 4 and 4 * 2.
        low = pick_bytes(high, high, 0x2000, AMD, PORTABLE) - (0x08081000 - 0x08)
        return lookup_asymmetric(words, low & 0xFFFFFF00, high, low ^ SIGNS, high ^ SIGNS, AMD, PORTABLE)
