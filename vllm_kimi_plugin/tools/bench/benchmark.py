"""Time the plugin's kernels beside their peers."""

import itertools
import statistics
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.settings import Backend
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.profile import Profile
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import DTYPE, Batch, Problem
from vllm_kimi_plugin.tuning.timing.race import Contender, Timing, plugin_contender
from vllm_kimi_plugin.tuning.timing.turns import NoisyError, time_in_turns

Peers = Callable[[Problem], list[Contender]]
"""Stock's default comes first."""
OUT_OF_TIME = "the time limit had passed"


def _contender(clock: Clock, problem: Problem, profile: Profile, backend: str) -> Contender:
    """With the configs that a server would use."""
    schedule = default_schedule(clock.gpu, Layout(problem.format, backend, clock.gpu.arch), DTYPE, problem.shape)
    if backend != Backend.W4A16:
        schedule = profile.schedule(problem.format.name, problem.shape, schedule)
    return plugin_contender(problem, clock.gpu, backend, schedule)


def benchmark(
    clock: Clock,
    layers: Sequence[tuple[str, str]],
    token_counts: Sequence[int],
    routings: Sequence[str],
    peers_of: Peers,
    profile: Profile,
    *,
    done: Container[tuple[str, str, str, int]] = (),
    out_of_time: Callable[[], bool] = lambda: False,
    with_w4a16: bool = False,
    with_adaptive: bool = False,
) -> Iterator[dict[str, Any]]:
    """One row for each case. `layers` holds names of workloads and of formats.

    `done` holds the workload, format, routing and tokens of cases to leave out. Once `out_of_time`, no further
    case or peer is started.
    """
    floor, late = Floor(clock), Timing(failure=OUT_OF_TIME)
    beside = [Backend.W4A16] * with_w4a16 + [Backend.ADAPTIVE] * with_adaptive
    for workload, name in layers:
        problem = Problem(KERNEL_FORMATS[name], WORKLOADS[workload], clock.device)
        ours = _contender(clock, problem, profile, Backend.W4A8)
        peers, is_moe = peers_of(problem), isinstance(problem.shape, MoEShape)
        stock = peers[0].name if peers else None
        peers = [*peers, *(_contender(clock, problem, profile, backend) for backend in beside)]
        for routing, tokens in itertools.product(routings if is_moe else routings[:1], token_counts):
            if (workload, name, routing, tokens) in done:
                continue
            batches = problem.batches(tokens, routing, clock.rotation_bytes)
            first = {ours.name: ours.time(clock, problem, batches)}
            first |= {peer.name: late if out_of_time() else peer.time(clock, problem, batches) for peer in peers}
            try:
                others = time_in_turns(clock, [ours, *peers], batches, first, out_of_time)
            except NoisyError as error:
                logger.warning("vllm-kimi: left out a case of %s, which --resume tries again: %s", workload, error)
                if out_of_time():
                    return
                continue
            timing = others.pop(ours.name)
            stock_us = others[stock].us if stock else None
            yield {
                "gpu": clock.name,
                "model": workload,
                "format": name,
                "routing": routing,
                "tokens": tokens,
                **timing._asdict(),
                "floor_us": floor.overall(problem, batches),
                "bandwidth_share": timing.us and floor.memory(problem, batches) / timing.us,
                "stock": stock,
                "stock_us": stock_us,
                "speedup": timing.us and stock_us and stock_us / timing.us,
                "peers": {peer: other._asdict() for peer, other in others.items()},
            }
            if out_of_time():
                return


class Floor:
    """The time below which no kernel can go, from this GPU's measured rates."""

    def __init__(self, clock: Clock) -> None:
        self.bandwidth = clock.bytes_per_microsecond()
        self.rate = clock.fp8_operations_per_microsecond()

    def memory(self, problem: Problem, batches: Sequence[Batch]) -> float:
        return statistics.mean(map(problem.least_bytes, batches)) / self.bandwidth

    def overall(self, problem: Problem, batches: Sequence[Batch]) -> float:
        return max(self.memory(problem, batches), statistics.mean(map(problem.operations, batches)) / self.rate)
