"""Read a compiled GEMM's machine code."""

import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass

from triton import knobs
from triton.compiler import CompiledKernel

from vllm_kimi_plugin.hardware import Architecture

_MMA = re.compile(r"\w*MMA|v_mfma")
# In SASS, whatever is not memory, control or the uniform datapath (U...).
_VECTOR_ALU = re.compile(r"v_|(?!U|LD|ST|RED|ATOM|BAR|WARP|DEPBAR|BRA|BS|EXIT|NOP|FENCE|SYNCS|MEMBAR|SHFL)[A-Z]")


@dataclass(frozen=True)
class Disassembly:
    loop: list[str]
    """Every instruction of the loop around the matrix instructions, or of the kernel if there is none."""
    has_loop: bool
    registers: int
    spills: int
    """Bytes of stack on NVIDIA; spilled registers on AMD."""

    @property
    def mma(self) -> list[str]:
        return [line for line in self.loop if _MMA.match(line)]

    @property
    def vector_alu(self) -> list[str]:
        return [line for line in self.loop if _VECTOR_ALU.match(line) and not _MMA.match(line)]


def _reachable(start: int, edges: dict[int, list[int]]) -> set[int]:
    seen: set[int] = set()
    waiting = list(edges[start])
    while waiting:
        if (index := waiting.pop()) not in seen:
            seen.add(index)
            waiting += edges[index]
    return seen


def _find_loop(code: list[str], jumps: dict[int, int], dead_ends: set[int], registers: int, spills: int) -> Disassembly:
    """Follows the branches, because compilers move part of a loop's body out of line."""
    forward, backward = defaultdict(list), defaultdict(list)
    for source, target in [*jumps.items(), *((i, i + 1) for i in range(len(code) - 1) if i not in dead_ends)]:
        forward[source].append(target)
        backward[target].append(source)
    for index, line in enumerate(code):
        if _MMA.match(line) and index in (ahead := _reachable(index, forward)):
            return Disassembly([code[i] for i in sorted(ahead & _reachable(index, backward))], True, registers, spills)
    return Disassembly(code, False, registers, spills)


def _read_sass(kernel: CompiledKernel) -> Disassembly:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z].*?) ?;", text)
    code = [line for _, line in lines]
    # Every instruction takes 16 bytes.
    jumps = {i: int(jump[1], 16) // 16 for i, line in enumerate(code) if (jump := re.match(r"BRA.*0x(\w+)", line))}
    dead_ends = {i for i, (guard, line) in enumerate(lines) if not guard and re.match(r"BRA 0x|EXIT|RET", line)}
    usage = dict(re.findall(r"(REG|STACK):(\d+)", text))
    return _find_loop(code, jumps, dead_ends, int(usage["REG"]), int(usage["STACK"]))


def _read_amdgcn(kernel: CompiledKernel) -> Disassembly:
    text = kernel.asm["amdgcn"]
    lines = re.findall(r"^(?:\t([a-z][^;\n]*)|(\.LBB\w+):)", text.partition(".amdhsa_kernel")[0], re.MULTILINE)
    code = [(instruction or label).strip() for instruction, label in lines]
    jumps = {i: code.index(line.split()[1]) for i, line in enumerate(code) if re.match(r"s_c?branch", line)}
    dead_ends = {i for i, line in enumerate(code) if line.startswith(("s_branch", "s_endpgm"))}
    usage = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", text))
    return _find_loop(code, jumps, dead_ends, int(usage["vgpr_count"]), int(usage["vgpr_spill_count"]))


def disassemble(kernel: CompiledKernel, arch: Architecture) -> Disassembly:
    return _read_amdgcn(kernel) if arch.is_amd else _read_sass(kernel)
