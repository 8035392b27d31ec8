"""The registers of waves that are at the same instruction, and so run as one array operation."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import EXEC, AsmOperand, register_names
from vllm_kimi_plugin.tools.emulator.errors import Fault
from vllm_kimi_plugin.tools.emulator.floats import F16, F32, F64, I16, I64, U16, U32, U64, Array, DType
from vllm_kimi_plugin.tools.emulator.global_memory import GlobalMemory
from vllm_kimi_plugin.tools.emulator.lds import Lds

LANES = np.arange(64)
_WIDE, _NARROW = {U64, I64}, {U16, I16, F16}
_Queue = Literal["vmem", "lds", "smem"]
_MOST_VMEM_OPERATIONS = 63
"""All that vmcnt's 6 bits can count. The compiler leaves out the wait for a load that has this many after it."""


class Surroundings(NamedTuple):
    """What the waves of one batch of workgroups share."""

    memory: GlobalMemory
    lds: Lds
    counts: Counter[str]
    atomic_order: np.random.Generator


class _Unfinished(NamedTuple):
    """A memory operation that no `s_waitcnt` has covered yet."""

    registers: int
    lds_cells: Array | None
    """For a load from global memory straight into LDS."""


def _constant_bits(value: int | float, dtype: DType) -> int:
    if isinstance(value, float):
        precision = F64 if dtype in _WIDE else F16 if dtype in _NARROW else F32
        return int.from_bytes(precision(value).tobytes(), "little")
    return value % (1 << (64 if dtype in _WIDE else 32))


def _flags(masks: Array) -> Array:
    """[waves] of 64 bits to [waves, 64]."""
    return np.unpackbits(masks[:, None].view(np.uint8), 1, bitorder="little").view(bool)


def as_type(bits: Array, dtype: DType) -> Array:
    return (bits.astype(U16) if dtype in _NARROW else bits).view(dtype)


def as_bits(value: Array) -> Array:
    return value.view(U16).astype(U32) if value.itemsize == 2 else value.view(U64 if value.itemsize == 8 else U32)


