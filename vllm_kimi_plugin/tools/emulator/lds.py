"""The local data share of a batch of workgroups.

Each cell remembers which wave last wrote and read it, and between which barriers. So a race shows in any order of
waves, and not only in the one that the emulator happens to take.
"""

import numpy as np

from vllm_kimi_plugin.tools.emulator.errors import Fault
from vllm_kimi_plugin.tools.emulator.floats import I32, U32, Array
from vllm_kimi_plugin.tools.emulator.items import at_every_byte

# A cell's mark is `barriers passed * _MARKS_PER_PHASE + wave`, or one of the negative ones.
_MARKS_PER_PHASE = 32
_SEVERAL_WAVES = _MARKS_PER_PHASE - 1
_UNTOUCHED, _IN_FLIGHT = -1, -2


class Lds:
    """Accesses take each wave's `group` and `wave` as [waves], and `addresses` and `lanes` as [waves, 64]."""

    def __init__(self, groups: int, size: int, cell_bytes: int, noise: np.random.Generator) -> None:
        self._size, self._stride, self._cell_bytes = size, -(-size // 16) * 16, cell_bytes
        self._data = noise.integers(2**32, size=groups * self._stride // 4, dtype=U32).view(np.uint8)
        self._writers, self._readers = np.full((2, len(self._data) // cell_bytes), _UNTOUCHED, I32)
        self._first_mark = 0

    def pass_barrier(self) -> None:
        self._first_mark += _MARKS_PER_PHASE

    def _locate(self, group: Array, wave: Array, addresses: Array, lanes: Array, size: int) -> tuple[Array, ...]:
        """For each active lane: its offset, its cells and its wave's mark."""
        end = addresses.max(initial=-size, where=lanes) + size
        if end > self._size:
            raise Fault(f"LDS byte {end} is past the {self._size} allocated")
        offsets = (addresses + group[:, None] * self._stride)[lanes]
        cells = offsets[:, None] // self._cell_bytes + np.arange(-(-size // self._cell_bytes))
        marks = (self._first_mark + wave).astype(I32).repeat(lanes.sum(1))[:, None]
        return offsets, cells, marks

    def _unordered(self, found: Array, marks: Array) -> Array:
        """Where another wave has left its mark since the last barrier."""
        return (found >= self._first_mark) & (found != marks)

    def read(self, group: Array, wave: Array, addresses: Array, lanes: Array, size: int) -> Array:
        offsets, cells, marks = self._locate(group, wave, addresses, lanes, size)
        writers = self._writers[cells]
        if (writers == _IN_FLIGHT).any():
            raise Fault("LDS read before the s_waitcnt for the load that fills it")
        if self._unordered(writers, marks).any():
            raise Fault("LDS race: read of another wave's write with no barrier between")
        read_earlier = self._unordered(self._readers[cells], marks)
        self._readers[cells] = marks
        read_now = self._readers[cells] != marks
        self._readers[cells[read_earlier | read_now]] = self._first_mark + _SEVERAL_WAVES
        return at_every_byte(self._data, size)[offsets]

    def write(self, group: Array, wave: Array, addresses: Array, lanes: Array, items: Array) -> Array:
        """Returns each active lane's cells."""
        offsets, cells, marks = self._locate(group, wave, addresses, lanes, items.itemsize)
        view, writers = at_every_byte(self._data, items.itemsize), self._writers[cells]
        if self._unordered(self._readers[cells], marks).any():
            raise Fault("LDS race: write over another wave's read with no barrier between")
        # Triton lets several waves write the same value to one place.
        contested = np.any(self._unordered(writers, marks) | (writers == _IN_FLIGHT), axis=1)
        clashes_with_earlier = view[offsets[contested]].tobytes() != items[contested].tobytes()
        view[offsets] = items
        if clashes_with_earlier or view[offsets].tobytes() != items.tobytes():
            raise Fault("LDS race: unordered writes of different values")
        self._writers[cells] = marks
        return cells

    def start_write(self, group: Array, wave: Array, addresses: Array, lanes: Array, items: Array) -> Array:
        """A write that nobody may read before `arrive`. Returns [waves, 64, cells], with -1 for idle lanes."""
        cells = self.write(group, wave, addresses, lanes, items)
        self._writers[cells] = _IN_FLIGHT
        by_wave = np.full((*lanes.shape, cells.shape[1]), -1)
        by_wave[lanes] = cells
        return by_wave

    def arrive(self, wave: Array, cells: Array) -> None:
        marks = np.broadcast_to(self._first_mark + wave[:, None, None], cells.shape)
        self._writers[cells[cells >= 0]] = marks[cells >= 0]
