"""Agreement among the ranks that share a layer, and on the self-checks among pipeline stages too."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from vllm.distributed import get_ep_group, get_tp_group, get_world_group

from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.state import state

_Value = TypeVar("_Value")


def _gather(group: Any, value: _Value) -> dict[int, _Value]:
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return dict(zip(group.ranks, values, strict=True))


class _Check(NamedTuple):
    arch: Architecture | None
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]


@dataclass
class Stages:
    """Stages build different layers, so none can wait for the others to reach a given one.

    They meet in rounds instead. Each rank brings the check that it needs next, or nothing once its model is built,
    and every rank runs all that were brought.
    """

    is_moe: bool
    results: dict[_Check, dict[int, Any]] = field(default_factory=dict)

    def meet(self, wanted: _Check | None) -> bool:
        """Run on every rank the checks that any rank wants, and return whether there were any."""
        checks = dict.fromkeys(filter(None, _gather(get_world_group(), wanted).values()))
        for check in checks:
            result = check.function(*check.arguments) if check.arch == Device.current.arch() else None
            self.results[check] = _gather(get_world_group(), result)
        return bool(checks)


@contextmanager
def stages_together(is_moe: bool) -> Iterator[None]:
    """Let pipeline stages share their self-checks. Every rank builds its part of the model within this block."""
    state.stages = stages = Stages(is_moe)
    try:
        yield
    finally:
        state.stages = None
    while stages.meet(None):
        pass


@dataclass(frozen=True)
class Ranks:
    """The ranks that share a layer, and so must agree on its kernel."""

    spans_data_parallel: bool = False

    def gather(self, value: _Value) -> dict[int, _Value]:
        """Return every rank's value, with the first rank's first."""
        # A replica that chose for itself could wait for a round, while another waits for it at their next experts.
        is_whole_stage = self.spans_data_parallel or (state.stages is not None and state.stages.is_moe)
        return _gather(get_ep_group() if is_whole_stage else get_tp_group(), value)

    def first(self, value: _Value) -> _Value:
        return next(iter(self.gather(value).values()))

    def check(self, function: Callable[..., _Value], *arguments: Hashable) -> dict[int, _Value]:
        """Return a function's result on these ranks and those of other stages. It must pickle, and not raise."""
        if state.stages is None:
            return self.gather(function(*arguments))
        wanted = _Check(Device.current.arch(), function, arguments)
        if wanted not in state.stages.results:
            state.stages.meet(wanted)
        return state.stages.results[wanted]
