"""What the user wants of a fleet: how many users, which requests, and at what speed."""

from argparse import Namespace
from math import ceil
from typing import Any, NamedTuple

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.tools.planner.fit import Fit, Serving
from vllm_kimi_plugin.tools.planner.roofline import Workload
from vllm_kimi_plugin.tools.planner.sources import Source

CHAT = Workload(1024, 256)
USUAL_CONCURRENCY = 64
_LONGEST_ANSWER = 1024
NO_SPEED = "Speed is modelled only for the models that plan sizes from their config, and for the GPUs that --gpu names."


def slow_kernel(kernel: str) -> str:
    """Say why the estimate does not hold for this kernel of vLLM's."""
    return f"the experts would run on vLLM's {kernel} kernel, but the estimate is for tuned ones, 2 to 17 times as fast"


def _filling(length: int) -> Workload:
    output = max(1, min(_LONGEST_ANSWER, length // 8))
    return Workload(max(1, length - output), output)


class Demand(NamedTuple):
    """The load that a plan is for."""

    workload: Workload
    users: int | None
    """In the whole fleet, if the question is how large that must be."""
    concurrency: int | None
    """On one replica."""
    tokens_per_second: float | None

    @classmethod
    def of(cls, question: Namespace, longest: int) -> tuple["Demand", int | None]:
        """Return it with the `--max-model-len` to plan for. `longest` is the model's, or 0 if that is not known."""
        users, concurrency, speed = question.users, question.max_concurrency, question.min_tokens_per_second
        given = {name: value for name in Workload._fields if (value := getattr(question, name))}
        length, workload = question.max_model_len, CHAT._replace(**given)
        limit = length or longest
        if given and limit and workload.length > limit:
            whose = "--max-model-len" if length else "this model's"
            sizes = "{cached_len} cached, {input_len} input and {output_len} output tokens".format(**workload._asdict())
            raise PluginError(f"a request of {sizes} is longer than {whose} {limit}")
        # Without lengths, the users fill their contexts. A speed for a model's longest would be of no use to anyone.
        is_full = users and not given and (length or not speed)
        if is_full and not limit:
            raise PluginError("--users needs --max-model-len, since the config has no max_position_embeddings")
        if not given and limit and (is_full or limit < workload.length):
            workload = _filling(limit)
        if speed and not users:
            users, concurrency = concurrency or 1, None
        return cls(workload, users, concurrency, speed), length or (users and workload.length)

    def fast_users(self, source: Source, layout: Parallelism, serving: Serving) -> int:
        """Return how many users of one replica would each get the speed, if its KV cache had room for them."""
        assert self.users
        assert self.tokens_per_second
        if not (replica := source.replica(layout, serving, self.workload)):
            raise PluginError(f"--min-tokens-per-second cannot be used here. {NO_SPEED}")
        if replica.generic_kernel:
            return 0
        return replica._replace(capacity=self.users).most_users(self.tokens_per_second, self.users)

    def speed(self, source: Source, fit: Fit, serving: Serving, replicas: int | None = None) -> dict[str, Any] | None:
        """Return the speed of one replica, alone or as one of so many. None if it does not fit or is not modelled."""
        is_servable = fit.fits and self.workload.length <= max(fit.max_model_len, 2)
        if not (replica := source.replica(fit.parallelism, serving, self.workload) if is_servable else None):
            return None
        if self.users and replicas:
            return replica.report(ceil(self.users / replicas))
        return replica.report(self.concurrency or min(USUAL_CONCURRENCY, replica.capacity))
