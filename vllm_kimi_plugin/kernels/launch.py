"""Kernel launches, which can be recorded in place of running."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from triton import JITFunction
from triton.compiler import CompiledKernel

from vllm_kimi_plugin.kernels.assembly import without_race


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


@cache
def _loaded_without_race(compiled: CompiledKernel) -> CompiledKernel:
    # Asking a compiled kernel for its launcher loads it.
    return without_race(compiled, load=lambda variant: variant.run)


def _launch_hopper_gemm(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    compiled = kernel.run(*args, grid=grid, warmup=True, **kwargs)
    constants = [kwargs[name] for name in kernel.arg_names[len(args) :]]
    _loaded_without_race(compiled)[(*grid, 1, 1)[:3]](*args, *constants)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    recorded = _recorded.get()
    if recorded is not None:
        recorded.append(Launch(kernel, grid, args, kwargs))
    # Every GEMM takes `Layout.constants`. The interpreter's kernels are of another class.
    elif kwargs.get("AMD") is False and isinstance(kernel, JITFunction):
        _launch_hopper_gemm(kernel, grid, *args, **kwargs)
    else:
        kernel[grid](*args, **kwargs)


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """With meta tensors, this shows what a GPU would be given, at any size."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)
