"""Branches, waits and the mode register."""

import re
from collections.abc import Callable

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import EXEC, VCC, AsmInstruction
from vllm_kimi_plugin.tools.emulator.errors import Unsupported
from vllm_kimi_plugin.tools.emulator.floats import U64, Array
from vllm_kimi_plugin.tools.emulator.waves import Action, Waves

BRANCHES: dict[str, Callable[[Waves], Array]] = {
    "s_branch": lambda waves: np.ones(len(waves), bool),
    "s_cbranch_scc0": lambda waves: ~waves.scc,
    "s_cbranch_scc1": lambda waves: waves.scc,
    "s_cbranch_vccz": lambda waves: waves.scalar(VCC, U64) == 0,
    "s_cbranch_vccnz": lambda waves: waves.scalar(VCC, U64) != 0,
    "s_cbranch_execz": lambda waves: waves.scalar(EXEC, U64) == 0,
    "s_cbranch_execnz": lambda waves: waves.scalar(EXEC, U64) != 0,
}
"""Which waves take the branch."""
_FP16_OVERFLOW_BIT = "hwreg(HW_REG_MODE, 23, 1)"


def _wait(instruction: AsmInstruction) -> Action:
    counts = {name: int(count) for name, count in re.findall(r"(\w+)\((\d+)\)", instruction.text)}
    if not counts:
        raise Unsupported("s_waitcnt without named counters")

    def run(waves: Waves) -> None:
        if "vmcnt" in counts:
            waves.wait("vmem", counts["vmcnt"])
        if "lgkmcnt" in counts:
            waves.wait("lds", counts["lgkmcnt"])
        # Scalar loads return in any order, so only a count of zero says which have.
        if counts.get("lgkmcnt") == 0:
            waves.wait("smem", 0)

    return run


def _set_mode(instruction: AsmInstruction) -> Action:
    field, value = instruction.operands
    if field.text != _FP16_OVERFLOW_BIT:
        raise Unsupported(f"unknown operand {field.text} of {instruction.opcode}")

    def run(waves: Waves) -> None:
        waves.saturate = bool(value.constant)

    return run


def _timing_only(instruction: AsmInstruction) -> Action:
    return lambda waves: None


_DECODERS = {"s_waitcnt": _wait, "s_setreg_imm32_b32": _set_mode, "s_nop": _timing_only, "s_setprio": _timing_only}
OPCODES = {*_DECODERS, *BRANCHES, "s_barrier", "s_endpgm"}


def decode(instruction: AsmInstruction) -> Action | None:
    """Return the function that executes a control instruction."""
    instruction.allow()
    return _DECODERS[instruction.opcode](instruction) if instruction.opcode in _DECODERS else None
