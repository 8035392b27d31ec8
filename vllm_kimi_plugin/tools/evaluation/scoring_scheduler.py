"""The scheduler of `vllm-kimi eval`, which feeds known tokens to a model in the batches of a prefill and a decode."""

import copy
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_kimi_plugin.tools.evaluation.windows import ANSWER_BATCH, FIRST_BATCH


class ScoringScheduler(Scheduler):
    """Runs one request at a time: first as many tokens as the request names, then the rest in decode-sized batches.

    To the model runner that is a chunked prefill, so it needs no prefix cache.
    """

    scheduler_config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM turns chunks off for MLA on a CPU, which can compute them all the same.
        self.scheduler_config = copy.copy(self.scheduler_config)
        self.scheduler_config.enable_chunked_prefill = True
        # It would share a long prompt out between pipeline stages, in several batches.
        self.pp_microbatch_cap = None
        self._scored: Any = None

    def add_request(self, request: Any) -> None:
        self._scored = request
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if request := self._scored:
            first_batch = request.sampling_params.extra_args[FIRST_BATCH]
            self.max_num_scheduled_tokens = ANSWER_BATCH if request.num_computed_tokens else first_batch
        return super().schedule(*args, **kwargs)
