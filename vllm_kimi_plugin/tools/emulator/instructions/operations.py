"""What each vector opcode computes in one lane, whatever its encoding."""

import operator
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vllm_kimi_plugin.tools.emulator import floats
from vllm_kimi_plugin.tools.emulator.floats import F16, F32, F64, I16, I32, I64, U16, U32, U64, Array, DType, flush
from vllm_kimi_plugin.tools.emulator.instructions.scalar import COMPARISONS, bit_field, reverse_bits
from vllm_kimi_plugin.tools.emulator.waves import LANES, as_bits


class Special(Enum):
    """A source that is not read as a plain type."""

    MASK = auto()
    """A bit for each lane: VCC, unless the instruction names another pair of registers."""
    TARGET = auto()
    """Its old value, as a float32."""
    SATURATE = auto()
    """MODE.FP16_OVFL"""


_MASK, _TARGET, _SATURATE = Special


class Operation(NamedTuple):
    sources: tuple[DType | Special, ...]
    compute: Callable[..., Any]
    """The result's dtype decides what is written. A 16-bit result clears the upper half, as on all of gfx9."""


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of an odd byte, 12 gives 0x00 and the rest 0xFF."""
    high, low, selectors = np.broadcast_arrays(high, low, selectors)
    table = np.stack([low, high], -1).view(np.uint8)
    selectors = np.ascontiguousarray(selectors)[..., None].view(np.uint8)
    if selectors.max() > 7:
        signs = (table[..., 1::2] >> 7) * np.uint8(0xFF)
        constants = np.broadcast_to(np.array([0x00, 0xFF], np.uint8), (*table.shape[:2], 2))
        table, selectors = np.concatenate([table, signs, constants], -1), np.minimum(selectors, 13)
    starts = np.arange(0, table.size, table.shape[-1]).reshape(*table.shape[:2], 1)
    return table.take(starts + selectors.astype(np.intp)).view(U32)[..., 0]


def _to_integer(dtype: type[np.integer], x: Array) -> Array:
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(np.trunc(x).astype(F64)), limits.min, limits.max).astype(dtype)


def _byte_to_float(byte: int, x: Array) -> Array:
    return ((x >> 8 * byte) & 0xFF).astype(F32)


def _pack_f16(low: Array, high: Array) -> Array:
    return as_bits(low) | (as_bits(high) << 16)


def _low24(x: Array) -> Array:
    return x << 8 >> 8


def _high_word(x: Array) -> Array:
    return (x >> 32).astype(U32)


def _min3(a: Array, b: Array, c: Array) -> Array:
    return np.fmin(np.fmin(a, b), c)


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(np.isnan(middle), _min3(a, b, c), middle)


def _count_lanes_below(first_lane: int, mask: Array, addend: Array) -> Array:
    below = mask & ((1 << np.clip(LANES - first_lane, 0, 32)) - 1).astype(U32)
    return np.unpackbits(below[..., None].view(np.uint8), -1).sum(-1, dtype=U32) + addend


def _in_class(x: Array, classes: Array) -> Array:
    """The bits of `classes`: signalling NaN, quiet NaN, then -inf, -normal, -subnormal, -0 and their opposites."""
    magnitude = x.view(U32) & 0x7FFFFFFF
    size = (magnitude > 0).astype(U32) + (magnitude >= 0x800000) + (magnitude >= 0x7F800000)
    bit = np.where(np.isnan(x), (magnitude >> 22) & 1, np.where(np.signbit(x), 5 - size, 6 + size))
    return (classes >> bit) & 1 == 1


def _negated(relation: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    return ~relation(a, b)


_FLOAT_RELATIONS: dict[str, Callable[[Array, Array], Array]] = {
    **{name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "lg": lambda a, b: (a < b) | (a > b),
}
_FLOAT_RELATIONS |= {f"n{name}": partial(_negated, relation) for name, relation in _FLOAT_RELATIONS.items()}
_FLOAT_RELATIONS |= {"u": lambda a, b: np.isnan(a) | np.isnan(b), "o": lambda a, b: ~np.isnan(a) & ~np.isnan(b)}


def _for_each_type() -> dict[str, Operation]:
    table: dict[str, Operation] = {}
    types: dict[str, DType] = {"u16": U16, "i16": I16, "f16": F16, "u32": U32, "i32": I32, "f32": F32}
    for suffix, dtype in types.items():
        table |= {
            f"add_{suffix}": Operation((dtype, dtype), operator.add),
            f"sub_{suffix}": Operation((dtype, dtype), operator.sub),
            f"subrev_{suffix}": Operation((dtype, dtype), lambda a, b: b - a),
            f"min_{suffix}": Operation((dtype, dtype), np.fmin),
            f"max_{suffix}": Operation((dtype, dtype), np.fmax),
        }
        if suffix.endswith("32"):
            table |= {
                f"min3_{suffix}": Operation((dtype,) * 3, _min3),
                f"max3_{suffix}": Operation((dtype,) * 3, lambda a, b, c: np.fmax(np.fmax(a, b), c)),
                f"med3_{suffix}": Operation((dtype,) * 3, _median),
            }
    for suffix, dtype in (types | {"u64": U64, "i64": I64}).items():
        for name, relation in (_FLOAT_RELATIONS if suffix.startswith("f") else COMPARISONS).items():
            table[f"cmp_{name}_{suffix}"] = Operation((dtype, dtype), relation)
    return table


_MOVE = Operation((U32,), lambda a: a)
OPERATIONS = {
    **_for_each_type(),
    **dict.fromkeys(["mov_b32", "accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"], _MOVE),
    "mov_b64": Operation((U64,), lambda a: a),
    "cndmask_b32": Operation((U32, U32, _MASK), lambda a, b, mask: np.where(mask, b, a)),
    # Bits
    "not_b32": Operation((U32,), operator.invert),
    "bfrev_b32": Operation((U32,), reverse_bits),
    "and_b32": Operation((U32, U32), operator.and_),
    "or_b32": Operation((U32, U32), operator.or_),
    "xor_b32": Operation((U32, U32), operator.xor),
    "or3_b32": Operation((U32, U32, U32), lambda a, b, c: a | b | c),
    "and_or_b32": Operation((U32, U32, U32), lambda a, b, c: (a & b) | c),
    "bfi_b32": Operation((U32, U32, U32), lambda mask, a, b: (mask & a) | (~mask & b)),
    "bfe_u32": Operation((U32, U32, U32), lambda a, start, width: (a >> (start & 31)) & ((1 << (width & 31)) - 1)),
    "bfe_i32": Operation((I32, U32, U32), lambda a, start, width: bit_field(a, start & 31, width & 31).astype(U32)),
    "alignbit_b32": Operation((U32, U32, U32), lambda a, b, n: (((a.astype(U64) << 32) | b) >> (n & 31)).astype(U32)),
    "perm_b32": Operation((U32, U32, U32), _permute_bytes),
    "mbcnt_lo_u32_b32": Operation((U32, U32), partial(_count_lanes_below, 0)),
    "mbcnt_hi_u32_b32": Operation((U32, U32), partial(_count_lanes_below, 32)),
    # Shifts
    "lshlrev_b16": Operation((U16, U16), lambda n, a: a << (n & 15)),
    "lshrrev_b16": Operation((U16, U16), lambda n, a: a >> (n & 15)),
    "ashrrev_i16": Operation((I16, I16), lambda n, a: a >> (n & 15)),
    "lshlrev_b32": Operation((U32, U32), lambda n, a: a << (n & 31)),
    "lshrrev_b32": Operation((U32, U32), lambda n, a: a >> (n & 31)),
    "ashrrev_i32": Operation((I32, I32), lambda n, a: a >> (n & 31)),
    "lshlrev_b64": Operation((U32, U64), lambda n, a: a << (n & 63)),
    "lshrrev_b64": Operation((U32, U64), lambda n, a: a >> (n & 63)),
    "ashrrev_i64": Operation((I32, I64), lambda n, a: a >> (n & 63)),
    "lshl_or_b32": Operation((U32, U32, U32), lambda a, n, c: (a << (n & 31)) | c),
    "lshl_add_u32": Operation((U32, U32, U32), lambda a, n, c: (a << (n & 31)) + c),
    "lshl_add_u64": Operation((U64, U32, U64), lambda a, n, c: (a << (n & 7)) + c),
    "add_lshl_u32": Operation((U32, U32, U32), lambda a, b, n: (a + b) << (n & 31)),
    # Integers
    "add3_u32": Operation((U32, U32, U32), lambda a, b, c: a + b + c),
    "xad_u32": Operation((U32, U32, U32), lambda a, b, c: (a ^ b) + c),
    "mul_lo_u16": Operation((U16, U16), operator.mul),
    "mad_legacy_u16": Operation((U16, U16, U16), lambda a, b, c: a * b + c),
    "mul_lo_u32": Operation((U32, U32), operator.mul),
    "mul_hi_u32": Operation((U32, U32), lambda a, b: _high_word(a.astype(U64) * b)),
    "mul_hi_i32": Operation((I32, I32), lambda a, b: _high_word(a.astype(I64) * b)),
    "mul_u32_u24": Operation((U32, U32), lambda a, b: _low24(a) * _low24(b)),
    "mul_i32_i24": Operation((I32, I32), lambda a, b: _low24(a) * _low24(b)),
    "mad_u32_u24": Operation((U32, U32, U32), lambda a, b, c: _low24(a) * _low24(b) + c),
    "mad_i32_i24": Operation((I32, I32, I32), lambda a, b, c: _low24(a) * _low24(b) + c),
    "mul_hi_u32_u24": Operation((U32, U32), lambda a, b: _high_word(_low24(a).astype(U64) * _low24(b))),
    # Floats
    "mul_f16": Operation((F16, F16), operator.mul),
    "fma_f16": Operation((F16, F16, F16), lambda a, b, c: (a.astype(F64) * b + c).astype(F16)),
    "mul_f32": Operation((F32, F32), operator.mul),
    **dict.fromkeys(["fma_f32", "fmaak_f32", "fmamk_f32"], Operation((F32, F32, F32), floats.fma)),
    "fmac_f32": Operation((F32, F32, _TARGET), floats.fma),
    "ldexp_f32": Operation((F32, I32), np.ldexp),
    "rndne_f32": Operation((F32,), np.rint),
    "trunc_f32": Operation((F32,), np.trunc),
    "div_fixup_f32": Operation((F32, F32, F32), floats.div_fixup),
    "div_fmas_f32": Operation((F32, F32, F32, _MASK), floats.div_fmas),
    "cmp_class_f32": Operation((F32, U32), _in_class),
    # These are rounded exactly here. The hardware's are within one unit in the last place.
    "exp_f32": Operation((F32,), lambda a: flush(np.exp2(a.astype(F64)).astype(F32))),
    **dict.fromkeys(["rcp_f32", "rcp_iflag_f32"], Operation((F32,), lambda a: flush(1 / flush(a)))),
    "rsq_f32": Operation((F32,), lambda a: (1 / np.sqrt(flush(a).astype(F64))).astype(F32)),
    # Conversions
    "cvt_f32_f16": Operation((F16,), lambda a: a.astype(F32)),
    "cvt_f32_u32": Operation((U32,), lambda a: a.astype(F32)),
    "cvt_f32_i32": Operation((I32,), lambda a: a.astype(F32)),
    "cvt_f32_bf16": Operation((U16,), floats.from_bf16),
    **{f"cvt_f32_ubyte{byte}": Operation((U32,), partial(_byte_to_float, byte)) for byte in range(4)},
    "cvt_u32_f32": Operation((F32,), partial(_to_integer, U32)),
    "cvt_i32_f32": Operation((F32,), partial(_to_integer, I32)),
    "cvt_f16_f32": Operation((F32, _SATURATE), floats.to_f16),
    "cvt_pk_f16_f32": Operation(
        (F32, F32, _SATURATE), lambda a, b, saturate: _pack_f16(floats.to_f16(a, saturate), floats.to_f16(b, saturate))
    ),
    "cvt_pk_bf16_f32": Operation((F32, F32), lambda a, b: floats.to_bf16(a) | (floats.to_bf16(b) << 16)),
    "pack_b32_f16": Operation((F16, F16), _pack_f16),
}
"""By opcode, without its `v_`."""

CLAMPED = {"sub_u32": Operation((U32, U32), lambda a, b: a - np.minimum(a, b))}
"""With the `clamp` modifier."""


def _with_carry(total: Array) -> tuple[Array, Array]:
    return total.astype(U32), total >> 32 != 0


def _wide_multiply_add(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    total = a.astype(c.dtype) * b + c
    return total, total < c


FLAGGED = {
    "div_scale_f32": Operation((F32, F32, F32), floats.div_scale),
    "mad_u64_u32": Operation((U32, U32, U64), _wide_multiply_add),
    "mad_i64_i32": Operation((I32, I32, I64), _wide_multiply_add),
    "add_co_u32": Operation((U32, U32), lambda a, b: _with_carry(a.astype(I64) + b)),
    "sub_co_u32": Operation((U32, U32), lambda a, b: _with_carry(a.astype(I64) - b)),
    "subrev_co_u32": Operation((U32, U32), lambda a, b: _with_carry(b.astype(I64) - a)),
    "addc_co_u32": Operation((U32, U32, _MASK), lambda a, b, carry: _with_carry(a.astype(I64) + b + carry)),
    "subb_co_u32": Operation((U32, U32, _MASK), lambda a, b, borrow: _with_carry(a.astype(I64) - b - borrow)),
    "subbrev_co_u32": Operation((U32, U32, _MASK), lambda a, b, borrow: _with_carry(b.astype(I64) - a - borrow)),
}
"""These also give a flag for each lane, which goes to the second operand."""
