"""Scalar arithmetic. Each entry: source types, the result, and what it leaves in SCC."""

import operator
import re

import numpy as np

from vllm_kimi_plugin.dryrun.emulator.program import EXEC, Operand
from vllm_kimi_plugin.dryrun.emulator.waves import TYPES, U32, U64

COMPARISONS = {
    "eq": operator.eq, "lg": operator.ne, "ne": operator.ne,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
}  # fmt: skip
_LOGIC = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "andn2": lambda a, b: a & ~b, "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b), "nor": lambda a, b: ~(a | b), "xnor": lambda a, b: ~(a ^ b),
}  # fmt: skip


def bit_field(x, start, width):
    """Sign-extended if `x` is signed."""
    width = width.astype(np.int64)
    field = x.astype(np.int64) >> start & (1 << width) - 1
    return field - (field << 1 & 1 << width) if x.dtype.kind == "i" else field


def reverse_bits(x):
    return sum((x >> i & 1) << 31 - i for i in range(32))


def _long(x):
    return x.astype(np.int64)


def _nonzero(result, *_):
    return result.astype(U64 if result.dtype == U64 else U32) != 0


def _carry(result, *_):
    return result >> 32 != 0


def _overflow(result, *_):
    return result != result.astype(np.int32)


# Type c is SCC and d is the destination's old value; neither is written as an operand.
_OPERATIONS = {
    "s_mov_b32": ("u", lambda a: a, None),
    "s_mov_b64": ("U", lambda a: a, None),
    "s_movk_i32": ("k", lambda a: a, None),
    "s_brev_b32": ("u", reverse_bits, None),
    "s_not_b32": ("u", operator.invert, _nonzero),
    "s_not_b64": ("U", operator.invert, _nonzero),
    "s_abs_i32": ("i", np.abs, _nonzero),
    "s_sext_i32_i16": ("u", lambda a: a.astype(np.int16), None),
    "s_sext_i32_i8": ("u", lambda a: a.astype(np.int8), None),
    "s_add_i32": ("ii", lambda a, b: _long(a) + b, _overflow),
    "s_sub_i32": ("ii", lambda a, b: _long(a) - b, _overflow),
    "s_addk_i32": ("dk", lambda a, b: _long(a) + b, _overflow),
    "s_add_u32": ("uu", lambda a, b: _long(a) + b, _carry),
    "s_sub_u32": ("uu", lambda a, b: _long(a) - b, _carry),
    "s_addc_u32": ("uuc", lambda a, b, c: _long(a) + b + c, _carry),
    "s_subb_u32": ("uuc", lambda a, b, c: _long(a) - b - c, _carry),
    "s_mul_i32": ("uu", operator.mul, None),
    "s_mulk_i32": ("dk", operator.mul, None),
    "s_mul_hi_u32": ("uu", lambda a, b: a.astype(U64) * b >> 32, None),
    "s_mul_hi_i32": ("ii", lambda a, b: _long(a) * b >> 32, None),
    "s_lshl_b32": ("uu", lambda a, b: a << (b & 31), _nonzero),
    "s_lshr_b32": ("uu", lambda a, b: a >> (b & 31), _nonzero),
    "s_ashr_i32": ("ii", lambda a, b: a >> (b & 31), _nonzero),
    "s_lshl_b64": ("Uu", lambda a, b: a << (b & 63), _nonzero),
    "s_lshr_b64": ("Uu", lambda a, b: a >> (b & 63), _nonzero),
    "s_ashr_i64": ("Ii", lambda a, b: (a >> (b & 63)).view(U64), _nonzero),
    "s_bfe_u32": ("uu", lambda a, b: bit_field(a, b & 31, b >> 16 & 127), _nonzero),
    "s_bfe_i32": ("iu", lambda a, b: bit_field(a, b & 31, b >> 16 & 127), _nonzero),
    "s_bitset1_b32": ("du", lambda d, a: d.view(U32) | 1 << (a & 31), None),
    "s_bitset0_b32": ("du", lambda d, a: d.view(U32) & ~(1 << (a & 31)), None),
    "s_cselect_b32": ("uuc", lambda a, b, c: np.where(c, a, b), None),
    "s_cselect_b64": ("UUc", lambda a, b, c: np.where(c, a, b), None),
    "s_pack_ll_b32_b16": ("uu", lambda a, b: a & 0xFFFF | b << 16, None),
    **{f"s_min_{t}32": (t * 2, np.minimum, lambda _, a, b: a < b) for t in "iu"},
    **{f"s_max_{t}32": (t * 2, np.maximum, lambda _, a, b: a >= b) for t in "iu"},
    **{f"s_lshl{n}_add_u32": ("uu", lambda a, b, n=n: (_long(a) << n) + b, _carry) for n in range(1, 5)},
    **{f"s_{name}_b{size}": (t * 2, f, _nonzero) for name, f in _LOGIC.items() for size, t in ((32, "u"), (64, "U"))},
}


def _read(w, operand, kind):
    if kind == "k":
        return w.scalar(operand).astype(np.int16).astype(np.int32)
    return w.scalar(operand, kind in "UI").view(TYPES["i" if kind == "d" else kind])


def decode(instruction):
    name, operands = instruction.name, instruction.operands
    if match := re.fullmatch(r"s_cmp(k?)_(\w\w)_([iu])(32|64)", name):
        kind = match[3].upper() if match[4] == "64" else match[3]
        second = "k" if match[1] and kind == "i" else kind

        def run(w):
            w.scc = COMPARISONS[match[2]](_read(w, operands[0], kind), _read(w, operands[1], second))

    elif match := re.fullmatch(r"s_bitcmp([01])_b32", name):

        def run(w):
            w.scc = w.scalar(operands[0]) >> (w.scalar(operands[1]) & 31) & 1 == int(match[1])

    elif match := re.fullmatch(r"s_(\w+)_saveexec_b64", name):
        mask = Operand("s", EXEC, 2)

        def run(w):
            old = w.scalar(mask, True)
            new = _LOGIC[match[1]](w.scalar(operands[1], True), old)
            w.set_scalar(operands[0], old)
            w.set_scalar(mask, new)
            w.scc = new != 0

    else:
        kinds, function, condition = _OPERATIONS[name]
        sources = operands if kinds[0] == "d" else [*operands[1:], None]

        def run(w):
            values = [w.scc if kind == "c" else _read(w, source, kind) for source, kind in zip(sources, kinds)]
            result = function(*values)
            w.set_scalar(operands[0], result)
            if condition:
                w.scc = condition(result, *values)

    return run
