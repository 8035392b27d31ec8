"""The short race of a first start: a few token counts, and no search."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.kernels.config import config_for
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.schedule import reader_for
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.profile import Times
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.precompile import precompile
from vllm_kimi_plugin.tuning.timing.problem import DTYPE, Problem
from vllm_kimi_plugin.tuning.timing.race import WRONG_RESULT, Contender, plugin_contender
from vllm_kimi_plugin.tuning.timing.turns import BusyError, time_in_turns

TOKEN_COUNTS = (1, 16, 128, 1024, 8192)
_MOST_HELD = 0.1
"""This process's own context and libraries count among it."""


def check_idle(clock: Clock) -> None:
    if (share := clock.share_held_by_others()) > _MOST_HELD:
        raise BusyError(f"the GPU is busy: other processes hold {share:.0%} of its memory")


def race(
    clock: Clock, problem: Problem, backend: str, peers: Sequence[Contender], default: str
) -> tuple[Times, dict[str, str]]:
    """Return the times, and the peers that could not run, with why.

    Raises for a wrong result, if what is left decides nothing, or if the times do not settle.
    """
    layout = Layout(problem.format, backend, clock.gpu.arch)
    schedule = default_schedule(clock.gpu, layout, DTYPE, problem.shape)
    for (reader, configs), counts in groupby(TOKEN_COUNTS, partial(reader_for, layout, schedule)):
        precompile(problem.shape, reader, [(config_for(configs, tokens), tokens) for tokens in counts])
    running = {one.name: one for one in (plugin_contender(problem, clock.gpu, backend, schedule), *peers)}
    times, left_out = Times(), dict[str, str]()
    for tokens in TOKEN_COUNTS:
        batches = problem.batches(tokens, "uniform", clock.rotation_bytes)
        first = {name: contender.time(clock, problem, batches) for name, contender in running.items()}
        times[tokens] = {}
        for name, timing in time_in_turns(clock, list(running.values()), batches, first).items():
            if timing.us:
                times[tokens][name] = timing.us
                continue
            left_out[name] = f"{name} failed at {tokens} tokens: {timing.failure}"
            del running[name]
            if name in (backend, default) or str(timing.failure).startswith(WRONG_RESULT) or len(running) < 2:
                raise PluginError(left_out[name])
    check_idle(clock)
    return {tokens: {name: one[name] for name in running} for tokens, one in times.items()}, left_out
