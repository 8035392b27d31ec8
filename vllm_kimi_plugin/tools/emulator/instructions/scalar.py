"""Scalar arithmetic."""

import operator
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import EXEC, AsmInstruction, AsmOperand
from vllm_kimi_plugin.tools.emulator.floats import I16, I32, I64, U32, U64, Array, DType
from vllm_kimi_plugin.tools.emulator.waves import Action, Waves

COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_COMPARED_TYPES: dict[str, DType] = {"i32": I32, "u32": U32, "u64": U64}
_LOGIC: dict[str, Callable[[Array, Array], Array]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


class _Special(Enum):
    """A source that is not read as a plain type."""

    SCC = auto()
    TARGET = auto()
    """Its old value, as a signed integer."""
    SHORT = auto()
    """A 16-bit constant, sign-extended."""


_SCC, _TARGET, _SHORT = _Special


class _Operation(NamedTuple):
    sources: tuple[DType | _Special, ...]
    compute: Callable[..., Any]
    scc: Callable[..., Any] | None = None
    """From the result and the sources. None leaves SCC as it is."""


def bit_field(x: Array, start: Array, width: Array) -> Array:
    """Sign-extended if `x` is signed."""
    past_field = 1 << width.astype(I64)
    field = (x.astype(I64) >> start) & (past_field - 1)
    return field - ((field << 1) & past_field) if x.dtype.kind == "i" else field


def reverse_bits(x: Array) -> Array:
    return np.bitwise_or.reduce([((x >> bit) & 1) << (31 - bit) for bit in range(32)])


def _nonzero(result: Array, *_: Array) -> Array:
    return result.astype(U64 if result.dtype == U64 else U32) != 0


def _carry(result: Array, *_: Array) -> Array:
    return result >> 32 != 0


def _overflow(result: Array, *_: Array) -> Array:
    return result != result.astype(I32)


def _packed_bit_field(x: Array, place: Array) -> Array:
    return bit_field(x, start=place & 31, width=(place >> 16) & 127)


def _shift_and_add(shift: int, a: Array, b: Array) -> Array:
    return (a.astype(I64) << shift) + b


_OPERATIONS = {
    "s_mov_b32": _Operation((U32,), lambda a: a),
    "s_mov_b64": _Operation((U64,), lambda a: a),
    "s_movk_i32": _Operation((_SHORT,), lambda a: a),
    "s_brev_b32": _Operation((U32,), reverse_bits),
    "s_not_b32": _Operation((U32,), operator.invert, _nonzero),
    "s_not_b64": _Operation((U64,), operator.invert, _nonzero),
    "s_abs_i32": _Operation((I32,), np.abs, _nonzero),
    "s_sext_i32_i16": _Operation((U32,), lambda a: a.astype(I16)),
    "s_sext_i32_i8": _Operation((U32,), lambda a: a.astype(np.int8)),
    "s_add_i32": _Operation((I32, I32), lambda a, b: a.astype(I64) + b, _overflow),
    "s_sub_i32": _Operation((I32, I32), lambda a, b: a.astype(I64) - b, _overflow),
    "s_addk_i32": _Operation((_TARGET, _SHORT), lambda a, b: a.astype(I64) + b, _overflow),
    "s_add_u32": _Operation((U32, U32), lambda a, b: a.astype(I64) + b, _carry),
    "s_sub_u32": _Operation((U32, U32), lambda a, b: a.astype(I64) - b, _carry),
    "s_addc_u32": _Operation((U32, U32, _SCC), lambda a, b, carry: a.astype(I64) + b + carry, _carry),
    "s_subb_u32": _Operation((U32, U32, _SCC), lambda a, b, borrow: a.astype(I64) - b - borrow, _carry),
    "s_mul_i32": _Operation((U32, U32), operator.mul),
    "s_mulk_i32": _Operation((_TARGET, _SHORT), operator.mul),
    "s_mul_hi_u32": _Operation((U32, U32), lambda a, b: (a.astype(U64) * b) >> 32),
    "s_mul_hi_i32": _Operation((I32, I32), lambda a, b: (a.astype(I64) * b) >> 32),
    "s_lshl_b32": _Operation((U32, U32), lambda a, n: a << (n & 31), _nonzero),
    "s_lshr_b32": _Operation((U32, U32), lambda a, n: a >> (n & 31), _nonzero),
    "s_ashr_i32": _Operation((I32, I32), lambda a, n: a >> (n & 31), _nonzero),
    "s_lshl_b64": _Operation((U64, U32), lambda a, n: a << (n & 63), _nonzero),
    "s_lshr_b64": _Operation((U64, U32), lambda a, n: a >> (n & 63), _nonzero),
    "s_ashr_i64": _Operation((I64, I32), lambda a, n: (a >> (n & 63)).view(U64), _nonzero),
    "s_bfe_u32": _Operation((U32, U32), _packed_bit_field, _nonzero),
    "s_bfe_i32": _Operation((I32, U32), _packed_bit_field, _nonzero),
    "s_bitset1_b32": _Operation((_TARGET, U32), lambda a, n: a.view(U32) | (1 << (n & 31))),
    "s_bitset0_b32": _Operation((_TARGET, U32), lambda a, n: a.view(U32) & ~(1 << (n & 31))),
    "s_cselect_b32": _Operation((U32, U32, _SCC), lambda a, b, scc: np.where(scc, a, b)),
    "s_cselect_b64": _Operation((U64, U64, _SCC), lambda a, b, scc: np.where(scc, a, b)),
    "s_pack_ll_b32_b16": _Operation((U32, U32), lambda a, b: (a & 0xFFFF) | (b << 16)),
    "s_min_i32": _Operation((I32, I32), np.minimum, lambda _, a, b: a < b),
    "s_min_u32": _Operation((U32, U32), np.minimum, lambda _, a, b: a < b),
    "s_max_i32": _Operation((I32, I32), np.maximum, lambda _, a, b: a >= b),
    "s_max_u32": _Operation((U32, U32), np.maximum, lambda _, a, b: a >= b),
    **{f"s_lshl{n}_add_u32": _Operation((U32, U32), partial(_shift_and_add, n), _carry) for n in (1, 2, 3, 4)},
    **{f"s_{name}_b32": _Operation((U32, U32), compute, _nonzero) for name, compute in _LOGIC.items()},
    **{f"s_{name}_b64": _Operation((U64, U64), compute, _nonzero) for name, compute in _LOGIC.items()},
}


def _read(waves: Waves, operand: AsmOperand, kind: DType | _Special) -> Array:
    if not isinstance(kind, _Special):
        return waves.scalar(operand, kind)
    if kind is _SCC:
        return waves.scc
    return waves.scalar(operand).astype(I16).astype(I32) if kind is _SHORT else waves.scalar(operand, I32)


def _arithmetic(instruction: AsmInstruction) -> Action:
    kinds, compute, scc = instruction.look_up(_OPERATIONS, instruction.opcode)
    target, *written = instruction.operands
    # SCC and the target's old value have no operand of their own.
    sources = [(target if kind in (_SCC, _TARGET) else written.pop(0), kind) for kind in kinds]

    def run(waves: Waves) -> None:
        values = [_read(waves, operand, kind) for operand, kind in sources]
        result = compute(*values)
        waves.set_scalar(target, result)
        if scc:
            waves.scc = scc(result, *values)

    return run


def _compare(instruction: AsmInstruction) -> Action:
    short, relation, suffix = instruction.match(r"s_cmp(k?)_(\w\w)_(i32|u32|u64)")
    compare, (left, right) = instruction.look_up(COMPARISONS, relation), instruction.operands
    dtype = _COMPARED_TYPES[suffix]

    def run(waves: Waves) -> None:
        waves.scc = compare(waves.scalar(left, dtype), _read(waves, right, _SHORT if short and dtype is I32 else dtype))

    return run


def _test_bit(instruction: AsmInstruction) -> Action:
    (wanted,), (source, bit) = instruction.match(r"s_bitcmp([01])_b32"), instruction.operands

    def run(waves: Waves) -> None:
        waves.scc = (waves.scalar(source) >> (waves.scalar(bit) & 31)) & 1 == int(wanted)

    return run


def _save_exec(instruction: AsmInstruction) -> Action:
    (name,) = instruction.match(r"s_(\w+)_saveexec_b64")
    combine, (target, source) = instruction.look_up(_LOGIC, name), instruction.operands

    def run(waves: Waves) -> None:
        old = waves.scalar(EXEC, U64)
        new = combine(waves.scalar(source, U64), old)
        waves.set_scalar(target, old)
        waves.set_scalar(EXEC, new)
        waves.scc = new != 0

    return run


def decode(instruction: AsmInstruction) -> Action:
    """Return the function that executes a scalar instruction."""
    instruction.allow()
    if instruction.opcode.startswith("s_cmp"):
        return _compare(instruction)
    if instruction.opcode.startswith("s_bitcmp"):
        return _test_bit(instruction)
    return _save_exec(instruction) if "saveexec" in instruction.opcode else _arithmetic(instruction)
