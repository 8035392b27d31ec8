"""The registers of waves that are at the same instruction, and so run as one array operation."""

import copy

import numpy as np

from vllm_kimi_plugin.dryrun.emulator.program import EXEC, Fault

U32, U64 = np.uint32, np.uint64
LANES = np.arange(64)
TYPES = {
    "u": U32, "i": np.int32, "f": np.float32, "U": U64, "I": np.int64, "w": np.uint16, "s": np.int16, "h": np.float16,
}  # fmt: skip


def constant_bits(value, kind):
    if isinstance(value, float):
        exact = {2: np.float16, 4: np.float32, 8: np.float64}[np.dtype(TYPES[kind]).itemsize]
        return int.from_bytes(exact(value).tobytes(), "little")
    return value % 2 ** (64 if kind in "UI" else 32)


def as_type(bits, kind):
    return (bits.astype(np.uint16) if kind in "wsh" else bits).view(TYPES[kind])


def as_bits(value):
    return value.view(np.uint16).astype(U32) if value.itemsize == 2 else value.view(U64 if value.itemsize == 8 else U32)


class Waves:
    def __init__(self, launch, group, wave, v, s):
        self.launch, self.group, self.wave, self.v, self.s = launch, group, wave, v, s
        self.scc = np.zeros(len(wave), bool)
        self.pc, self.saturate, self.active = 0, False, None
        # Unfinished memory operations, oldest first: (registers it will write, what to do once it has finished).
        self.queues = {"vm": [], "lds": [], "smem": []}
        self.pending = {}

    def __len__(self):
        return len(self.wave)

    def select(self, chosen):
        part = copy.copy(self)
        part.group, part.wave, part.scc = self.group[chosen], self.wave[chosen], self.scc[chosen]
        part.v, part.s = self.v.compress(chosen, 1), self.s.compress(chosen, 1)
        part.active = None if self.active is None else self.active[chosen]
        part.queues = {
            name: [(registers, None if cells is None else cells[chosen]) for registers, cells in queue]
            for name, queue in self.queues.items()
        }
        part.pending = dict(self.pending)
        return part

    def issue(self, queue, registers=frozenset(), lds_cells=None):
        self.queues[queue].append((registers, lds_cells))
        self.pending.update(dict.fromkeys(registers, queue))

    def wait(self, name, left):
        queue = self.queues[name]
        while len(queue) > left:
            _, cells = queue.pop(0)
            if cells is not None:
                self.launch.lds.arrive(self, cells)
        self.pending = {register: key for key, queue in self.queues.items() for entry in queue for register in entry[0]}

    def check_ready(self, registers):
        if late := registers & self.pending.keys():
            raise Fault(f"{sorted(late)} used before the s_waitcnt for their load")

    def lanes(self):
        return np.ones((len(self), 64), bool) if self.active is None else self.active

    def scalar(self, operand, wide=False):
        if operand.kind == "c":
            return np.full(len(self), constant_bits(operand.value, "U" if wide else "u"), U64 if wide else U32)
        low = self.s[operand.value]
        return low | self.s[operand.value + 1].astype(U64) << 32 if wide else low.copy()

    def set_scalar(self, operand, value):
        self.s[operand.value] = value.astype(U32)
        if operand.count == 2:
            self.s[operand.value + 1] = value >> 32
        if operand.value >= EXEC:
            words = np.ascontiguousarray(self.s[EXEC : EXEC + 2].T)
            self.active = None if (words == 0xFFFFFFFF).all() else _unpack(words)

    def mask(self, operand):
        return _unpack(self.scalar(operand, wide=True)[:, None])

    def set_mask(self, operand, flags):
        self.set_scalar(operand, np.packbits(flags & self.lanes(), 1, "little").view(U64)[:, 0])

    def bits(self, operand, kind="u", word=0):
        """[waves, 64], or a shape that broadcasts to it."""
        if operand.kind == "c":
            return np.full((1, 1), constant_bits(operand.value, kind), U64 if kind in "UI" else U32)
        file, index = self.v if operand.kind == "v" else self.s[:, :, None], operand.value + word
        return file[index] | file[index + 1].astype(U64) << 32 if kind in "UI" else file[index]

    def set_bits(self, index, bits, enabled=None):
        if bits.itemsize == 8:
            self.set_bits(index, bits.astype(U32))
            self.set_bits(index + 1, (bits >> 32).astype(U32))
        elif enabled is None and self.active is None:
            self.v[index] = bits
        else:
            np.copyto(self.v[index], bits, where=self.active if enabled is None else enabled & self.lanes())

    def words(self, operand):
        """[waves, 64, registers]"""
        return np.ascontiguousarray(self.v[operand.value : operand.value + operand.count].transpose(1, 2, 0))

    def set_words(self, operand, words):
        for i in range(words.shape[-1]):
            self.set_bits(operand.value + i, words[..., i])


def _unpack(words):
    return np.unpackbits(words.view(np.uint8), 1, bitorder="little").view(bool)
