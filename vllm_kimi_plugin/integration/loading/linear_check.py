"""Run one loaded linear layer of each shape against the reference, on its own weights."""

from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.loading.parameters import packed_weight
from vllm_kimi_plugin.integration.loading.spot_check import largest_batch, stop_on_mismatch
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.selfcheck.trial import random_tokens, try_linear
from vllm_kimi_plugin.kernels.shapes import LinearShape


class LinearCheck:
    """Runs the first layer of each linear kernel against the reference, once its weights have loaded."""

    def __init__(self, method: Any, module: Any) -> None:
        self.method, self.module, self.largest_batch = method, module, largest_batch()
        if isinstance(module, ParallelLMHead):
            # A whole batch's logits would take gigabytes, and a step needs only each request's.
            self.largest_batch = get_current_vllm_config().scheduler_config.max_num_seqs
        kernel = getattr(method, "kernel", None)
        # A model's layers of one shape and format share their kernel object.
        self.is_due = isinstance(kernel, LinearKernel) and id(kernel) not in state.checked_kernels
        if self.is_due:
            state.checked_kernels[id(kernel)] = kernel
        self.is_chosen = self.is_due

    def again(self) -> None:
        """Check the next update too, but only with small batches, since the KV cache has taken the memory."""
        self.is_due = self.is_chosen
        self.largest_batch = min(self.largest_batch, max(Device.current.checked_token_counts))

    def keep_weight(self) -> None:
        """Before it is repacked."""
        if self.is_due:
            dialect = self.method.dialect.loaded
            tensors = {name: getattr(self.module, name).data for name in dialect.needed}
            self.weight = read_weight(dialect, tensors, self.method.part_rows)

    def run(self) -> None:
        if not self.is_due:
            return
        self.is_due, kernel, weight = False, self.method.kernel, self.weight
        del self.weight
        dtype, shape = self.module.params_dtype, LinearShape(weight.rows, weight.columns)
        generator = torch.Generator(weight.codes.device).manual_seed(0)
        run = partial(kernel, weight=packed_weight(self.module))
        counts = Device.current.variant_token_counts(kernel, shape, dtype, self.largest_batch)
        with stop_on_mismatch(self.module.prefix):
            for tokens in counts:
                x = random_tokens(tokens, shape.inputs, generator).to(dtype)
                try_linear(run, kernel.reference_for(tokens), x, weight)
        logger.debug("vllm-kimi: %s passed its check at %s tokens", self.module.prefix, counts)
