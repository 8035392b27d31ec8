"""Read NVIDIA machine code, and the paths through it."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from triton import knobs
from triton.runtime.cache import get_cache_manager

from vllm_kimi_plugin.errors import PluginError

_INSTRUCTION_BYTES = 16
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z].*?) ?;")
_DIRECT_JUMP = re.compile(r"(?:BRA|CALL\.REL|WARPSYNC\.COLLECTIVE).*\b0x(\w+)$")
_ANY_JUMP = re.compile(r"BRA|BRX|JMP|JMX|CALL")
_NO_FALL_THROUGH = re.compile(r"BRA 0x\w+$|EXIT$|RET")


class UnreadableCodeError(PluginError):
    """Nothing can be said about this machine code."""


class Instruction(NamedTuple):
    text: str
    guarded: bool
    """It runs only if a predicate is true."""


def listing(cubin: bytes) -> str:
    """cuobjdump's text, with the resources used. It is kept in Triton's cache."""
    cache = get_cache_manager(hashlib.sha256(cubin).hexdigest())
    if cached := cache.get_file("kernel.sass"):
        return Path(cached).read_text()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        try:
            command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        except RuntimeError as error:
            raise UnreadableCodeError(str(error)) from error
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise UnreadableCodeError(f"cuobjdump failed: {result.stderr.strip()}")
    parse(result.stdout)  # Cache nothing that is of no use.
    cache.put(result.stdout, "kernel.sass")
    return result.stdout


def parse(text: str) -> list[Instruction]:
    lines = _INSTRUCTION.findall(text)
    addresses = [int(address, 16) for address, _, _ in lines]
    if not lines or addresses != list(range(0, len(lines) * _INSTRUCTION_BYTES, _INSTRUCTION_BYTES)):
        raise UnreadableCodeError("the listing is not that of one whole kernel")
    return [Instruction(instruction, bool(guard)) for _, guard, instruction in lines]


def successors(code: list[Instruction]) -> list[list[int]]:
    """Return, for each instruction, the indices of those that may run next."""
    return_points = [index + 1 for index, (text, _) in enumerate(code) if text.startswith("CALL")]
    edges = []
    for index, (text, guarded) in enumerate(code):
        targets = list(return_points) if text.startswith("RET") else []
        if jump := _DIRECT_JUMP.match(text):
            targets.append(int(jump[1], 16) // _INSTRUCTION_BYTES)
        elif _ANY_JUMP.match(text):
            raise UnreadableCodeError(f"cannot tell where `{text}` leads")
        if any(target >= len(code) for target in targets):
            raise UnreadableCodeError(f"`{text}` leads out of the listing")
        if (guarded or not _NO_FALL_THROUGH.match(text)) and index + 1 < len(code):
            targets.append(index + 1)
        edges.append(targets)
    return edges
