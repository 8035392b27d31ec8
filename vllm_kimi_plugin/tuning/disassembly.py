"""Read a compiled GEMM's machine code."""

import re
from collections import defaultdict
from dataclasses import dataclass

from triton.compiler import CompiledKernel

from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.kernels import sass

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


def _find_loop(code: list[str], successors: list[list[int]], registers: int, spills: int) -> Disassembly:
    """Follows the branches, because compilers move part of a loop's body out of line."""
    forward, backward = dict(enumerate(successors)), defaultdict(list)
    for source, targets in forward.items():
        for target in targets:
            backward[target].append(source)
    for index, line in enumerate(code):
        if _MMA.match(line) and index in (ahead := _reachable(index, forward)):
            return Disassembly([code[i] for i in sorted(ahead & _reachable(index, backward))], True, registers, spills)
    return Disassembly(code, False, registers, spills)


def _read_sass(kernel: CompiledKernel) -> Disassembly:
    text = sass.listing(kernel.asm["cubin"])
    code = sass.parse(text)
    usage = dict(re.findall(r"(REG|STACK):(\d+)", text))
    return _find_loop([line.text for line in code], sass.successors(code), int(usage["REG"]), int(usage["STACK"]))


def _read_amdgcn(kernel: CompiledKernel) -> Disassembly:
    text = kernel.asm["amdgcn"]
    lines = re.findall(r"^(?:\t([a-z][^;\n]*)|(\.LBB\w+):)", text.partition(".amdhsa_kernel")[0], re.MULTILINE)
    code = [(instruction or label).strip() for instruction, label in lines]
    successors: list[list[int]] = [[] for _ in code]
    for index, line in enumerate(code):
        if re.match(r"s_c?branch", line):
            successors[index].append(code.index(line.split()[1]))
        if not line.startswith(("s_branch", "s_endpgm")) and index + 1 < len(code):
            successors[index].append(index + 1)
    usage = dict(re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", text))
    return _find_loop(code, successors, int(usage["vgpr_count"]), int(usage["vgpr_spill_count"]))


def disassemble(kernel: CompiledKernel, arch: Architecture) -> Disassembly:
    return _read_amdgcn(kernel) if arch.is_amd else _read_sass(kernel)
