"""Time contenders in turns until the GPU's speed has settled, so that its drift falls on all alike."""

import statistics
from collections.abc import Mapping, Sequence

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import Batch
from vllm_kimi_plugin.tuning.timing.race import Contender, Timing

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 12
_MOST_SPREAD = 1.1


class BusyError(PluginError):
    """Something else uses the GPU, so its times would mislead."""


class NoisyError(BusyError):
    """The times did not settle. That says nothing about a later try, so it must not be remembered."""


def _is_settled(samples: Sequence[float]) -> bool:
    return len(samples) >= _FEWEST_ROUNDS and max(samples[-2:]) <= _MOST_SPREAD * min(samples[-2:])


def time_in_turns(
    clock: Clock, contenders: Sequence[Contender], batches: Sequence[Batch], first: Mapping[str, Timing]
) -> dict[str, Timing]:
    """Return `first`, which has each contender's `time`, with settled times for those that ran.

    Rounds go on until every contender's last two samples agree. Its time is then the median of its last three, so the
    earlier rounds only warm the GPU up.
    """
    running = [one for one in contenders if first[one.name].us]
    samples = {name: [timing.us] for name, timing in first.items() if timing.us}
    while unsettled := [name for name, times in samples.items() if not _is_settled(times)]:
        if len(times := samples[unsettled[0]]) == _MOST_ROUNDS:
            raise NoisyError(
                f"the GPU's speed does not settle: {unsettled[0]} took from {min(times):.0f} to {max(times):.0f} "
                f"microseconds at {len(batches[0].x)} tokens"
            )
        for one in running:
            samples[one.name].append(clock.microseconds(one.calls(batches)))
    settled = {name: first[name]._replace(us=statistics.median(times[-3:])) for name, times in samples.items()}
    return {**first, **settled}
