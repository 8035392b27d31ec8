"""A Triton driver for an H100, so that launches on CPU tensors take the real JIT's path to the interpreter."""

from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import triton

from tests.helpers.fakes.hopper import HopperDriver
from tests.helpers.ptx_interpreter.errors import Fault
from tests.helpers.ptx_interpreter.kernel import Kernel, Launch
from tests.helpers.ptx_interpreter.memory import Buffer, GlobalMemory
from vllm_kimi_plugin.kernels.launch.workspace import extent

_SCALARS = {"i1": "i1", "u1": "u1", "i32": "i4", "u32": "u4", "i64": "i8", "u64": "u8", "fp32": "f4"}
_SCRATCH_POINTERS = [np.zeros(8, "u1")] * 2
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_kernel = lru_cache(32)(Kernel)


def _buffer(name, value):
    """From a tensor, or from a plan's address, which knows its size."""
    if isinstance(value, torch.Tensor):
        return Buffer(name, value.data_ptr(), extent(value))
    return Buffer(name, int(value), value.nbytes)


class Driver(HopperDriver):
    """A loaded function is its PTX. Triton keeps launchers for good, so they ask for the driver that is active."""

    def __init__(self):
        super().__init__()
        self.edit = lambda ptx: ptx
        """Changes each kernel's PTX as it is launched, to plant a fault."""
        self._loading = ""

    def note_files(self, _module, _function, name, files, _hash):
        # The metadata's hash would name Triton's first PTX, and not one that was changed and assembled again.
        self._loading = Path(files[f"{name}.ptx"]).read_text()

    def get_current_device(self):
        return "sm90"

    def load_binary(self, *_):
        return None, self._loading, 0, 0, 1024

    def _settled(self, memory):
        """The buffers that the last two kernels were given, unless the last writes them.

        Any other may be a stranger's result. It takes two, since an activation may run between two GEMMs.
        """
        given = [buffer for launch in self.launches[-2:] for buffer in launch.memory.buffers]
        written = [buffer for launch in self.launches[-1:] for buffer in launch.memory.written]
        return {
            buffer
            for buffer in memory.buffers
            if any(map(buffer.overlaps, given)) and not any(map(buffer.overlaps, written))
        }

    def run(self, source, metadata, grid, ptx, arguments):
        if any(not 0 < size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
            raise Fault(f"CUDA cannot launch a grid of {grid}")
        memory, parameters = GlobalMemory(), []
        for (name, kind), value in zip(source.signature.items(), arguments, strict=True):
            if kind[0] == "*":
                parameters.append(np.array([memory.add(_buffer(name, value))], "u8").view("u1"))
            elif kind != "constexpr":
                parameters.append(np.array([value], _SCALARS[kind]).view("u1"))
        settled = self._settled(memory) if metadata.launch_pdl else None
        self.launches.append(Launch(metadata.name, grid, parameters + _SCRATCH_POINTERS, memory, settled))
        _kernel(self.edit(ptx), metadata.shared).run(self.launches[-1])

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, _stream, ptx, _packed, _metadata, _enter_hook, _exit_hook, *arguments):
            triton.runtime.driver.active.run(source, metadata, (x, y, z), ptx, arguments)

        return launch


@contextmanager
def interpreting():
    """Run this process's Triton launches on the interpreter, until the block ends."""
    # Reading `active` would start a GPU's driver, and fails where there is none.
    driver, previous = Driver(), triton.runtime.driver._active
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_start_hook.add(driver.note_files)
    try:
        yield driver
    finally:
        triton.knobs.runtime.kernel_load_start_hook.remove(driver.note_files)
        triton.runtime.driver.set_active(previous)
