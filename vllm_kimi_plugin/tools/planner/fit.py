"""The options that bear on the KV cache, and what a model needs and gets on one layout of GPUs."""

from typing import NamedTuple

from vllm_kimi_plugin.models.parts import Parallelism

RESERVED_BYTES = 4 * 2**30
"""An allowance on each GPU for activations, graphs and communication."""
FEWEST_TOKENS = 8192
"""A model fits if its cache holds one sequence of this length, unless another is asked for."""
MOST_GPUS = 64
DEFAULT_SEQUENCES = 1024
"""vLLM's `--max-num-seqs` on all these GPUs."""


class Serving(NamedTuple):
    """The options of `vllm serve` that bear on the KV cache. None is vLLM's default."""

    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_dtype: str | None = None

    def options(self) -> list[str]:
        given = ((name, value) for name, value in self._asdict().items() if value not in (None, "auto"))
        return [f"--{name.replace('_', '-')}={value}" for name, value in given]

    @property
    def sequences(self) -> int:
        return self.max_num_seqs or min(DEFAULT_SEQUENCES, self.max_num_batched_tokens or DEFAULT_SEQUENCES)


class Fit(NamedTuple):
    """What a model takes on one layout, and how many requests are left room."""

    parallelism: Parallelism
    fits: bool
    weight_bytes: int
    peak_bytes: int
    """This and the last are those of the fullest GPU."""
    cache_tokens: int
    """This and the rest are those of one engine. Data parallelism has several."""
    block_size: int | None = None
    max_model_len: int = 0
    concurrency: float = 0
    """How many requests of that length the cache holds."""
    sequences: int = 0
    """What `--max-num-seqs` should be."""
    why_not: str | None = None
    is_refused: bool = False
    """No memory would help."""

    @property
    def users(self) -> int:
        """How many requests of the full length all its engines can run at once."""
        return self.parallelism.data * min(int(self.concurrency), self.sequences) if self.fits else 0
