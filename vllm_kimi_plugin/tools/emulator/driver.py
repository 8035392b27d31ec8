"""A Triton driver, so that `kernel[grid](...)` on CPU tensors takes the real JIT's path to the emulator."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import ARCHITECTURES, Gpu
from vllm_kimi_plugin.tools.emulator.device import Emulator, Kernel

_MOST_THREADS = 1024


class _Driver:
    """Triton has one driver for all threads, so this one serves every emulator that is in use."""

    def __init__(self) -> None:
        self.utils, self._lock = self, threading.Lock()
        self._threads: dict[Emulator, int] = {}
        self._previous: Any = None

    def attach(self, emulator: Emulator) -> None:
        with self._lock:
            if not self._threads:
                # Reading `active` would start a GPU's driver, and fails where there is none.
                self._previous = triton.runtime.driver._active
                triton.runtime.driver.set_active(self)
            self._threads[emulator] = threading.get_ident()

    def detach(self, emulator: Emulator) -> None:
        with self._lock:
            del self._threads[emulator]
            if not self._threads:
                triton.runtime.driver.set_active(self._previous)

    def _current(self) -> Emulator:
        """This thread's latest, or else any thread's."""
        with self._lock:
            own = [emulator for emulator, thread in self._threads.items() if thread == threading.get_ident()]
            return (own or list(self._threads))[-1]

    def get_current_device(self) -> str:
        """Triton keeps its compiled kernels by this key."""
        return self._current().arch.name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        arch = self._current().arch
        return GPUTarget("hip", arch.name, arch.warp_size)

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": ARCHITECTURES[device].shared_memory_bytes}

    def load_binary(self, *_: Any) -> tuple[None, None, int, int, int]:
        """With no module, Triton does not ask a later driver to unload one."""
        return None, None, 0, 0, _MOST_THREADS

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        assembly = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.amdgcn")).read_text()
        kernel = Kernel(assembly, source.signature, metadata.num_warps, metadata.shared)

        def launch(x: int, y: int, z: int, *rest: Any) -> None:
            _stream, _function, _packed_metadata, _metadata, _enter_hook, _exit_hook, *arguments = rest
            self._current().launch(kernel, (x, y, z), arguments)

        return launch


_DRIVER = _Driver()


def install(gpu: Gpu, *, twice: bool = True) -> Emulator:
    """Make this process's Triton launches run `gpu`'s machine code on CPU tensors from now on.

    With `twice`, each launch is repeated with other garbage in registers and LDS, and must store the same.
    """
    if not gpu.arch.is_amd:
        raise PluginError(f"the emulator runs gfx942 and gfx950 machine code, and cannot run {gpu.arch.name}'s")
    if triton.knobs.runtime.interpret:
        raise PluginError("the emulator runs compiled kernels, and TRITON_INTERPRET stops Triton from compiling")
    emulator = Emulator(gpu.arch, twice)
    _DRIVER.attach(emulator)
    return emulator


@contextmanager
def emulate(gpu: Gpu, *, twice: bool = True) -> Iterator[Emulator]:
    """Do what `install` does, until the block ends. Blocks may nest, and may overlap in several threads."""
    emulator = install(gpu, twice=twice)
    try:
        yield emulator
    finally:
        _DRIVER.detach(emulator)
