"""Global memory and LDS, and the instructions that reach them."""

import ctypes
import re
import zlib

import numpy as np

from vllm_kimi_plugin.dryrun.emulator import floats
from vllm_kimi_plugin.dryrun.emulator.program import M0, Fault
from vllm_kimi_plugin.dryrun.emulator.waves import LANES, U32, U64

_SIZES = {
    "byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2,
    "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16, "dwordx8": 32, "dwordx16": 64,
    "b8": 1, "u8": 1, "i8": 1, "b16": 2, "u16": 2, "i16": 2, "b32": 4, "b64": 8, "b96": 12, "b128": 16,
}  # fmt: skip
_MASKED = 0x80000000
"""The offset that Triton gives a buffer operation's masked lanes."""


def _windows(data, size):
    """Element i is the `size` bytes from byte i."""
    return np.ndarray(max(0, len(data) - size + 1), f"V{size}", data, strides=(1,))


def _to_words(items, signed=False):
    size = items.itemsize
    if size < 4:
        return items.view(f"{'i' if signed else 'u'}{size}").astype(U32)[:, None]
    return items.view(U32).reshape(-1, size // 4)


def _from_words(words, size):
    words = words.astype(f"u{size}") if size < 4 else np.ascontiguousarray(words)
    return words.view(f"V{size}").reshape(-1)


class Global:
    """Each tensor gets a terabyte of addresses to itself, so that a stray access cannot land in another."""

    def __init__(self):
        self.regions, self.undo, self.digest = [], [], 0

    def add(self, name, pointer, size):
        # Just short of a 4 GiB boundary, to exercise carries, and aligned as the real pointer is.
        start = (len(self.regions) + 1 << 40) + 2**32 - 512 + pointer % 256
        data = np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8) if size else np.empty(0, np.uint8)
        self.regions.append((name, start, data))
        return start

    def _locate(self, addresses, size):
        index = (int(addresses[0]) >> 40) - 1
        if not 0 <= index < len(self.regions):
            raise Fault(f"address {addresses[0]:#x} is in no tensor")
        name, start, data = self.regions[index]
        offsets = addresses.astype(np.int64) - start
        if offsets.min() < 0 or offsets.max() + size > len(data):
            raise Fault(
                f"out of bounds: bytes {offsets.min()} to {offsets.max() + size} of {name}, which has {len(data)}"
            )
        return _windows(data, size), offsets

    def load(self, addresses, size):
        view, offsets = self._locate(addresses, size)
        return view[offsets]

    def store(self, addresses, items):
        view, offsets = self._locate(addresses, items.itemsize)
        self.undo.append((view, offsets, view[offsets]))
        self.digest = zlib.crc32(items.tobytes(), zlib.crc32(addresses.tobytes(), self.digest))
        view[offsets] = items

    def roll_back(self):
        for view, offsets, old in reversed(self.undo):
            view[offsets] = old
        self.undo, self.digest = [], 0


