"""Global and shared memory. An access has an address for each active thread, and its data are rows of bytes."""

import ctypes
from typing import NamedTuple

import numpy as np

from tests.helpers.ptx_interpreter.errors import Fault

SHARED_BASE = 1024
"""Hopper keeps the first KiB for itself."""
_SPACING = 40
_SEVERAL = 255


class Buffer(NamedTuple):
    name: str
    pointer: int
    nbytes: int

    def overlaps(self, other):
        return self.pointer < other.pointer + other.nbytes and other.pointer < self.pointer + self.nbytes


class GlobalMemory:
    """The buffers of one launch. Each gets 2**40 addresses of its own, so that no overrun lands in a neighbour."""

    def __init__(self):
        self.buffers, self._bytes = [], []
        self.written = set()

    def add(self, buffer):
        """Return the address at which the kernel sees the buffer. It has the real one's alignment."""
        lead = buffer.pointer % 16
        data = (ctypes.c_uint8 * (lead + buffer.nbytes)).from_address(buffer.pointer - lead)
        self.buffers.append(buffer)
        self._bytes.append(np.frombuffer(data, "u1"))
        return (len(self.buffers) << _SPACING) + lead

    def locate(self, addresses, width, writes=False):
        """Return the buffer, its bytes as rows of `width`, and the rows that the addresses name."""
        index = (int(addresses[0]) + (1 << _SPACING - 1)) >> _SPACING
        if not 0 < index <= len(self.buffers):
            raise Fault(f"address {int(addresses[0]):#x} is in no tensor")
        buffer, data = self.buffers[index - 1], self._bytes[index - 1]
        offsets, lead = addresses.view("i8") - (index << _SPACING), buffer.pointer % 16
        low, high = offsets.min() - lead, offsets.max() + width - lead
        if low < 0 or high > buffer.nbytes:
            raise Fault(f"out of bounds: bytes {low} to {high} of {buffer.name}, which has {buffer.nbytes}")
        if np.bitwise_or.reduce(offsets) % width:
            raise Fault(f"misaligned access of {width} bytes to {buffer.name}")
        if writes:
            self.written.add(buffer)
        return buffer, data[: len(data) // width * width].reshape(-1, width), offsets // width


class _Planes(NamedTuple):
    """What is known of each byte of shared memory."""

    data: np.ndarray
    reader: np.ndarray
    writer: np.ndarray
    """Since the last barrier: nobody (0), a warp (from 1), or _SEVERAL. The same goes for `reader`."""
    copying: np.ndarray
    multiplying: np.ndarray
    """How many unfinished wgmmas read it."""
    unfenced: np.ndarray


class SharedMemory:
    """Refuses what depends on timing. Warps are ordered only by `bar.sync`, and the threads of one warp are in step."""

    def __init__(self, size):
        self._size = size
        planes = np.zeros((len(_Planes._fields), -(-(SHARED_BASE + size) // 16) * 16), "u1")
        self._whole = _Planes(*planes)
        # Triton reads bytes that nothing wrote, and drops them. They are NaN here, so any other use shows.
        self._whole.data[:] = 0xFF
        self._by_width = {width: _Planes(*planes.reshape(len(planes), -1, width)) for width in (1, 2, 4, 8, 16)}

    def _locate(self, addresses, width):
        if addresses.min() < SHARED_BASE or addresses.max() > SHARED_BASE + self._size - width:
            raise Fault(f"out of the {self._size} bytes of shared memory")
        if np.bitwise_or.reduce(addresses) % width:
            raise Fault(f"misaligned access of {width} bytes to shared memory")
        return self._by_width[width], (addresses // width).astype(np.intp)

    @staticmethod
    def _mark(plane, rows, warps):
        before = plane.take(rows, 0)
        plane[rows] = warps
        several = (plane.take(rows, 0) != warps) | (before != 0) & (before != warps)
        if several.any():
            at, byte = several.nonzero()
            plane[rows[at], byte] = _SEVERAL

    def barrier(self):
        self._whole.reader[:] = self._whole.writer[:] = 0

    def proxy_fence(self):
        self._whole.unfenced[:] = 0

    @staticmethod
    def _read(planes, rows, warps):
        if planes.copying.take(rows, 0).any():
            raise Fault("reads shared memory that a cp.async may not have written yet")
        writers = planes.writer.take(rows, 0)
        if writers.any() and ((writers != 0) & (writers != warps)).any():
            raise Fault("reads what another warp wrote to shared memory, with no barrier between")
        return planes.data.take(rows, 0)

    def load(self, addresses, width, warps):
        planes, rows = self._locate(addresses, width)
        values = self._read(planes, rows, warps)
        self._mark(planes.reader, rows, warps)
        return values

    def _writable(self, addresses, values, warps):
        planes, rows = self._locate(addresses, values.shape[1])
        if planes.multiplying.take(rows, 0).any():
            raise Fault("overwrites shared memory that an unfinished wgmma reads")
        if planes.copying.take(rows, 0).any():
            raise Fault("overwrites shared memory that an unfinished cp.async writes")
        readers, writers = planes.reader.take(rows, 0), planes.writer.take(rows, 0)
        if readers.any() and ((readers != 0) & (readers != warps)).any():
            raise Fault("overwrites what another warp reads from shared memory, with no barrier between")
        if writers.any() and ((writers != 0) & (writers != warps) & (planes.data.take(rows, 0) != values)).any():
            raise Fault("overwrites what another warp wrote to shared memory, with no barrier between")
        return planes, rows

    def _write(self, planes, rows, values, warps):
        planes.data[rows], planes.copying[rows], planes.unfenced[rows] = values, 0, 1
        if (planes.data.take(rows, 0) != values).any():
            raise Fault("threads store different values to one place in shared memory")
        self._mark(planes.writer, rows, warps)

    def store(self, addresses, values, warps):
        self._write(*self._writable(addresses, values, warps), values, warps)

    def start_copy(self, addresses, values, warps):
        """Return the function that the copy's wait must call."""
        planes, rows = self._writable(addresses, values, warps)
        planes.copying[rows] = 1
        return lambda: self._write(planes, rows, values, warps)

    def start_multiplying(self, addresses):
        """Return a wgmma's pieces of 16 bytes, and the function that its wait must call."""
        planes, rows = self._locate(addresses, 16)
        values = self._read(planes, rows, 0)
        if planes.unfenced.take(rows, 0).any():
            raise Fault("a wgmma reads shared memory with no fence.proxy.async since it was written")
        planes.multiplying[rows] = planes.multiplying.take(rows, 0) + 1

        def finish():
            # One warp's wait says nothing of the others', so a barrier must follow.
            planes.multiplying[rows], planes.reader[rows] = planes.multiplying.take(rows, 0) - 1, _SEVERAL

        return values, finish