class Waves:
    """The registers of several waves that execute together."""

    def __init__(
        self, surroundings: Surroundings, group: Array, wave: Array, vgprs: Array, sgprs: Array, scratch: Array
    ) -> None:
        self.surroundings = surroundings
        self.group, self.wave = group, wave
        """Each wave's workgroup in the batch, and its place in that workgroup."""
        self.vgprs, self.sgprs = vgprs, sgprs
        """[registers, waves, 64] and [registers, waves]"""
        self.scratch = scratch
        """Each lane's private memory, as [words, waves, 64]."""
        self.scc: Array = np.zeros(len(wave), bool)
        self.pc = 0
        self.saturate = False
        """MODE.FP16_OVFL"""
        self._active: Array | None = None
        """EXEC, or None while it is all ones."""
        self._queues: dict[_Queue, list[_Unfinished]] = {"vmem": [], "lds": [], "smem": []}
        self._loading = dict.fromkeys(self._queues, 0)

    def __len__(self) -> int:
        return len(self.wave)

    def select(self, chosen: Array) -> "Waves":
        part = copy.copy(self)
        part.group, part.wave, part.scc = self.group[chosen], self.wave[chosen], self.scc[chosen]
        part.vgprs, part.sgprs = self.vgprs.compress(chosen, 1), self.sgprs.compress(chosen, 1)
        part.scratch = self.scratch.compress(chosen, 1)
        part._active = None if self._active is None else self._active[chosen]
        part._queues = {
            name: [_Unfinished(registers, None if cells is None else cells[chosen]) for registers, cells in queue]
            for name, queue in self._queues.items()
        }
        part._loading = dict(self._loading)
        return part

    def issue(self, queue: _Queue, registers: int = 0, lds_cells: Array | None = None) -> None:
        """Start a memory operation that will write `registers` or `lds_cells`."""
        for other, loading in self._loading.items():
            if other != queue and registers & loading:
                raise Fault(f"{register_names(registers & loading)} loaded again before the s_waitcnt for their load")
        self._queues[queue].append(_Unfinished(registers, lds_cells))
        self._loading[queue] |= registers
        if queue == "vmem" and len(self._queues[queue]) > _MOST_VMEM_OPERATIONS:
            self.wait(queue, _MOST_VMEM_OPERATIONS)

    def wait(self, queue: _Queue, left: int) -> None:
        """Finish all but the latest `left` operations."""
        operations = self._queues[queue]
        while len(operations) > left:
            cells = operations.pop(0).lds_cells
            if cells is not None:
                self.surroundings.lds.arrive(self.wave, cells)
        self._loading[queue] = 0
        for operation in operations:
            self._loading[queue] |= operation.registers

    def require_loaded(self, registers: int) -> None:
        for loading in self._loading.values():
            if registers & loading:
                raise Fault(f"{register_names(registers & loading)} used before the s_waitcnt for their load")

    def is_writing_lds(self) -> bool:
        return any(not operation.registers for operation in self._queues["lds"])

    def lanes(self) -> Array:
        """[waves, 64]: which are active."""
        return np.ones((len(self), 64), bool) if self._active is None else self._active

    def scalar(self, operand: AsmOperand, dtype: DType = U32) -> Array:
        """Return a scalar operand's value in each wave."""
        if operand.kind == "constant":
            bits = _constant_bits(operand.constant, dtype)
            return np.full(len(self), bits, U64 if dtype in _WIDE else U32).view(dtype)
        low = self.sgprs[operand.index]
        return (low | (self.sgprs[operand.index + 1].astype(U64) << 32) if dtype in _WIDE else low.copy()).view(dtype)

    def set_scalar(self, operand: AsmOperand, value: Array) -> None:
        """Write each wave's value to a scalar operand."""
        self.sgprs[operand.index] = value.astype(U32)
        if operand.count == 2:
            self.sgprs[operand.index + 1] = value >> 32
        if operand.index >= EXEC.index:
            active = self.mask(EXEC)
            self._active = None if active.all() else active

    def mask(self, operand: AsmOperand) -> Array:
        """Return an operand as one flag for each lane."""
        return _flags(self.scalar(operand, U64))

    def set_mask(self, operand: AsmOperand, flags: Array) -> None:
        """Write one flag for each lane to an operand."""
        self.set_scalar(operand, np.packbits(flags & self.lanes(), 1, "little").view(U64)[:, 0])

    def bits(self, operand: AsmOperand, dtype: DType = U32, word: int = 0) -> Array:
        """Return an operand's unsigned bits, in a shape that broadcasts to [waves, 64]. It may be a view."""
        if operand.kind == "constant":
            return np.array([[_constant_bits(operand.constant, dtype)]], U64 if dtype in _WIDE else U32)
        bank, index = self.vgprs if operand.kind == "vector" else self.sgprs[:, :, None], operand.index + word
        return bank[index] | (bank[index + 1].astype(U64) << 32) if dtype in _WIDE else bank[index]

    def set_bits(self, index: int, bits: Array, enabled: Array | None = None) -> None:
        """Write a vector register, or a pair, in the lanes that are active and `enabled`."""
        if bits.itemsize == 8:
            low, high = bits.astype(U32), (bits >> 32).astype(U32)
            self.set_bits(index, low, enabled)
            self.set_bits(index + 1, high, enabled)
        elif enabled is None and self._active is None:
            self.vgprs[index] = bits
        else:
            np.copyto(self.vgprs[index], bits, where=self.lanes() if enabled is None else enabled & self.lanes())

    def set_half(self, index: int, bits: Array, upper: bool) -> None:
        """Write 16 bits of a vector register and keep the rest."""
        old, half = self.vgprs[index], bits & 0xFFFF
        self.set_bits(index, (old & 0xFFFF) | (half << 16) if upper else (old & 0xFFFF0000) | half)

    def words(self, operand: AsmOperand) -> Array:
        """Return a vector operand as [waves, 64, registers]."""
        return np.ascontiguousarray(self.vgprs[operand.index : operand.index + operand.count].transpose(1, 2, 0))

    def set_words(self, operand: AsmOperand, words: Array) -> None:
        """Write [waves, 64, registers] to a vector operand."""
        for word in range(words.shape[-1]):
            self.set_bits(operand.index + word, words[..., word])


Action = Callable[[Waves], None]
"""What one decoded instruction does."""
