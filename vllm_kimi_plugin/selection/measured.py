"""What a race of kernels says. docs/dev/selection.md has the thresholds."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from vllm_kimi_plugin.kernels.config import MOST_DECODE_TOKENS
from vllm_kimi_plugin.selection.memory import MEMORY_SHARE
from vllm_kimi_plugin.selection.request import DECODE, Deployment, Layer
from vllm_kimi_plugin.selection.stock import is_tuned
from vllm_kimi_plugin.settings import OWN_BACKENDS, Backend
from vllm_kimi_plugin.tuning.profile import REST_OF_A_LAYER, Times, fastest_first, is_contested, mean_times

_LEAST_SPEEDUP = 1.05
_MOST_SLOWDOWN = 1.10


class Verdict(NamedTuple):
    name: str
    accepted: bool
    reason: str


def _of_phase(times: Times, phase: str | None) -> Times:
    is_decode = phase == DECODE
    return {tokens: one for tokens, one in times.items() if not phase or (tokens <= MOST_DECODE_TOKENS) == is_decode}


def measurements(layer: Layer, deployment: Deployment) -> list[Times]:
    """`tune`'s, then a first start's, at the token counts that this server sees. Each has two contenders or more."""
    profile = deployment.profile
    # `tune` does not time w4a16, and lets AITER round activations.
    tuned = {} if deployment.is_exact else profile.tuned_times(layer.format, layer.shape)
    raced = profile.raced_times(layer.format, layer.shape, deployment.settings.precision)
    found = (_of_phase(times, deployment.phase) for times in (tuned, raced))
    return [times for times in found if is_contested(mean_times(times))]


def cache_cost(deployment: Deployment) -> float:
    """Return the share of the room for the KV cache that `fp8-compute`'s larger weights take."""
    room = deployment.memory_bytes * (deployment.memory_share or MEMORY_SHARE) - deployment.stored_bytes
    growth = (deployment.expanded_bytes or 0) - deployment.stored_bytes
    return max(growth, 0) / room if room > max(growth, 0) else 1.0


def _slowdown(name: str, other: str, times: Mapping[str, float]) -> float:
    """Of a whole model layer, at one token count."""
    return (times[name] + REST_OF_A_LAYER) / (times[other] + REST_OF_A_LAYER)


def _speedup(name: str, other: str, times: Times) -> float:
    means = mean_times(times)
    return means[other] / means[name]


def _against_vendor(name: str, vendor: str, times: Times) -> str | None:
    if (speedup := _speedup(name, vendor, times)) < _LEAST_SPEEDUP:
        return f"it is only {math.floor(100 * speedup) / 100:.2f} times as fast as {vendor}"
    slowdown, tokens = max((_slowdown(name, vendor, one), tokens) for tokens, one in times.items())
    if slowdown > _MOST_SLOWDOWN:
        return f"a model's layer is {slowdown - 1:.0%} slower than with {vendor} at {tokens} tokens"
    return None


def verdicts(times: Times, names: Collection[str], layer: Layer, deployment: Deployment) -> Iterator[Verdict]:
    """Yield a verdict on each of `names` that was timed, fastest first."""
    assert deployment.gpu is not None
    arch, order = deployment.gpu.arch, [name for name in fastest_first(times) if name in names]
    vendor = next((name for name in order if name not in OWN_BACKENDS and is_tuned(name, layer, arch)), None)
    objections = {name: _against_vendor(name, vendor, times) for name in order if vendor and name in OWN_BACKENDS}
    # What would run in its place.
    four_bit = next((name for name in order if name != Backend.FP8_COMPUTE and not objections.get(name)), None)
    figures = {}
    if Backend.FP8_COMPUTE in order and four_bit:
        speedup, cost = _speedup(Backend.FP8_COMPUTE, four_bit, times), cache_cost(deployment)
        both = f"{speedup:.2f} times as fast as {four_bit}, with {cost:.0%} less room for the KV cache"
        figures[Backend.FP8_COMPUTE.value] = both
        # A server that is short of cache does as much more as it has more of it.
        if speedup * (1 - cost) < 1 or objections.get(Backend.FP8_COMPUTE):
            causes = f"it is {both}", objections.get(Backend.FP8_COMPUTE)
            objections[Backend.FP8_COMPUTE] = "; ".join(filter(None, causes))

    where, passed_over = f"on this GPU{f' for {deployment.phase}' if deployment.phase else ''}", list[str]()
    for place, name in enumerate(order):
        if objection := objections.get(name):
            passed_over.append(f"not {name}: {objection}")
            yield Verdict(name, False, objection)
        elif passed_over:
            yield Verdict(name, True, "; ".join([f"measured {where}", *passed_over]))
        else:
            leads = (f"{_speedup(name, other, times):.2f} times as fast as {other}" for other in order[place + 1 :])
            lead = figures.get(name) or ", ".join(leads)
            yield Verdict(name, True, f"measured fastest {where}{lead and f': {lead}'}")
