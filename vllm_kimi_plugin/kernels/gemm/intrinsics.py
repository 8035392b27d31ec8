"""Machine instructions that Triton has no operation for. Most take a pair of 16-bit numbers in each uint32.

On NVIDIA they are inline PTX. On AMD they are LLVM's intrinsics, because LLVM must know an instruction to insert the
wait states that CDNA requires around matrix instructions. `Tile.arguments` links intrinsics.ll, which wraps them.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import core

_MINUS_ZEROS = tl.constexpr(0x80008000)


def call_amd(name: Any, *operands: tl.tensor, is_pure: Any = True, _semantic: object = None) -> tl.tensor:
    """Call a function of intrinsics.ll, or an intrinsic of LLVM's, on each element. It returns a uint32."""
    signature = {tuple(one.dtype for one in operands): (core._unwrap_if_constexpr(name), tl.uint32)}
    is_pure = core._unwrap_if_constexpr(is_pure)
    return core.extern_elementwise("", "", list(operands), signature, is_pure=is_pure, _semantic=_semantic)


# As `core.extern` does, but without its wrapper, which refuses to run in the interpreter.
setattr(call_amd, core.TRITON_BUILTIN, True)


@triton.jit
def words_of(VALUE: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.full(like.shape, VALUE, tl.uint32)


@triton.jit
def mask_and_set(words: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    """Compute words & MASK | BITS on NVIDIA. Left to itself, ptxas takes an instruction for each constant."""
    if PORTABLE:
        return (words & MASK) | BITS
    else:
        operands = [words, words_of(MASK, words), words_of(BITS, words)]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def twice(halves: tl.tensor, AMD: tl.constexpr) -> tl.tensor:
    """Return a pair that holds the same 16 bits twice. The upper half of `halves` must be zero."""
    if AMD:
        return call_amd("vllm_kimi_twice", halves)
    else:
        return halves * 0x10001


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr, AMD: tl.constexpr) -> tl.tensor:
    """a * b + c, rounded once, with subnormal numbers kept. AMD has it for float16 only."""
    if AMD:
        tl.static_assert(tl.float16 == DTYPE)
        return call_amd("vllm_kimi_fma_pairs", a, b, c)
    elif tl.float16 == DTYPE:
        return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def multiply_pairs(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, AMD: tl.constexpr) -> tl.tensor:
    return fma_pairs(a, b, words_of(_MINUS_ZEROS, b), DTYPE, AMD)


@triton.jit
def max_pairs(a: tl.tensor, b: tl.tensor, AMD: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    """Return the larger of each two unsigned integers."""
    if PORTABLE:
        return tl.maximum(a & 0xFFFF, b & 0xFFFF) | (tl.maximum(a >> 16, b >> 16) << 16)
    elif AMD:
        return call_amd("vllm_kimi_max_pairs", a, b)
    else:
        return tl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def _fp8_byte(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Drops 20 bits of the mantissa, to nearest and ties to even, and moves the exponent to FP8's bias."""
    bits = x.to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    return tl.where(bits == 0, 0, ((rounded - ((127 - DTYPE.exponent_bias) << 3)) & 0x7F) | ((bits >> 24) & 0x80))


@triton.jit
def fp8_bytes(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, DTYPE: tl.constexpr, AMD: tl.constexpr,
    PORTABLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Four float32 in the GPU's own FP8, DTYPE, with `a` in the lowest byte. Each must be +0 or a normal FP8."""
    if PORTABLE:
        return _fp8_byte(a, DTYPE) | _fp8_byte(b, DTYPE) << 8 | _fp8_byte(c, DTYPE) << 16 | _fp8_byte(d, DTYPE) << 24
    elif AMD:
        return call_amd("vllm_kimi_to_" + DTYPE.name, a, b, c, d)
    else:
        return tl.inline_asm_elementwise(
            "{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
            " mov.b32 $0, {low, high};}",
            "=r,f,f,f,f", [a, b, c, d], tl.uint32, True, 1,
        )  # fmt: skip


@triton.jit
def fp4_pairs(codes: tl.tensor, powers: tl.tensor, BYTE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Multiply the two E2M1 codes in one byte of each word by a float32 power of two, on gfx950."""
    return call_amd("vllm_kimi_fp4_to_" + DTYPE.name, codes, powers, words_of(BYTE, powers))
