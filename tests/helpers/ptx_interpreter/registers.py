"""A CTA's registers, and the operands that name them. A register is an unsigned array with an element for each thread.

The methods decode an operand once, and return the function that reads or writes it. `active` says which threads take
part: `ALL`, or a mask.
"""

import numpy as np

from tests.helpers.ptx_interpreter.arithmetic import TYPES, size_of
from tests.helpers.ptx_interpreter.memory import SHARED_BASE

ALL = slice(None)
_UNSIGNED = {0: np.dtype(bool), **{size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}}


def _listed(names):
    return [names] if isinstance(names, str) else names


class Registers:
    def __init__(self, program):
        self._widths, self._threads = program.widths, program.threads
        self.values = {}
        self.thread = np.arange(self._threads, dtype="u4")
        # A register starts as NaN. So it is refused as an address, and shows in a sum.
        garbage = {size: ~np.zeros(self._threads, dtype) for size, dtype in _UNSIGNED.items()}
        self._initial = {name: garbage[size] for name, size in program.widths.items()}
        self._initial |= {"%tid.x": self.thread, "%laneid": self.thread % 32, "%ntid.x": self._constant(self._threads)}

    def reset(self, cta, grid):
        self.values.update(self._initial)
        for axis, index, size in zip("xyz", cta, grid, strict=True):
            self.values |= {f"%ctaid.{axis}": self._constant(index), f"%nctaid.{axis}": self._constant(size)}

    def _constant(self, value, size=4):
        return np.full(self._threads, value & (1 << 8 * size) - 1 if size else value != 0, _UNSIGNED[size])

    def source(self, name, kind):
        values, dtype, size = self.values, TYPES[kind], size_of(kind)
        if isinstance(name, list):
            parts = [self.source(part, f"b{8 * size // len(name)}") for part in name]
            return lambda: np.stack([part() for part in parts], 1).ravel().view(dtype)
        if name[0] == "%" or name in self._widths:
            if self._widths.get(name, 4) == size:
                return lambda: values[name].view(dtype)
            return lambda: values[name].astype(_UNSIGNED[size]).view(dtype)
        if name == "global_smem":
            value = SHARED_BASE
        else:
            value = int(name[2:], 16) if name[:2] in ("0f", "0d") else int(name.rstrip("U"), 0)
        constant = self._constant(value, size).view(dtype)
        return lambda: constant

    def target(self, name, kind):
        """The function takes a value for every thread, and `active`."""
        values, size = self.values, size_of(kind)
        if isinstance(name, list):
            part_size = size // len(name)
            parts = [self.target(part, f"b{8 * part_size}") for part in name]

            def unpack(value, active):
                for part, column in zip(parts, value.view(_UNSIGNED[part_size]).reshape(-1, len(parts)).T, strict=True):
                    part(column.copy(), active)

            return unpack
        if name == "_":
            return lambda value, active: None
        unsigned, own = _UNSIGNED[size], _UNSIGNED[self._widths[name]]
        # A wider register is extended as the type says.
        narrow = TYPES[kind] if kind[0] == "s" else unsigned

        def write(value, active):
            value = value.view(own) if own is unsigned else value.view(narrow).astype(own)
            values[name] = value if active is ALL else np.where(active, value, values[name])

        return write

    def address(self, text, shared):
        base, _, offset = text[1:-1].partition("+")
        size = 4 if shared else 8
        source, added = self.source(base, f"u{8 * size}"), self._constant(int(offset or "0", 0), size)
        return lambda: source() + added

    def stacked(self, names):
        """32-bit registers as [registers, threads]."""
        parts = [self.source(name, "b32") for name in names]
        return lambda: np.array([part() for part in parts])

    def rows(self, names, kind):
        """Registers as a row of bytes for each thread."""
        parts = [self.source(name, f"b{8 * size_of(kind)}") for name in _listed(names)]
        return lambda: np.stack([part() for part in parts], 1).view("u1")

    def from_rows(self, names, kind):
        """Return the function that writes a row of bytes for each active thread, and the row's width."""
        parts, unsigned = [self.target(name, kind) for name in _listed(names)], _UNSIGNED[size_of(kind)]

        def write(rows, active):
            columns = np.zeros((len(parts), self._threads), unsigned)
            columns[:, active] = rows.view(unsigned).T
            for part, column in zip(parts, columns, strict=True):
                part(column, active)

        return write, len(parts) * size_of(kind)
