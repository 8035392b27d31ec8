"""The tensors of one launch, at addresses of the emulator's own."""

import ctypes
import zlib
from typing import NamedTuple

import numpy as np

from vllm_kimi_plugin.tools.emulator.errors import Fault
from vllm_kimi_plugin.tools.emulator.floats import I64, Array
from vllm_kimi_plugin.tools.emulator.items import at_every_byte

_REGION_BITS = 40
"""Each tensor gets a terabyte of addresses to itself, so that a stray access cannot land in another."""


class _Region(NamedTuple):
    name: str
    start: int
    data: Array


class GlobalMemory:
    def __init__(self) -> None:
        self.digest = 0
        """Of every store's addresses and values."""
        self._regions: list[_Region] = []
        self._overwritten: list[tuple[Array, Array, Array]] = []

    def add(self, name: str, pointer: int, size: int) -> int:
        """Give the kernel `size` bytes of this process's memory. Returns their address."""
        # Just short of a 4 GiB boundary, to exercise carries, and aligned as the real pointer is.
        start = ((len(self._regions) + 1) << _REGION_BITS) + 2**32 - 512 + pointer % 256
        data = np.frombuffer(memoryview((ctypes.c_char * size).from_address(pointer)) if size else b"", np.uint8)
        self._regions.append(_Region(name, start, data))
        return start

    def _locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        index = (int(addresses[0]) >> _REGION_BITS) - 1
        if not 0 <= index < len(self._regions):
            raise Fault(f"address {addresses[0]:#x} is in no tensor")
        name, start, data = self._regions[index]
        offsets = addresses.astype(I64) - start
        first, end = offsets.min(), offsets.max() + size
        if first < 0 or end > len(data):
            raise Fault(f"out of bounds: bytes {first} to {end} of {name}, which has {len(data)}")
        return at_every_byte(data, size), offsets

    def load(self, addresses: Array, size: int) -> Array:
        view, offsets = self._locate(addresses, size)
        return view[offsets]

    def store(self, addresses: Array, items: Array) -> None:
        view, offsets = self._locate(addresses, items.itemsize)
        self._overwritten.append((view, offsets, view[offsets]))
        self.digest = zlib.crc32(items.tobytes(), zlib.crc32(addresses.tobytes(), self.digest))
        view[offsets] = items

    def roll_back(self) -> None:
        """Undo every store."""
        for view, offsets, old in reversed(self._overwritten):
            view[offsets] = old
        self._overwritten, self.digest = [], 0