class Lds:
    """Remembers who last wrote and read each cell, and between which barriers, to find races in any order of waves."""

    MANY, IN_FLIGHT = 31, -2

    def __init__(self, groups, size, cell, garbage):
        self.size, self.stride, self.cell, self.phase = size, -(-size // 16) * 16, cell, 0
        self.data = garbage(groups * self.stride // 4).view(np.uint8)
        self.writer, self.reader = np.full((2, len(self.data) // cell), -1, np.int32)

    def _locate(self, w, addresses, lanes, size):
        if lanes.any() and addresses[lanes].max() + size > self.size:
            raise Fault(f"LDS byte {addresses[lanes].max() + size} is past the {self.size} allocated")
        offsets = (addresses + w.group[:, None] * self.stride)[lanes]
        tags = np.broadcast_to(self.phase * 32 + w.wave[:, None], lanes.shape)[lanes][:, None].astype(np.int32)
        return offsets, offsets[:, None] // self.cell + np.arange(-(-size // self.cell)), tags

    def _others(self, marks, tags):
        return (marks >= self.phase * 32) & (marks != tags)

    def read(self, w, addresses, lanes, size):
        offsets, cells, tags = self._locate(w, addresses, lanes, size)
        writers = self.writer[cells]
        if (writers == self.IN_FLIGHT).any():
            raise Fault("LDS read before the s_waitcnt for the load that fills it")
        if self._others(writers, tags).any():
            raise Fault("LDS race: read of another wave's write with no barrier between")
        shared = self._others(self.reader[cells], tags)
        self.reader[cells] = tags
        self.reader[cells[shared | (self.reader[cells] != tags)]] = self.phase * 32 + self.MANY
        return _windows(self.data, size)[offsets]

    def write(self, w, addresses, lanes, items, in_flight=False):
        """Returns each wave's cells, with -1 for idle lanes."""
        offsets, cells, tags = self._locate(w, addresses, lanes, items.itemsize)
        view, writers = _windows(self.data, items.itemsize), self.writer[cells]
        if self._others(self.reader[cells], tags).any():
            raise Fault("LDS race: write over another wave's read with no barrier between")
        contested = (self._others(writers, tags) | (writers == self.IN_FLIGHT)).any(1)
        clash = (view[offsets[contested]] != items[contested]).any()
        view[offsets] = items
        if clash or view[offsets].tobytes() != items.tobytes():
            raise Fault("LDS race: unordered writes of different values")
        self.writer[cells] = self.IN_FLIGHT if in_flight else tags
        by_wave = np.full((*lanes.shape, cells.shape[1]), -1)
        by_wave[lanes] = cells
        return by_wave

    def arrive(self, w, cells):
        tags = np.broadcast_to(self.phase * 32 + w.wave[:, None, None], cells.shape)
        self.writer[cells[cells >= 0]] = tags[cells >= 0]


def _spread(words, lanes):
    if len(words) == lanes.size:
        return words.reshape(*lanes.shape, -1)
    result = np.zeros((*lanes.shape, words.shape[1]), U32)
    result[lanes] = words
    return result


def _buffer_addresses(w, vector, descriptor, scalar, offset):
    """Addresses, and the lanes that are in range. The others load zero and store nothing."""
    low, high, records, flags = w.s[descriptor.value : descriptor.value + 4, :, None].astype(np.int64)
    if (high >> 16).any() or (flags >> 23 & 1).any():
        raise NotImplementedError("a strided or swizzled buffer")
    offsets = (0 if vector.kind == "t" else w.v[vector.value].astype(np.int64)) + offset + w.bits(scalar)
    inside = offsets < records
    if (dropped := w.lanes() & ~inside & (offsets >> 16 != _MASKED >> 16)).any():
        raise Fault(f"the buffer range check drops offset {np.broadcast_to(offsets, dropped.shape)[dropped][0]:#x}")
    return np.broadcast_to((low | high << 32) + offsets, (len(w), 64)), w.lanes() & inside


def _global_addresses(w, vector, base, offset):
    address = w.bits(vector, "U") if base.kind == "t" else w.bits(base, "U") + w.bits(vector)
    return address.view(np.int64) + offset, w.lanes()


def _add_pairs(decode, encode):
    def add(a, b):
        low, high = (encode(decode((a >> n).astype(np.uint16)) + decode((b >> n).astype(np.uint16))) for n in (0, 16))
        return low.astype(U32) | high.astype(U32) << 16

    return add


_ATOMICS = {
    "add": np.add,
    "add_f32": lambda a, b: (a.view(np.float32) + b.view(np.float32)).view(U32),
    "pk_add_bf16": _add_pairs(floats.from_bf16, floats.to_bf16),
    "pk_add_f16": _add_pairs(lambda bits: bits.view(np.float16), lambda half: half.view(np.uint16)),
}


def _atomic(launch, addresses, values, function):
    """Lanes that share an address go in a random order."""
    if (addresses % 4).any():
        raise Fault("a misaligned atomic")
    order = np.lexsort((launch.random.random(len(addresses)), addresses))
    turns = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    old = np.empty_like(values)
    for turn in range(turns.max() + 1):
        chosen = order[turns == turn]
        old[chosen] = launch.memory.load(addresses[chosen], 4).view(U32)
        launch.memory.store(addresses[chosen], function(old[chosen], values[chosen]).view("V4"))
    return old


def _vector_memory(instruction):
    space, action, kind, upper = re.fullmatch(r"(\w+?)_(load|store|atomic)_(\w+?)(_d16_hi)?", instruction.name).groups()
    operands, modifiers = instruction.operands, instruction.modifiers
    offset, to_lds = modifiers.get("offset", 0), "lds" in modifiers
    size, function = (4, _ATOMICS[kind]) if action == "atomic" else (_SIZES[kind], None)
    returns = action == "load" and not to_lds or action == "atomic" and "sc0" in modifiers
    if upper and returns:
        raise KeyError("a load into half a register")
    target = operands[0] if returns else None
    if space == "buffer":
        data, place, locate = operands[0], operands[-3:], _buffer_addresses
    else:
        data, place, locate = operands[-2], (operands[returns], operands[-1]), _global_addresses
    # Loads return in order, so one may take over another's register.
    instruction.registers = set().union(
        *(one.registers for one in (operands[returns:] if action == "load" else operands))
    )

    def run(w):
        launch, (addresses, lanes) = w.launch, locate(w, *place, offset)
        chosen, cells = addresses[lanes], None
        launch.counts[f"global {action} bytes"] += len(chosen) * size
        if returns:
            w.check_ready({one for one in target.registers if w.pending.get(one) != "vm"})
        if not len(chosen):
            words = np.empty((0, -(-size // 4)), U32)
        elif action == "load":
            words = _to_words(launch.memory.load(chosen, size), kind[0] == "s")
        elif action == "store":
            launch.memory.store(chosen, _from_words(w.words(data)[lanes] >> (16 if upper else 0), size))
        else:
            words = _atomic(launch, chosen, w.v[data.value][lanes], function)[:, None]
        if to_lds:
            places = (w.s[M0, :, None] & 0x3FFFF) + offset + LANES * (16 if size > 4 else 4)
            items = _from_words(_spread(words, lanes)[w.lanes()], max(size, 4))
            cells = launch.lds.write(w, places, w.lanes(), items, in_flight=True)
            launch.counts["lds write bytes"] += items.nbytes
        elif returns:
            w.set_words(target, _spread(words, lanes))
        w.issue("vm", target.registers if returns else frozenset(), cells)

    return run


def _scalar_load(instruction):
    (target, base, offset), size = instruction.operands, _SIZES[instruction.name.removeprefix("s_load_")]

    def run(w):
        addresses = w.scalar(base, True) + w.scalar(offset) + U64(instruction.modifiers.get("offset", 0))
        w.s[target.value : target.value + target.count] = _to_words(w.launch.memory.load(addresses & ~U64(3), size)).T
        w.issue("smem", target.registers)

    return run


def _transposed(words, bits):
    """gfx950's transposing reads: 16 lanes hold a matrix's rows, 64 bits each, and each lane gets one column."""
    elements = words.view(f"u{bits // 8}").reshape(len(words), 4, 64 // bits, 16)
    return np.ascontiguousarray(elements.transpose(0, 1, 3, 2)).reshape(len(words), 64, -1).view(U32)


def _lds_access(instruction):
    pattern = r"ds_(read|write)(2|2st64)?_([a-z]\d+)(_d16_hi)?(?:_tr_b(8|16))?"
    action, pair, kind, upper, transpose = re.fullmatch(pattern, instruction.name).groups()
    size, get, operands = _SIZES[kind], instruction.modifiers.get, instruction.operands
    unit = size * (64 if pair == "2st64" else 1)
    offsets = [get("offset0", 0) * unit, get("offset1", 0) * unit] if pair else [get("offset", 0)]
    if action == "read":
        if upper:
            raise KeyError("a read into half a register")
        instruction.registers = operands[1].registers

    def run(w):
        lds, lanes = w.launch.lds, w.lanes()
        base = w.v[operands[action == "read"].value]
        places = [(base + U32(offset)).astype(np.int64) for offset in offsets]
        w.launch.counts[f"lds {action} bytes"] += int(lanes.sum()) * size * len(offsets)
        if action == "write":
            for place, data in zip(places, operands[1:], strict=True):
                lds.write(w, place, lanes, _from_words(w.words(data)[lanes] >> (16 if upper else 0), size))
            return w.issue("lds")
        w.check_ready({one for one in operands[0].registers if w.pending.get(one) != "lds"})
        words = _spread(
            np.hstack([_to_words(lds.read(w, place, lanes, size), kind[0] == "i") for place in places]), lanes
        )
        w.set_words(operands[0], _transposed(words, int(transpose)) if transpose else words)
        w.issue("lds", operands[0].registers)

    return run


def _lane_gather(instruction):
    target, address, data = instruction.operands

    def run(w):
        lanes = w.v[address.value] + instruction.modifiers.get("offset", 0) >> 2 & 63
        w.set_bits(target.value, np.take_along_axis(np.where(w.lanes(), w.v[data.value], 0), lanes, 1))
        w.issue("lds", target.registers)

    instruction.registers = address.registers | data.registers
    return run


def decode(instruction):
    if instruction.name == "ds_bpermute_b32":
        return _lane_gather(instruction)
    family = {"s": _scalar_load, "ds": _lds_access, "buffer": _vector_memory, "global": _vector_memory}
    return family[instruction.name.partition("_")[0]](instruction)
