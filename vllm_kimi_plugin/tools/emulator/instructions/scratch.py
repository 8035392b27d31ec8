"""Spills: whole registers, at a place in each lane's private memory that is the same for all lanes."""

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import AsmInstruction
from vllm_kimi_plugin.tools.emulator.errors import Fault, Unsupported
from vllm_kimi_plugin.tools.emulator.waves import Action, Waves


def decode(instruction: AsmInstruction) -> Action:
    """Return the function that executes an access to scratch memory."""
    (direction,) = instruction.match(r"scratch_(load|store)_dword(?:x[234])?")
    instruction.allow("offset")
    first, second, base = instruction.operands
    registers, lane_address = (first, second) if direction == "load" else (second, first)
    offset = instruction.modifiers.get("offset", 0)
    if lane_address.kind != "text" or base.kind != "text" or offset % 4:
        raise Unsupported(f"{instruction.opcode} at a computed or misaligned address")
    start, end = offset // 4, offset // 4 + registers.count

    def run(waves: Waves) -> None:
        if start < 0 or end > len(waves.scratch):
            raise Fault(f"out of bounds: bytes {4 * start} to {4 * end} of scratch, which has {4 * len(waves.scratch)}")
        in_registers, in_memory = waves.vgprs[registers.index :][: registers.count], waves.scratch[start:end]
        if direction == "load":
            np.copyto(in_registers, in_memory, where=waves.lanes())
            waves.issue("vmem", registers.registers)
        else:
            np.copyto(in_memory, in_registers, where=waves.lanes())
            waves.issue("vmem")

    return run
