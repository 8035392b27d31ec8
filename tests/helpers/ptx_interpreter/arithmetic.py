"""The instructions that each thread computes alone."""

import operator
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from tests.helpers.ptx_interpreter.errors import Unsupported

TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
}
TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}
TYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "e4m3": np.dtype(ml_dtypes.float8_e4m3fn)}
TYPES |= {f"{name}x2": TYPES[name] for name in ("u16", "s16", "f16", "bf16", "e4m3")}
"""A pair is an array of twice the length."""

_Decoded = tuple[Callable[..., np.ndarray], str, list[str]]
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_HARMLESS = {"rn", "approx", "full", "lo"}
"""Approximate instructions get the correctly rounded result."""


def size_of(kind: str) -> int:
    return 0 if kind == "pred" else TYPES[kind].itemsize * (2 if kind.endswith("x2") else 1)


_SELECTORS = (np.arange(1 << 16)[:, None] >> np.arange(0, 16, 4) & 15).astype("u1")


def _prmt(a, b, c):
    """A selector's top bit asks for the byte's sign in place of the byte."""
    selectors, pairs = _SELECTORS.take(c & 0xFFFF, 0), ((b.astype("u8") << 32) | a).view("u1")
    picked = pairs.take((selectors & 7) + np.arange(0, len(pairs), 8)[:, None])
    if selectors.max() > 7:
        picked = np.where(selectors > 7, (picked >> 7) * 255, picked)
    return picked.view("u4").ravel()


def _fma(a, b, c):
    return (a.astype("f8") * b.astype("f8") + c.astype("f8")).astype(a.dtype)


def _bfe(a, position, length):
    bits = 8 * a.itemsize
    position, length = (position & 255).astype(a.dtype), (length & 255).astype(a.dtype)
    end = np.minimum(position + length, bits)
    field = (a << bits - end) >> np.minimum(bits - end + position, bits)
    return np.where(length == 0, 0, field).astype(a.dtype)


def _bfi(a, b, position, length):
    position, length = (position & 255).astype(a.dtype), (length & 255).astype(a.dtype)
    mask = ((np.ones_like(a) << length) - 1) << position
    return b & ~mask | (a << position) & mask


def _lop3(a, b, c, table):
    result = np.zeros_like(a)
    for i in range(8):
        if table[0] >> i & 1:
            result |= (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
    return result


def _shift(function):
    # NumPy, like PTX, gives zeros or the sign for an amount of the whole width.
    return lambda a, amount: function(a, np.minimum(amount, 8 * a.itemsize).astype(a.dtype))


def _divide(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_SAME_TYPE = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "neg": np.negative,
    "abs": np.abs, "min": np.fmin, "max": np.fmax, "mad": lambda a, b, c: a * b + c,
    "fma": _fma,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert, "mov": lambda a: a,
    "ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rcp": np.reciprocal, "rsqrt": lambda a: 1 / np.sqrt(a),
    "prmt": _prmt, "lop3": _lop3,
}  # fmt: skip


def _cvt(options: set[str], to: str, of: str) -> _Decoded:
    target = TYPES[to]
    if not options <= ({"rzi"} if target.kind in "iu" else {"rn", "satfinite"}):
        raise Unsupported

    def convert(a):
        if "satfinite" in options:
            largest = float(ml_dtypes.finfo(target).max)
            a = np.clip(a.astype("f4"), -largest, largest)
        if "rzi" in options:
            a = np.clip(np.nan_to_num(a.astype("f8")), np.iinfo(target).min, np.iinfo(target).max)
        return (a.astype("f4") if a.dtype.kind not in "iuf" else a).astype(target)

    if to.endswith("x2") and of == "f32":  # The first source goes to the upper half.
        return (lambda a, b: convert(np.stack((b, a), 1).ravel())), to, [of, of]
    return convert, to, [of]


def _funnel(is_left, a, b, c):
    return (((b.astype("u8") << 32) | a) >> (32 - (c & 31) if is_left else c & 31)).astype("u4")


def _flushed(values):
    return np.where(abs(values) < np.finfo("f4").tiny, values * 0, values)


def decode(name: str, modifiers: list[str], sources: int) -> _Decoded:
    """Return the instruction as a function, with the type of its result and those of its sources."""
    if "ftz" in modifiers and modifiers[-1] == "f32":
        function, *types = decode(name, [one for one in modifiers if one != "ftz"], sources)
        return (lambda *values: _flushed(function(*map(_flushed, values)))), *types
    kinds = [one for one in modifiers if one in TYPES]
    options, kind = set(modifiers) - set(kinds), kinds[-1] if kinds else ""
    if name == "cvt":
        return _cvt(options, *kinds)
    if name == "setp" and sources == 2 and len(options) == 1:
        (test,) = options
        if test == "nan":
            return (lambda a, b: (a != a) | (b != b)), "pred", [kind] * 2
        compare, unordered = _COMPARISONS[test[:2]], test[2:] == "u"
        if TYPES[kind].kind in "iu":
            return compare, "pred", [kind] * 2
        return (lambda a, b: np.where((a != a) | (b != b), unordered, compare(a, b))), "pred", [kind] * 2
    if name in ("mul", "mad") and options in ({"wide"}, {"hi"}):
        wide = f"{kind[0]}{2 * int(kind[1:])}"
        if options == {"wide"}:
            return (lambda a, b, c=0: a.astype(TYPES[wide]) * b + c), wide, [kind, kind, wide][:sources]
        if wide in TYPES and name == "mul":
            return (lambda a, b: (a.astype(TYPES[wide]) * b >> 8 * a.itemsize).astype(a.dtype)), kind, [kind] * 2
    if name == "shf" and "wrap" in options:
        return partial(_funnel, "l" in options), kind, [kind] * 3
    if name in ("min", "max") and options == {"NaN"}:
        return (np.minimum if name == "min" else np.maximum), kind, [kind] * 2
    if options <= _HARMLESS:
        if name in _SAME_TYPE:
            return _SAME_TYPE[name], kind, [kind] * sources
        if name in ("shl", "shr"):
            return _shift(np.left_shift if name == "shl" else np.right_shift), kind, [kind, "u32"]
        if name == "selp":
            return (lambda a, b, c: np.where(c, a, b)), kind, [kind, kind, "pred"]
        if name == "bfe":
            return _bfe, kind, [kind, "u32", "u32"]
        if name == "bfi":
            return _bfi, kind, [kind, kind, "u32", "u32"]
    raise Unsupported
