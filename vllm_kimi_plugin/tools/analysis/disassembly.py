"""Read a compiled GEMM's machine code."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from triton.compiler import CompiledKernel

from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.kernels.hopper import sass

_MMA = re.compile(r"\w*MMA|v_mfma")
# In SASS, whatever is not memory, control or the uniform datapath (U...).
_VECTOR_ALU = re.compile(r"v_|(?!U|LD|ST|RED|ATOM|BAR|WARP|DEPBAR|BRA|BS|EXIT|NOP|FENCE|SYNCS|MEMBAR|SHFL)[A-Z]")


@dataclass(frozen=True)
class Disassembly:
    loop: list[str]
    """Every instruction of the innermost loop around the matrix instructions, or of the kernel if there is none."""
    has_loop: bool
    registers: int
    spills: int
    """Bytes of stack on NVIDIA; spilled registers on AMD."""
    whole: tuple[str, ...] = ()
    """Every instruction of the kernel."""

    @property
    def mma(self) -> list[str]:
        return [line for line in self.loop if _MMA.match(line)]

    @property
    def vector_alu(self) -> list[str]:
        return [line for line in self.loop if _VECTOR_ALU.match(line) and not _MMA.match(line)]

    @property
    def multiply_adds(self) -> int:
        shapes = (re.findall(r"(\d+)x(\d+)x(\d+)", line)[0] for line in self.mma)
        return sum(int(m) * int(n) * int(k) for m, n, k in shapes)


def _reachable(start: int, edges: dict[int, list[int]], within: set[int]) -> set[int]:
    seen: set[int] = set()
    waiting = list(edges[start])
    while waiting:
        if (index := waiting.pop()) in within and index not in seen:
            seen.add(index)
            waiting += edges[index]
    return seen


def _innermost_loops(code: list[str], successors: list[list[int]]) -> Iterator[list[str]]:
    """Each from its entry. Follows the branches, because compilers move part of a loop's body out of line."""
    forward, backward = dict(enumerate(successors)), defaultdict(list)
    for source, targets in forward.items():
        for target in targets:
            backward[target].append(source)

    def loops_in(region: set[int]) -> Iterator[list[str]]:
        waiting = {index for index in region if _MMA.match(code[index])}
        while waiting:
            index = min(waiting)
            ahead = _reachable(index, forward, region)
            body = ahead & _reachable(index, backward, region) if index in ahead else set()
            waiting -= body | {index}
            if body:
                entry = min(one for one in body if not body.issuperset(backward[one]))
                inner = list(loops_in(body - {entry}))
                yield from inner or [[code[i] for i in sorted(body, key=lambda i: (i < entry, i))]]

    return loops_in(set(forward))


def _read_sass(kernel: CompiledKernel) -> tuple[list[str], list[list[int]], int, int]:
    text = sass.listing(kernel.asm["cubin"])
    code = sass.parse(text)
    usage = dict(re.findall(r"(REG|STACK):(\d+)", text))
    return [line.text for line in code], sass.successors(code), int(usage["REG"]), int(usage["STACK"])


def _read_amdgcn(kernel: CompiledKernel) -> tuple[list[str], list[list[int]], int, int]:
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
    return code, successors, int(usage["vgpr_count"]), int(usage["vgpr_spill_count"])


def disassemble_loops(kernel: CompiledKernel, arch: Architecture) -> list[Disassembly]:
    """One for each height of the kernel's tile, the tallest first."""
    code, successors, registers, spills = _read_amdgcn(kernel) if arch.is_amd else _read_sass(kernel)
    loops = [Disassembly(loop, True, registers, spills, tuple(code)) for loop in _innermost_loops(code, successors)]
    loops.sort(key=lambda loop: loop.multiply_adds, reverse=True)
    return loops or [Disassembly(code, False, registers, spills, tuple(code))]


def disassemble(kernel: CompiledKernel, arch: Architecture) -> Disassembly:
    return disassemble_loops(kernel, arch)[0]
