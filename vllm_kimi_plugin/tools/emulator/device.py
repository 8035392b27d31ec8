"""One emulated GPU: passes a kernel its arguments, runs it and keeps count."""

import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.kernels.launch.replay import Address
from vllm_kimi_plugin.kernels.launch.workspace import extent
from vllm_kimi_plugin.tools.emulator.errors import Fault, Unsupported
from vllm_kimi_plugin.tools.emulator.global_memory import GlobalMemory
from vllm_kimi_plugin.tools.emulator.program import Program, load
from vllm_kimi_plugin.tools.emulator.scheduler import Scheduler

_STRUCT_CODES = {"i1": "b", "u1": "B", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_SCRATCH_POINTERS = 2
"""Triton appends them to every kernel's arguments. They stay null."""
_ARGUMENT_PADDING = 64
"""A wide scalar load may read past the last argument."""


class Kernel(NamedTuple):
    assembly: str
    signature: dict[str, str]
    """Triton's type for each argument."""
    waves: int
    """In a workgroup."""
    lds_bytes: int


def _pack_arguments(
    kernel: Kernel, program: Program, grid: tuple[int, int, int], arguments: Sequence[Any], memory: GlobalMemory
) -> np.ndarray:
    """The kernarg segment. Adds each tensor to `memory`."""
    segment = np.zeros(program.settings["kernarg_size"] + _ARGUMENT_PADDING, np.uint8)
    hidden = {f"hidden_block_count_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    hidden |= {"hidden_group_size_x": 64 * kernel.waves, "hidden_group_size_y": 1, "hidden_group_size_z": 1}
    offsets = []
    for slot in program.arguments:
        offset, size, kind = slot[".offset"], slot[".size"], slot[".value_kind"]
        if kind.startswith("hidden"):
            segment.data[offset : offset + size] = hidden.get(kind, 0).to_bytes(size, "little")
        else:
            offsets.append(offset)

    passed = [
        (name, kind, value)
        for (name, kind), value in zip(kernel.signature.items(), arguments, strict=True)
        if kind != "constexpr"
    ]
    for offset, (name, kind, value) in zip(offsets[:-_SCRATCH_POINTERS], passed, strict=True):
        if isinstance(value, torch.Tensor):
            if value.device.type != "cpu":
                raise Unsupported(f"{program.name}: the emulator needs CPU tensors, and {name} is on {value.device}")
            kind, value = "u64", memory.add(name, value.data_ptr(), extent(value))
        elif isinstance(value, Address):
            kind, value = "u64", memory.add(name, int(value), value.nbytes)
        if kind not in _STRUCT_CODES:
            raise Unsupported(f"{program.name}: the emulator cannot pass {name}, of type {kind}")
        struct.pack_into(_STRUCT_CODES[kind], segment.data, offset, value)
    return segment


class Emulator:
    def __init__(self, arch: Architecture, twice: bool) -> None:
        self.arch, self.twice = arch, twice
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By kernel name: the instructions of each class that its waves executed, and the bytes that they moved."""

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
        program, memory = load(kernel.assembly, self.arch.name), GlobalMemory()
        segment = _pack_arguments(kernel, program, grid, arguments, memory)
        address = memory.add("the arguments", segment.ctypes.data, len(segment))

        def run(garbage_seed: int) -> Counter[str]:
            return Scheduler(program, memory, address, kernel.waves, kernel.lds_bytes, garbage_seed).run(grid)

        counts = run(garbage_seed=0)
        if self.twice:
            first = memory.digest
            memory.roll_back()
            run(garbage_seed=1)
            if memory.digest != first:
                raise Fault(f"{program.name}: what it stores depends on uninitialized registers or LDS")
        self.counts[program.name] += counts
