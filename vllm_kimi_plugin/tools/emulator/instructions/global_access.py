"""Loads, stores and atomics on global memory."""

from collections.abc import Callable
from functools import partial

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import M0, AsmInstruction, AsmOperand
from vllm_kimi_plugin.tools.emulator.errors import Fault, Unsupported
from vllm_kimi_plugin.tools.emulator.floats import F16, F32, I64, U16, U32, U64, Array, from_bf16, to_bf16
from vllm_kimi_plugin.tools.emulator.items import from_words, spread, to_words
from vllm_kimi_plugin.tools.emulator.waves import LANES, Action, Surroundings, Waves, as_bits

_SIZES = {
    **dict.fromkeys(["byte", "ubyte", "sbyte"], 1),
    **dict.fromkeys(["short", "ushort", "sshort"], 2),
    "dword": 4,
    **{f"dwordx{words}": 4 * words for words in (2, 3, 4, 8, 16)},
}
_MODIFIERS = ("offset", "offen", "sc0", "sc1", "nt")
"""The last three steer caches, except that `sc0` makes an atomic return the old value."""
_MASKED_OFFSET = 0x80000000
"""What Triton gives a buffer operation's masked lanes."""

_Locate = Callable[[Waves], tuple[Array, Array]]
"""Gives the addresses of the lanes that take part, and [waves, 64] flags for those lanes."""


def _in_buffer(
    waves: Waves, vector: AsmOperand, descriptor: AsmOperand, scalar: AsmOperand, offset: int
) -> tuple[Array, Array]:
    """Lanes that are out of the buffer's range load zero and store nothing."""
    low, high, size, flags = waves.sgprs[descriptor.index : descriptor.index + 4, :, None].astype(I64)
    stride_and_swizzle, adds_lane = high >> 16, (flags >> 23) & 1
    if stride_and_swizzle.any() or adds_lane.any():
        raise Unsupported("the emulator has no strided or swizzled buffers")
    offsets = np.full((len(waves), 64), offset, I64) + waves.bits(scalar)
    if vector.kind == "vector":
        offsets += waves.bits(vector)
    inside = offsets < size
    dropped = waves.lanes() & ~inside & (offsets >> 16 != _MASKED_OFFSET >> 16)
    if dropped.any():
        raise Fault(f"out of bounds: the buffer's range check drops offset {offsets[dropped][0]:#x}")
    lanes = waves.lanes() & inside
    return ((low | (high << 32)) + offsets)[lanes], lanes


def _at_pointer(waves: Waves, vector: AsmOperand, base: AsmOperand, offset: int) -> tuple[Array, Array]:
    pointers = waves.bits(vector, U64) if base.kind == "text" else waves.bits(base, U64) + waves.bits(vector)
    lanes = waves.lanes()
    return pointers.view(I64)[lanes] + offset, lanes


def _addressing(instruction: AsmInstruction, has_target: bool) -> tuple[_Locate, AsmOperand]:
    """Also returns the operand that holds what a store or an atomic writes."""
    operands, offset = instruction.operands, instruction.modifiers.get("offset", 0)
    if instruction.opcode.startswith("buffer"):
        vector, descriptor, scalar = operands[-3:]
        return partial(_in_buffer, vector=vector, descriptor=descriptor, scalar=scalar, offset=offset), operands[0]
    return partial(_at_pointer, vector=operands[1 if has_target else 0], base=operands[-1], offset=offset), operands[-2]


def _load(instruction: AsmInstruction) -> Action:
    (kind,) = instruction.match(r"(?:buffer|global)_load_(\w+)")
    size, signed = instruction.look_up(_SIZES, kind), kind in ("sbyte", "sshort")
    instruction.allow(*_MODIFIERS, "lds")
    target, (locate, _) = instruction.operands[0], _addressing(instruction, has_target=True)
    places_in_lds = instruction.modifiers.get("offset", 0) + LANES * (16 if size > 4 else 4)

    def fetch(waves: Waves) -> Array:
        addresses, lanes = locate(waves)
        items = waves.surroundings.memory.load(addresses, size) if len(addresses) else np.empty(0, f"V{size}")
        waves.surroundings.counts["global_load_bytes"] += items.nbytes
        return spread(to_words(items, signed), lanes)

    def into_registers(waves: Waves) -> None:
        waves.set_words(target, fetch(waves))
        waves.issue("vmem", target.registers)

    def into_lds(waves: Waves) -> None:
        addresses, lanes = (waves.bits(M0) & 0x3FFFF) + places_in_lds, waves.lanes()
        items = from_words(fetch(waves)[lanes], max(size, 4))
        cells = waves.surroundings.lds.start_write(waves.group, waves.wave, addresses, lanes, items)
        waves.surroundings.counts["lds_write_bytes"] += items.nbytes
        waves.issue("vmem", lds_cells=cells)

    return into_lds if "lds" in instruction.modifiers else into_registers


