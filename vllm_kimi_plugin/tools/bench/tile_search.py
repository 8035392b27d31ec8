"""Search tile configs, one change at a time, and race the best against the peers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.kernels.config import SHORT_K, TOKEN_BUCKETS, Config, MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import STEP, LinearShape, MoEShape, Shape
from vllm_kimi_plugin.settings import TRITON_BACKENDS, Backend
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.profile import Measurement, fewest_exact_tokens, suits
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.precompile import precompile
from vllm_kimi_plugin.tuning.timing.problem import DTYPE, Batch, Problem
from vllm_kimi_plugin.tuning.timing.race import Contender, Timing, plugin_contender
from vllm_kimi_plugin.tuning.timing.turns import time_in_turns

_WORTHWHILE = 0.98
"""A change must save 2%, or the search would follow noise."""
_MOST_ROUNDS = 3
_MOST_SPLIT_TOKENS = 512
_SLOTS_WORTH_TRYING_UNSORTED = 128


def _beside(value: int, choices: Sequence[int]) -> list[Any]:
    return [
        *[choice for choice in choices if choice < value][-1:],
        *[choice for choice in choices if choice > value][:1],
    ]


def _tile_changes(tile: Tile, matrix: LinearShape, tokens: int, kernel: str, is_amd: bool) -> Iterator[Tile]:
    rows, columns = matrix.padded
    keeps_weights = kernel == "down" and tile.holds(columns)
    choices: dict[str, Sequence[Any]] = {
        "block_m": (16, 32, 64, 128, 256),
        "block_n": (32, 64, 128, 256) if is_amd else (64, 128, 256, 512),
        "num_warps": (1, 2, 4, 8) if is_amd else (4, 8, 16),
        # A ring takes the place of Triton's prefetching and unrolling. Unrolling all of a short K picks its kernel.
        "num_stages": () if tile.ring else range(1, 7),
        "unroll": range(1, 5) if not tile.ring or (kernel == "down" and columns <= SHORT_K) else (),
        "ring": (range(2) if keeps_weights else range(7)) if is_amd else (),
        "heights": range(1, 4) if kernel in ("gate_up", "down") and not keeps_weights else (),
        "split_k": range(1, min(16, columns // STEP) + 1) if tokens <= _MOST_SPLIT_TOKENS else (1,),
        "repeat": range(1, 17) if kernel == "down" else (),
    }
    for name, values in choices.items():
        fitting = [value for value in values if tile._replace(**{name: value}).fits(rows, columns)]
        for value in _beside(getattr(tile, name), fitting):
            changed = tile._replace(**{name: value})
            yield changed._replace(heights=min(changed.heights, changed.block_m.bit_length() - 4))
    if is_amd:
        yield tile._replace(stream=not tile.stream)
    else:
        yield tile._replace(max_registers=None if tile.max_registers else 128)
        # One program in place of two, or the reverse, leaves a thread's work as it is.
        for warps in _beside(tile.num_warps, choices["num_warps"]):
            yield tile._replace(block_n=tile.block_n * warps // tile.num_warps, num_warps=warps)
    if kernel == "down" and tile.repeat > 1:
        yield tile._replace(repeat=1)


def _changes(config: Config, shape: Shape, tokens: int, is_amd: bool) -> Iterator[Config]:
    if isinstance(shape, MoEShape):
        assert isinstance(config, MoEConfig)
        if config.unsorted or tokens * shape.top_k <= _SLOTS_WORTH_TRYING_UNSORTED:
            yield config._replace(unsorted=not config.unsorted)
        if not config.unsorted:
            yield config._replace(fused_sum=not config.fused_sum)
        for name in ("gate_up", "down"):
            kernel = "unsorted" if config.unsorted else name
            for tile in _tile_changes(getattr(config, name), getattr(shape, name), tokens, kernel, is_amd):
                yield config._replace(**{name: tile})  # type: ignore[arg-type]
    else:
        assert isinstance(config, Tile)
        yield from _tile_changes(config, shape, tokens, "linear", is_amd)


def neighbours(config: Config, shape: Shape, tokens: int, is_amd: bool) -> Iterator[Config]:
    return (one for one in _changes(config, shape, tokens, is_amd) if one != config and suits(one, shape, tokens))


def descend(start: Config, cost: Callable[[Config], float], around: Callable[[Config], Iterator[Config]]) -> Config:
    best = start
    for _ in range(_MOST_ROUNDS):
        challenger = min(around(best), key=cost)
        if not cost(challenger) < _WORTHWHILE * cost(best):
            break
        best = challenger
    return best


class _Search:
    """Looks for one reader's best configs."""

    def __init__(self, clock: Clock, problem: Problem, backend: str) -> None:
        self.clock, self.problem, self.layout = clock, problem, Layout(problem.format, backend, clock.gpu.arch)
        self.defaults = default_schedule(clock.gpu, self.layout, DTYPE, problem.shape)
        self.schedule = list(self.defaults)
        self.contender = plugin_contender(problem, clock.gpu, backend, self.schedule)
        self._failures: dict[Config, str | None] = {}

    def _failure(self, config: Config) -> str | None:
        """Why the start-up check would refuse it. That check reads every row, where the timing's reads a few."""
        if config not in self._failures:
            try:
                check_layer(self.layout, self.problem.shape, [config], DTYPE, self.problem.device)
                self._failures[config] = None
            except MismatchError as error:
                logger.warning("vllm-kimi: a config failed the start-up check, so please report this: %s", error)
                self._failures[config] = str(error)
        return self._failures[config]

    def best(self, batches: Sequence[Batch], previous: Config | None) -> tuple[Config, Timing]:
        """The fastest config that passes the start-up check. `previous` is a second place to start from."""
        clock, problem, tokens = self.clock, self.problem, len(batches[0].x)
        bucket, times = TOKEN_BUCKETS.index(tokens), dict[Config, float]()

        def time(config: Config) -> Timing:
            self.schedule[bucket] = config
            return self.contender.time(clock, problem, batches)

        def cost(config: Config) -> float:
            if config not in times:
                times[config] = time(config).us or math.inf
            return math.inf if self._failures.get(config) else times[config]

        def compiled(configs: Iterable[Config]) -> Iterator[Config]:
            # The fused sum rounds once for each expert.
            listed = [one for one in configs if self.layout.is_fp8 or not getattr(one, "fused_sum", False)]
            precompile(problem.shape, self.layout, [(config, tokens) for config in listed])
            return iter(listed)

        def around(config: Config) -> Iterator[Config]:
            return compiled(neighbours(config, problem.shape, tokens, clock.gpu.arch.is_amd))

        others = [previous] if previous and tokens <= _MOST_SPLIT_TOKENS else []
        starts = list(compiled([self.defaults[bucket], *others]))
        while True:
            best = descend(min(starts, key=cost), cost, around)
            # Once a winner has failed the check it costs infinitely much, and the search goes another way.
            if cost(best) == math.inf or not self._failure(best):
                break
        # Timed again, because the least of many noisy times flatters the winner.
        timing = time(best)
        if failure := timing.failure or self._failure(best):
            raise PluginError(f"no config works for {problem.shape} at {tokens} tokens: {failure}")
        return best, timing


