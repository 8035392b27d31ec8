"""Changes to vLLM's objects that are taken back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def pinned_variable(name: str, value: Any) -> Iterator[None]:
    """Have `vllm.envs` give this value. The environment would not do, since a worker freezes it once it has started."""
    from vllm import envs

    is_outermost = name not in vars(envs)
    vars(envs).setdefault(name, value)
    try:
        yield
    finally:
        if is_outermost:
            delattr(envs, name)


def undoer(module: Any) -> Callable[[], None]:
    """Call the result once, to return a layer and its MoE config to what they hold now."""
    owners = [module, *filter(None, [getattr(module, "moe_config", None)])]
    # A module's parameters and buffers are in dictionaries of their own.
    states = [
        {name: copy.copy(value) if isinstance(value, dict | set) else value for name, value in vars(owner).items()}
        for owner in owners
    ]

    def undo() -> None:
        for owner, state in zip(owners, states, strict=True):
            vars(owner).clear()
            vars(owner).update(state)

    return undo
