"""Parse one line of AMDGCN assembly."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from vllm_kimi_plugin.tools.emulator.errors import Unsupported

_Value = TypeVar("_Value")

SCALAR_REGISTERS = 128
_REGISTER = re.compile(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])")
_INTEGER = re.compile(r"-?(0x[0-9a-f]+|\d+)")
_FLOAT = re.compile(r"-?\d+\.\d+")
_MODIFIER = re.compile(r"\s(\w+):(\[[^\]]*\]|\S+)|\s(offen|lds|sc0|sc1|nt|clamp|row_mirror|row_half_mirror)\b")
_COMMA_OUTSIDE_PARENTHESES = re.compile(r",(?![^(]*\))")
_ENCODING = re.compile(r"_(e32|e64|dpp|sdwa)$")


@dataclass(frozen=True)
class AsmOperand:
    """An operand of an instruction, as the assembly writes it."""

    kind: Literal["vector", "scalar", "constant", "text"]
    index: int = 0
    """The first register. Accumulation registers follow the other vector registers, as in the hardware."""
    count: int = 0
    constant: int | float = 0
    text: str = ""
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    @property
    def registers(self) -> int:
        """Return the operand's registers as a set with one bit each: the scalar ones, then the vector ones."""
        first = self.index + (SCALAR_REGISTERS if self.kind == "vector" else 0)
        return ((1 << self.count) - 1) << first


VCC, M0, EXEC = AsmOperand("scalar", 106, 2), AsmOperand("scalar", 124, 1), AsmOperand("scalar", 126, 2)
_NAMED = {
    "vcc": VCC,
    "vcc_lo": AsmOperand("scalar", VCC.index, 1),
    "vcc_hi": AsmOperand("scalar", VCC.index + 1, 1),
    "m0": M0,
    "exec": EXEC,
    "exec_lo": AsmOperand("scalar", EXEC.index, 1),
    "exec_hi": AsmOperand("scalar", EXEC.index + 1, 1),
}


def register_names(registers: int) -> str:
    indices = (bit for bit in range(registers.bit_length()) if registers >> bit & 1)
    return ", ".join(f"s{bit}" if bit < SCALAR_REGISTERS else f"v{bit - SCALAR_REGISTERS}" for bit in indices)


def registers_of(*operands: AsmOperand) -> int:
    """Return the registers that these operands name."""
    registers = 0
    for operand in operands:
        registers |= operand.registers
    return registers


@dataclass(frozen=True)
class AsmInstruction:
    """One parsed line of assembly."""

    opcode: str
    """Without the suffix that names its encoding."""
    operands: tuple[AsmOperand, ...]
    modifiers: Mapping[str, Any]
    text: str

    def allow(self, *modifiers: str) -> None:
        """Refuse any modifier but these, since one that is ignored must not pass for one that was obeyed."""
        if unknown := self.modifiers.keys() - set(modifiers):
            raise Unsupported(f"unknown modifier {', '.join(sorted(unknown))} of {self.opcode}")

    def match(self, pattern: str) -> tuple[Any, ...]:
        """Return the groups of a pattern, and refuse an opcode that does not match it."""
        if match := re.fullmatch(pattern, self.opcode):
            return match.groups()
        raise Unsupported(f"unknown opcode {self.opcode}")

    def look_up(self, table: Mapping[str, _Value], part: str) -> _Value:
        """Return the table's entry for a part of the opcode, and refuse the opcode if there is none."""
        if part in table:
            return table[part]
        raise Unsupported(f"unknown opcode {self.opcode}")


def _operand(text: str, first_accumulator: int) -> AsmOperand:
    if match := _REGISTER.fullmatch(text):
        bank, first, last = match[1], int(match[2] or match[3]), int(match[2] or match[4])
        index = first + (first_accumulator if bank == "a" else 0)
        return AsmOperand("scalar" if bank == "s" else "vector", index, last - first + 1)
    if text in _NAMED:
        return _NAMED[text]
    if _INTEGER.fullmatch(text):
        return AsmOperand("constant", constant=int(text, 0))
    if _FLOAT.fullmatch(text):
        return AsmOperand("constant", constant=float(text))
    if match := re.fullmatch(r"-(.*)|neg\((.*)\)", text):
        return replace(_operand(match[1] or match[2], first_accumulator), negate=True)
    if match := re.fullmatch(r"\|(.*)\|", text):
        return replace(_operand(match[1], first_accumulator), absolute=True)
    if match := re.fullmatch(r"sext\((.*)\)", text):
        return replace(_operand(match[1], first_accumulator), sign_extend=True)
    return AsmOperand("text", text=text)


def _modifier_value(text: str) -> list[int] | int | str:
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    return int(text, 0) if _INTEGER.fullmatch(text) else text


def parse_instruction(line: str, first_accumulator: int) -> AsmInstruction:
    """Parse one line of assembly."""
    modifiers = {flag or key: True if flag else _modifier_value(value) for key, value, flag in _MODIFIER.findall(line)}
    opcode, _, rest = _MODIFIER.sub("", line).partition(" ")
    parts = (part.strip() for part in _COMMA_OUTSIDE_PARENTHESES.split(rest))
    operands = tuple(_operand(part, first_accumulator) for part in parts if part)
    return AsmInstruction(_ENCODING.sub("", opcode), operands, modifiers, line)
