"""Time contenders in turns until the GPU's speed has settled, so that its drift falls on all alike."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import Batch
from vllm_kimi_plugin.tuning.timing.race import Contender, Timing

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 12
_MOST_SPREAD = 1.1
_FAR_BEHIND = 1.25


class BusyError(PluginError):
    """Something else uses the GPU, so its times would mislead."""


class NoisyError(BusyError):
    """The times did not settle. That says nothing about a later try, so it must not be remembered."""


def _is_settled(samples: Sequence[float]) -> bool:
    return len(samples) >= _FEWEST_ROUNDS and max(samples[-2:]) <= _MOST_SPREAD * min(samples[-2:])


def _is_far_behind(name: str, samples: Mapping[str, Sequence[float]]) -> bool:
    return min(samples[name]) > _FAR_BEHIND * min(map(max, samples.values()))


def time_in_turns(
    clock: Clock, contenders: Sequence[Contender], batches: Sequence[Batch], first: Mapping[str, Timing],
    out_of_time: Callable[[], bool] = lambda: False,
) -> dict[str, Timing]:  # fmt: skip
    """Return `first`, which has each contender's `time`, with settled times for those that ran.

    Rounds go on until every contender's last two samples agree. Its time is then the median of its last three, so the
    earlier rounds only warm the GPU up. A contender that raises in a round gets that failure in place of a time.
    """
    timings, by_name = dict(first), {one.name: one for one in contenders}
    samples = {name: [timing.us] for name, timing in first.items() if timing.us}
    for rounds in count(1):
        unsettled = [name for name, times in samples.items() if not _is_settled(times)]
        is_last = rounds == _MOST_ROUNDS or (rounds >= _FEWEST_ROUNDS and out_of_time())
        if is_last and (close := [name for name in unsettled if not _is_far_behind(name, samples)]):
            raise NoisyError(
                f"the GPU's speed does not settle: {close[0]} took from {min(samples[close[0]]):.0f} to "
                f"{max(samples[close[0]]):.0f} microseconds at {len(batches[0].x)} tokens"
            )
        if is_last or not unsettled:
            break
        for name in list(samples):
            try:
                samples[name].append(clock.microseconds(by_name[name].calls(batches)))
            except Exception as error:  # Compilers and other projects' kernels raise many kinds.
                timings[name] = Timing.failed(error)
                del samples[name]
    return timings | {name: first[name]._replace(us=statistics.median(times[-3:])) for name, times in samples.items()}
