"""Run the plugin's kernels on the emulator from a process that interprets Triton.

A process either interprets or compiles, and vLLM's own kernels need the interpreter. So ours are
sent to a child, with the memory that they are given.
"""

import os
import pickle
import sys
import threading
import traceback
from functools import cache, wraps
from importlib import import_module
from subprocess import PIPE
from types import ModuleType
from typing import IO, Any

import torch

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.processes import python, start
from vllm_kimi_plugin.settings import read_settings


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Sender(pickle.Pickler):
    """Sends tensors as views of whole storages, so that they share memory and alignment as they do here."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(pipe)
        self.memory: dict[int, torch.Tensor] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        storage = value.untyped_storage()
        address, content = storage.data_ptr(), None
        if address not in self.memory:
            self.memory[address] = _as_bytes(storage)
            content = self.memory[address].numpy()
        return address, content, value.dtype, value.storage_offset(), value.shape, value.stride()


class _Receiver(pickle.Unpickler):
    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(pipe)
        self.memory: dict[int, torch.Tensor] = {}

    def persistent_load(self, view: Any) -> torch.Tensor:
        address, content, dtype, *geometry = view
        if content is not None:
            self.memory[address] = torch.tensor(content)
        return torch.empty(0, dtype=dtype).set_(self.memory[address].untyped_storage(), *geometry)


class _Child:
    """The process that compiles and emulates. It ends when this one does, because its input closes."""

    def __init__(self, gpu: str) -> None:
        self._process: Any = start(python(__name__, gpu), {"TRITON_INTERPRET": "0"}, stdin=PIPE, stdout=PIPE)
        self._lock = threading.Lock()
        logger.info("vllm-kimi: the plugin's kernels run as %s machine code on our emulator", NAMED_GPUS[gpu].arch.name)

    def launch(self, function: Any, grid: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._lock:
            sender = _Sender(self._process.stdin)
            try:
                sender.dump((function.__module__, function.__name__, grid, args, kwargs))
                self._process.stdin.flush()
                failure, memory = pickle.load(self._process.stdout)
            except (BrokenPipeError, EOFError) as error:
                raise PluginError(f"the emulator's process ended with status {self._process.wait()}") from error
        if failure:
            raise RuntimeError(f"{function.__name__} failed on the emulator: {failure}")
        for address, content in memory.items():
            sender.memory[address].numpy()[:] = content


@cache
def _child(gpu: str, _parent: int) -> _Child:
    """A forked worker must not share its parent's."""
    return _Child(gpu)


def redirect_launches(interpreter: ModuleType) -> None:
    """From now on, wherever the settings name the emulator."""
    interpret = interpreter.InterpretedFunction.run

    @wraps(interpret)
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if kernel.fn.__module__.startswith("vllm_kimi_plugin.kernels."):
            settings = read_settings()
            if settings.dry_run and settings.dry_run_kernels == "emulator":
                return _child(settings.dry_run, os.getpid()).launch(kernel.fn, grid, args, kwargs)
        return interpret(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    interpreter.InterpretedFunction.run = run


def _serve(gpu: str) -> None:
    from vllm_kimi_plugin.tools.emulator import install

    # The compiler may print.
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    install(NAMED_GPUS[gpu], twice=False)
    while requests.peek(1):
        receiver, failure = _Receiver(requests), None
        module, name, grid, args, kwargs = receiver.load()
        try:
            getattr(import_module(module), name)[grid](*args, **kwargs)
        except Exception as error:  # The parent raises it.
            traceback.print_exc()
            failure = f"{type(error).__name__}: {error}"
        pickle.dump((failure, {address: memory.numpy() for address, memory in receiver.memory.items()}), replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