def _store(instruction: AsmInstruction) -> Action:
    kind, upper_half = instruction.match(r"(?:buffer|global)_store_(\w+?)(_d16_hi)?")
    size, shift = instruction.look_up(_SIZES, kind), 16 if upper_half else 0
    instruction.allow(*_MODIFIERS)
    locate, source = _addressing(instruction, has_target=False)

    def run(waves: Waves) -> None:
        addresses, lanes = locate(waves)
        if len(addresses):
            waves.surroundings.memory.store(addresses, from_words(waves.words(source)[lanes] >> shift, size))
        waves.surroundings.counts["global_store_bytes"] += len(addresses) * size
        waves.issue("vmem")

    return run


def _add_bf16_pairs(a: Array, b: Array) -> Array:
    return to_bf16(from_bf16(a.view(U16)) + from_bf16(b.view(U16))).astype(U16).view(U32)


_ATOMICS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "add_f32": lambda a, b: as_bits(a.view(F32) + b.view(F32)),
    "pk_add_f16": lambda a, b: (a.view(F16) + b.view(F16)).view(U32),
    "pk_add_bf16": _add_bf16_pairs,
}


def _update(
    surroundings: Surroundings, addresses: Array, values: Array, combine: Callable[[Array, Array], Array]
) -> Array:
    """Lanes that share an address take turns, in a random order. Returns what each found."""
    if (addresses % 4).any():
        raise Fault("a misaligned atomic")
    order = np.lexsort((surroundings.atomic_order.random(len(addresses)), addresses))
    turns = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    old = np.empty_like(values)
    for turn in range(turns.max(initial=-1) + 1):
        chosen = order[turns == turn]
        old[chosen] = surroundings.memory.load(addresses[chosen], 4).view(U32)
        surroundings.memory.store(addresses[chosen], combine(old[chosen], values[chosen]).view("V4"))
    return old


def _atomic(instruction: AsmInstruction) -> Action:
    (kind,) = instruction.match(r"(?:buffer|global)_atomic_(\w+)")
    combine, returns = instruction.look_up(_ATOMICS, kind), "sc0" in instruction.modifiers
    instruction.allow(*_MODIFIERS)
    target, (locate, source) = instruction.operands[0], _addressing(instruction, has_target=returns)

    def run(waves: Waves) -> None:
        addresses, lanes = locate(waves)
        old = _update(waves.surroundings, addresses, waves.bits(source)[lanes], combine)
        waves.surroundings.counts["global_atomic_bytes"] += old.nbytes
        if returns:
            waves.set_words(target, spread(old[:, None], lanes))
        waves.issue("vmem", target.registers if returns else 0)

    return run


def _scalar_load(instruction: AsmInstruction) -> Action:
    size = instruction.look_up(_SIZES, instruction.opcode.removeprefix("s_load_"))
    instruction.allow("offset")
    (target, base, offset), immediate = instruction.operands, instruction.modifiers.get("offset", 0)

    def run(waves: Waves) -> None:
        # A constant offset is signed, and a register is not.
        offsets = offset.constant if offset.kind == "constant" else waves.scalar(offset)
        addresses = (waves.scalar(base, I64) + offsets + immediate) // 4 * 4
        words = to_words(waves.surroundings.memory.load(addresses, size))
        waves.sgprs[target.index : target.index + target.count] = words.T
        waves.issue("smem", target.registers)

    return run


def decode(instruction: AsmInstruction) -> Action:
    """Return the function that executes an access to global memory."""
    space, kind = instruction.match(r"(s|buffer|global)_(load|store|atomic)_\w+")
    return (
        _scalar_load(instruction)
        if space == "s"
        else {"load": _load, "store": _store, "atomic": _atomic}[kind](instruction)
    )
