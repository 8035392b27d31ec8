"""The `ds_` instructions."""

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import AsmInstruction
from vllm_kimi_plugin.tools.emulator.floats import I64, U32, Array
from vllm_kimi_plugin.tools.emulator.items import from_words, spread, to_words
from vllm_kimi_plugin.tools.emulator.waves import Action, Waves


def _offsets(instruction: AsmInstruction, pair: str | None, size: int) -> list[int]:
    """In bytes. The paired forms count in items, or in 64s of items."""
    if pair is None:
        instruction.allow("offset")
        return [instruction.modifiers.get("offset", 0)]
    instruction.allow("offset0", "offset1")
    unit = size * (64 if pair == "2st64" else 1)
    return [instruction.modifiers.get(name, 0) * unit for name in ("offset0", "offset1")]


def _transposed(words: Array, bits: int) -> Array:
    """gfx950's transposing reads: 16 lanes hold a matrix's rows, 64 bits each, and each lane gets one column."""
    elements = words.view(f"u{bits // 8}").reshape(len(words), 4, 64 // bits, 16)
    return np.ascontiguousarray(elements.transpose(0, 1, 3, 2)).reshape(len(words), 64, -1).view(U32)


def _read(instruction: AsmInstruction) -> Action:
    pair, kind, bits, transpose = instruction.match(r"ds_read(2|2st64)?_([biu])(8|16|32|64|96|128)(?:_tr_b(8|16))?")
    (target, base), size = instruction.operands, int(bits) // 8
    offsets = _offsets(instruction, pair, size)

    def run(waves: Waves) -> None:
        lds, lanes = waves.surroundings.lds, waves.lanes()
        parts = []
        for offset in offsets:
            items = lds.read(waves.group, waves.wave, (waves.bits(base) + offset).astype(I64), lanes, size)
            waves.surroundings.counts["lds_read_bytes"] += items.nbytes
            parts.append(to_words(items, signed=kind == "i"))
        words = spread(np.hstack(parts), lanes)
        waves.set_words(target, _transposed(words, int(transpose)) if transpose else words)
        waves.issue("lds", target.registers)

    return run


def _write(instruction: AsmInstruction) -> Action:
    pair, bits, upper_half = instruction.match(r"ds_write(2|2st64)?_b(8|16|32|64|96|128)(_d16_hi)?")
    (base, *sources), size = instruction.operands, int(bits) // 8
    offsets, shift = _offsets(instruction, pair, size), 16 if upper_half else 0

    def run(waves: Waves) -> None:
        lds, lanes = waves.surroundings.lds, waves.lanes()
        for offset, source in zip(offsets, sources, strict=True):
            items = from_words(waves.words(source)[lanes] >> shift, size)
            lds.write(waves.group, waves.wave, (waves.bits(base) + offset).astype(I64), lanes, items)
            waves.surroundings.counts["lds_write_bytes"] += items.nbytes
        waves.issue("lds")

    return run


def _gather_from_lanes(instruction: AsmInstruction) -> Action:
    instruction.allow("offset")
    (target, address, source), offset = instruction.operands, instruction.modifiers.get("offset", 0)

    def run(waves: Waves) -> None:
        source_lanes = (waves.bits(address) + offset) // 4 % 64
        offered = np.where(waves.lanes(), waves.bits(source), 0)
        waves.set_bits(target.index, np.take_along_axis(offered, source_lanes, 1))
        waves.issue("lds", target.registers)

    return run


def decode(instruction: AsmInstruction) -> Action:
    """Return the function that executes an access to LDS."""
    if instruction.opcode == "ds_bpermute_b32":
        return _gather_from_lanes(instruction)
    return _read(instruction) if instruction.opcode.startswith("ds_read") else _write(instruction)