class Tuner:
    def __init__(self, clock: Clock, problem: Problem, peers: Sequence[Contender]) -> None:
        self.clock, self.problem, self.peers = clock, problem, peers
        self._exact, self._fp8 = _Search(clock, problem, Backend.W4A16), _Search(clock, problem, Backend.W4A8)
        self.layout, self.schedule, self.ours = self._fp8.layout, self._fp8.schedule, self._fp8.contender

    def measure(self, tokens: int, previous: Config | None, previous_exact: Config | None = None) -> Measurement:
        """The last two are the configs of the measurement for half as many tokens.

        `adaptive` stays with the exact reader until FP8 is clearly faster, and does not go back to it.
        """
        clock, problem = self.clock, self.problem
        batches = problem.batches(tokens, "uniform", clock.rotation_bytes)
        contenders = [self._fp8.contender, *self.peers]
        config, timing = self._fp8.best(batches, previous)
        exact_config, first = None, {self._fp8.contender.name: timing}
        is_decode = tokens <= fewest_exact_tokens(problem.format.name, problem.shape)
        if is_decode or previous_exact or not previous:
            exact_config, first[Backend.W4A16] = self._exact.best(batches, previous_exact)
            contenders.append(self._exact.contender)
        first |= {one.name: one.time(clock, problem, batches) for one in self.peers}
        timings = time_in_turns(clock, contenders, batches, first)
        for name, timing in timings.items():
            if timing.failure and name in TRITON_BACKENDS:
                raise PluginError(f"{name} failed when it was timed again at {tokens} tokens: {timing.failure}")
            if timing.failure:
                logger.warning("vllm-kimi: %s is out of the race at %d tokens: %s", name, tokens, timing.failure)
        times = {name: one.us for name, one in timings.items() if one.us}
        fp8, exact = times[Backend.W4A8], times.pop(Backend.W4A16, math.inf)
        if is_decode or fp8 >= _WORTHWHILE * exact:
            return Measurement(config, {Backend.ADAPTIVE: exact, **times}, exact_config)
        return Measurement(config, {Backend.ADAPTIVE: fp8, **times})
