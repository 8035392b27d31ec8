"""Kernel launches, which can be recorded in place of running."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    recorded = _recorded.get()
    if recorded is None:
        kernel[grid](*args, **kwargs)
    else:
        recorded.append(Launch(kernel, grid, args, kwargs))


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """With meta tensors, this shows what a GPU would be given, at any size."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)
