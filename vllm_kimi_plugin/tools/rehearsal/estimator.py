"""Size a model by rehearsing each layout of it. Slow, but it takes any model that vLLM can build."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.tools.configs import longest_sequence, text_size
from vllm_kimi_plugin.tools.planner.fit import FEWEST_TOKENS, Fit, Serving
from vllm_kimi_plugin.tools.rehearsal.fixes import OUT_OF_MEMORY
from vllm_kimi_plugin.tools.rehearsal.process import Rehearse
from vllm_kimi_plugin.tools.rehearsal.report import Report


@dataclass
class RehearsedSizes:
    """Answers a search's questions about a model by rehearsing each layout once."""

    config: Mapping[str, Any]
    memory_bytes: int
    rehearse: Rehearse
    arguments_for: Callable[[Parallelism, Serving], Sequence[str]]
    serving: Serving
    """The user's."""
    _reports: dict[tuple[Parallelism, Serving], Report] = field(default_factory=dict, init=False)

    def report(self, layout: Parallelism, serving: Serving) -> Report:
        if (layout, serving) not in self._reports:
            self._reports[layout, serving] = self.rehearse(self.arguments_for(layout, serving))
        return self._reports[layout, serving]

    @property
    def alone(self) -> Report:
        """On one GPU. Even if it does not fit, this tells what the model is made of."""
        return self.report(Parallelism(), self.serving)

    def obstacle(self, layout: Parallelism) -> str | None:
        if (heads := text_size(self.config, "num_attention_heads")) % layout.tensor:
            return f"its {heads} attention heads do not divide by {layout.tensor}"
        if layout.expert and self.alone.layers and not any(layer["kind"] == "moe" for layer in self.alone.layers):
            return "the model has no experts"
        return None

    def widest_context(self, layout: Parallelism, serving: Serving) -> int:
        """Ranks can share out only a cache of which each would have a copy."""
        kv_heads = 1 if text_size(self.config, "kv_lora_rank") else text_size(self.config, "num_key_value_heads")
        return layout.tensor // kv_heads if kv_heads and layout.tensor % kv_heads == 0 else 1

    def fewest_gpus(self) -> float:
        return (self.alone.weight_bytes_per_gpu or 0) / self.memory_bytes

    def fit(self, parallelism: Parallelism, serving: Serving) -> Fit:
        report = self.report(parallelism, serving)
        weights, length = report.weight_bytes_per_gpu or 0, report.max_model_len or serving.max_model_len or 0
        needed = serving.max_model_len or min(FEWEST_TOKENS, longest_sequence(self.config))
        sequences = serving.max_num_seqs or min(serving.sequences, report.max_sequences or serving.sequences)
        why_not = " ".join(report.error.split()) if report.error else None
        if report.starts and length < needed:
            why_not = f"the KV cache holds a request of {length:,} tokens, not {needed:,}"
        tokens, concurrency = report.kv_cache_tokens or 0, report.max_concurrency or 0
        return Fit(
            parallelism, not why_not, weights, weights, tokens, report.block_size, length, concurrency, sequences,
            why_not, is_refused=not report.starts and not re.search(OUT_OF_MEMORY, str(report.error)),
        )  # fmt: skip
