"""Moves between the lanes of a wave."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import AsmInstruction, AsmOperand
from vllm_kimi_plugin.tools.emulator.errors import Unsupported
from vllm_kimi_plugin.tools.emulator.floats import Array
from vllm_kimi_plugin.tools.emulator.waves import LANES, Action, Waves

# DPP sees a wave as 4 rows of 16 lanes, and a row as 4 banks of 4.
_ROW, _COLUMN = np.divmod(LANES, 16)
_ROW_START = 16 * _ROW
_PATTERNS: dict[str, Callable[[Any], tuple[Array, Array | bool]]] = {
    "quad_perm": lambda order: ((LANES & ~3) + np.array(order)[LANES & 3], True),
    "row_shr": lambda n: (LANES - n, _COLUMN - n >= 0),
    "row_shl": lambda n: (LANES + n, _COLUMN + n < 16),
    "row_ror": lambda n: (_ROW_START + (_COLUMN - n) % 16, True),
    "row_mirror": lambda _: (LANES ^ 15, True),
    "row_half_mirror": lambda _: (LANES ^ 7, True),
    "row_newbcast": lambda n: (_ROW_START + n, True),
    "row_bcast": lambda n: (_ROW_START - 1 if n == 15 else np.full(64, 31), n < LANES),
}
"""From a modifier's value: each lane's source lane, and whether it has one."""
DPP_MODIFIERS = (*_PATTERNS, "row_mask", "bank_mask", "bound_ctrl")


def dpp(instruction: AsmInstruction) -> Callable[[Waves, Array], tuple[Array, Array]]:
    """Return a function that shuffles the first source, and says which lanes get a result."""
    modifiers = instruction.modifiers
    name = next((name for name in _PATTERNS if name in modifiers), None)
    if name is None:
        raise Unsupported(f"unknown DPP pattern of {instruction.opcode}")
    source_lanes, exists = _PATTERNS[name](modifiers[name])
    source_lanes = source_lanes % 64
    unmasked = (modifiers["row_mask"] >> _ROW) & (modifiers["bank_mask"] >> (_COLUMN // 4)) & 1 == 1

    def shuffle(waves: Waves, values: Array) -> tuple[Array, Array]:
        valid = exists & waves.lanes()[:, source_lanes]
        return np.where(valid, values[:, source_lanes], 0), unmasked if "bound_ctrl" in modifiers else unmasked & valid

    return shuffle


def _read_first_lane(target: AsmOperand, source: AsmOperand, waves: Waves) -> None:
    waves.set_scalar(target, waves.bits(source)[np.arange(len(waves)), waves.lanes().argmax(1)])


def _read_lane(target: AsmOperand, source: AsmOperand, lane: AsmOperand, waves: Waves) -> None:
    waves.set_scalar(target, waves.bits(source)[np.arange(len(waves)), waves.scalar(lane) % 64])


def _write_lane(target: AsmOperand, source: AsmOperand, lane: AsmOperand, waves: Waves) -> None:
    waves.vgprs[target.index, np.arange(len(waves)), waves.scalar(lane) % 64] = waves.scalar(source)


def _swap_runs(length: int, first: AsmOperand, second: AsmOperand, waves: Waves) -> None:
    """The first register's odd runs of lanes change places with the second's even runs."""
    odd = LANES & length != 0
    from_first, from_second = waves.bits(first)[:, LANES ^ length], waves.bits(second)[:, LANES ^ length]
    waves.set_bits(first.index, from_second, odd)
    waves.set_bits(second.index, from_first, ~odd)


_MOVES: dict[str, Callable[..., None]] = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_swap_b32": partial(_swap_runs, 16),
    "v_permlane32_swap_b32": partial(_swap_runs, 32),
}


def decode(instruction: AsmInstruction) -> Action:
    """Return the function that executes an instruction which moves values between lanes."""
    move = instruction.look_up(_MOVES, instruction.opcode)
    instruction.allow()
    return partial(move, *instruction.operands)
