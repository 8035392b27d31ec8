"""What the user asks `plan`."""

from typing import NamedTuple


class Question(NamedTuple):
    """Each field is the option of `vllm-kimi plan` with the same name. None leaves the choice to the planner."""

    model: str
    gpu: str | None
    gpus: int | None
    users: int | None
    backend: str | None
    speculative: bool
    fp8_dense: bool
    no_aiter: bool
    dtype: str
    tensor_parallel_size: int | None
    enable_expert_parallel: bool
    data_parallel_size: int | None
    decode_context_parallel_size: int | None
    kv_cache_dtype: str | None
    max_model_len: int | None
    max_num_batched_tokens: int | None
    max_num_seqs: int | None
    gpu_memory_utilization: float | None
