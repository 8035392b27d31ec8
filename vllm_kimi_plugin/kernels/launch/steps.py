"""Kernel launches and memsets, which can be recorded in place of running."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel

from vllm_kimi_plugin.kernels.hopper.assembly import without_race


@cache
def _loaded_without_race(compiled: CompiledKernel) -> CompiledKernel:
    # Asking a compiled kernel for its launcher loads it.
    return without_race(compiled, load=lambda variant: variant.run)


class Launch(NamedTuple):
    """One launch of a Triton kernel, with its arguments."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def is_interpreted(self) -> bool:
        return not isinstance(self.kernel, JITFunction)

    @property
    def is_hopper_gemm(self) -> bool:
        """Say whether this is one of the plugin's GEMMs for sm90, which all take a `GemmConstants` as `C`."""
        return "C" in self.kwargs and not self.kwargs["C"].AMD

    @property
    def full_grid(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]

    def arguments(self) -> list[Any]:
        """Return the arguments as a compiled kernel takes them: all in order, constants too."""
        named = self.kernel.params[len(self.args) :]
        return [*self.args, *(self.kwargs.get(one.name, one.default) for one in named)]

    def compiled(self) -> CompiledKernel:
        """Return the code that serves this launch on the current device. Meta tensors will do."""
        compiled = self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.kwargs)
        return _loaded_without_race(compiled) if compiled.metadata.target.backend == "cuda" else compiled

    def run(self) -> None:
        if self.is_interpreted:
            self.kernel[self.grid](*self.args, **self.kwargs)
        else:
            self.compiled()[self.full_grid](*self.arguments())


class Call(NamedTuple):
    """A step that torch runs, such as a memset."""

    function: Callable[..., object]
    args: tuple[Any, ...]

    def run(self) -> None:
        self.function(*self.args)


class Offer(NamedTuple):
    """Shows tensors to a check, which reads them after the last step. It is no work for the device."""

    function: Callable[..., object]
    args: tuple[Any, ...]
    is_wanted: Callable[[], bool]

    def run(self) -> None:
        if self.is_wanted():
            self.function(*self.args)


Step = Launch | Call | Offer

_recorder: ContextVar[tuple[list[Any], Any] | None] = ContextVar("recorder", default=None)
"""The list of steps, and the kind that it keeps."""


def is_recording() -> bool:
    return _recorder.get() is not None


def submit(step: Step) -> None:
    recorder = _recorder.get()
    if recorder is None:
        step.run()
    elif isinstance(step, recorder[1]):
        recorder[0].append(step)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    submit(Launch(kernel, grid, args, kwargs))


def zero(tensor: Tensor) -> Tensor:
    submit(Call(Tensor.zero_, (tensor,)))
    return tensor


@contextmanager
def _record(kind: Any) -> Iterator[list[Any]]:
    steps: list[Any] = []
    token = _recorder.set((steps, kind))
    try:
        yield steps
    finally:
        _recorder.reset(token)


def record_launches() -> AbstractContextManager[list[Launch]]:
    """Record launches in place of running them. With meta tensors, this shows what a GPU would get, at any size."""
    return _record(Launch)


def record_steps() -> AbstractContextManager[list[Step]]:
    """Record as `record_launches` does, with the steps in between."""
    return _record(Step)
