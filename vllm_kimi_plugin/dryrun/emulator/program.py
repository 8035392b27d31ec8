"""Parse the assembly text of one kernel. Triton assembles this same text into the binary."""

import re
from dataclasses import dataclass, field

import yaml

from vllm_kimi_plugin.dryrun.emulator.errors import Fault  # noqa: F401

VCC, M0, EXEC = 106, 124, 126
_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
}  # fmt: skip
_REGISTER = re.compile(r"([vsa])(?:(\d+)|\[(\d+):(\d+)\])")
_MODIFIER = re.compile(r"\s(\w+):(\[[^\]]*\]|\S+)|\s(offen|lds|sc0|sc1|nt|clamp|row_mirror|row_half_mirror)\b")


@dataclass
class Operand:
    kind: str
    """v (vector or accumulation register), s (scalar register), c (constant) or t (other text)."""
    value: int | float | str
    count: int = 1
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    @property
    def registers(self):
        return {(self.kind, self.value + i) for i in range(self.count)} if self.kind in "vs" else set()


@dataclass
class Instruction:
    name: str
    operands: list[Operand]
    modifiers: dict
    text: str
    registers: set = field(default_factory=set)
    run: object = None


def _operand(text, first_agpr):
    for pattern, flag in (
        (r"-([vsa|].*)|neg\((.*)\)", "negate"),
        (r"\|(.*)\|", "absolute"),
        (r"sext\((.*)\)", "sign_extend"),
    ):
        if match := re.fullmatch(pattern, text):
            inner = _operand(match[match.lastindex], first_agpr)
            setattr(inner, flag, True)
            return inner
    if text in _NAMED:
        return Operand("s", *_NAMED[text])
    if match := _REGISTER.fullmatch(text):
        first, last = int(match[2] or match[3]), int(match[2] or match[4])
        return Operand("s" if match[1] == "s" else "v", first + first_agpr * (match[1] == "a"), last - first + 1)
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return Operand("c", int(text, 0))
    return Operand("c", float(text)) if re.fullmatch(r"-?\d+\.\d+", text) else Operand("t", text)


def _modifier_value(text):
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    return int(text, 0) if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text) else text


def _instruction(line, first_agpr):
    modifiers = {m[1] or m[3]: _modifier_value(m[2]) if m[1] else True for m in _MODIFIER.finditer(line)}
    name, _, rest = _MODIFIER.sub("", line).partition(" ")
    operands = [_operand(part.strip(), first_agpr) for part in re.split(r",(?![^(]*\))", rest) if part.strip()]
    registers = set().union(*(operand.registers for operand in operands))
    return Instruction(re.sub(r"_(e32|e64|dpp|sdwa)$", "", name), operands, modifiers, line, registers)


class Program:
    def __init__(self, text):
        self.arch = re.search(r"--(gfx\w+)", text)[1]
        self.settings = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", text)}
        metadata = yaml.safe_load(text.split(".amdgpu_metadata")[1].split("...")[0].strip())["amdhsa.kernels"][0]
        self.name, self.arguments = metadata[".name"], metadata[".args"]
        self.code, self.labels = [], {}
        for line in text.split(".Lfunc_end0:")[0].splitlines():
            line = line.partition(";")[0].strip()
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif line and not line.startswith("."):
                self.code.append(_instruction(line, self.settings["accum_offset"]))
