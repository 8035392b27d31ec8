"""Check a contender's result, then time it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.moe.layer import moe
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.schedule import launch_choice
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import Batch, Problem

Run = Callable[[Batch], Tensor]
WRONG_RESULT = "its result is"
"""How that failure begins."""


class Timing(NamedTuple):
    us: float | None = None
    error: float | None = None
    scratch_bytes: int | None = None
    failure: str | None = None

    @classmethod
    def failed(cls, error: Exception) -> "Timing":
        return cls(failure=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


@dataclass
class Contender:
    name: str
    load: Callable[[], Run]
    """Makes a copy of the layer."""
    allowed_error: float = 0.3
    """FP4 activations reach 0.2."""
    free_scratch: Callable[[], object] = lambda: None

    @cached_property
    def copies(self) -> list[Run]:
        return []

    def calls(self, batches: Sequence[Batch]) -> list[Callable[[], Tensor]]:
        """Once it has been timed."""
        return [partial(run, batch) for run, batch in zip(itertools.cycle(self.copies), batches)]

    def time(self, clock: Clock, problem: Problem, batches: Sequence[Batch]) -> Timing:
        # Experts rotate by their routes; a dense layer needs copies.
        wanted = len(batches) if isinstance(problem.shape, LinearShape) else 1
        try:
            self.copies += [self.load() for _ in range(wanted - len(self.copies))]
            calls = self.calls(batches)
            error = problem.error(batches[0], calls[0]())
            if error > self.allowed_error:
                return Timing(failure=f"{WRONG_RESULT} {error:.1%} off")
            self.free_scratch()
            scratch_bytes = clock.scratch_bytes(calls[0])
            return Timing(clock.microseconds(calls), error, scratch_bytes)
        except Exception as error:  # Compilers and other projects' kernels raise many kinds.
            return Timing.failed(error)


def plugin_contender(problem: Problem, gpu: Gpu, backend: str, schedule: Sequence[Any]) -> Contender:
    """Return the plugin's entry in a race. It reads `schedule` at each call, so a search may change that in place."""
    layout, shape = Layout(problem.format, backend, gpu.arch), problem.shape

    def load_experts() -> Run:
        assert isinstance(shape, MoEShape)
        w13, w2 = pack(problem.weights[0], layout, gated=True), pack(problem.weights[1], layout)

        def run(batch: Batch) -> Tensor:
            out, (reader, config) = torch.empty_like(batch.x), launch_choice(layout, schedule, len(batch.x))
            moe(out, batch.x, w13, w2, batch.weights, batch.ids, problem.expert_map, shape.activation, reader, config)
            return out

        return run

    def load_dense() -> Run:
        weight = pack(problem.weights[0][None], layout)

        def run(batch: Batch) -> Tensor:
            out = batch.x.new_empty(len(batch.x), shape[0])
            linear(out, batch.x, weight, *launch_choice(layout, schedule, len(batch.x)))
            return out

        return run

    return Contender(backend, load_experts if isinstance(shape, MoEShape) else load_dense, allowed_error=0.09)
