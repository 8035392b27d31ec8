"""The byte permute instruction: four lookups in an 8-byte table at once."""

import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.gemm.intrinsics import call_amd


@triton.jit
def _permute_twin(low: tl.tensor, high: tl.tensor, selectors: tl.tensor, AMD: tl.constexpr) -> tl.tensor:
    """`prmt.b32` or `v_perm_b32` in plain Triton, with every selector value of the ISA manuals."""
    result = 0
    for i in tl.static_range(4):
        if AMD:
            # 8-11 spread the sign of byte 1, 3, 5 or 7; 12 gives 0x00; 13 and up give 0xFF.
            selector = (selectors >> (8 * i)) & 0xFF
            index = tl.where(selector < 8, selector, 2 * selector + 1) & 7
        else:
            # 8-15 spread the sign of byte 0-7.
            selector = (selectors >> (4 * i)) & 0xF
            index = selector & 7
        byte = (tl.where(index < 4, low, high) >> (8 * (index & 3))) & 0xFF
        byte = tl.where(selector < 8, byte, (byte >> 7) * 0xFF)
        if AMD:
            byte = tl.where(selector < 12, byte, tl.minimum(selector - 12, 1) * 0xFF)
        result = byte << (8 * i) | result
    return result


@triton.jit
def permute(
    low: tl.tensor, high: tl.tensor, selectors: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tl.tensor:
    """Byte i of the result is byte `selector i` of high:low. All operands are uint32.

    NVIDIA   selectors = .... .... .... .... 3333 2222 1111 0000
    AMD      selectors = 3333 3333 2222 2222 1111 1111 0000 0000
    """
    if PORTABLE:
        return _permute_twin(low, high, selectors, AMD)
    elif AMD:
        return call_amd("llvm.amdgcn.perm", high, low, selectors)
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, is_pure=True, pack=1
        )


@triton.jit
def pick_bytes(
    low: tl.tensor, high: tl.tensor, ORDER: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr
) -> tl.tensor:
    """`permute` with fixed selectors: one hex digit of ORDER for each byte of the result."""
    SPREAD: tl.constexpr = (ORDER & 0xF) | (ORDER & 0xF0) << 4 | (ORDER & 0xF00) << 8 | (ORDER & 0xF000) << 12
    return permute(low, high, tl.full(low.shape, SPREAD if AMD else ORDER, tl.uint32), AMD, PORTABLE)
