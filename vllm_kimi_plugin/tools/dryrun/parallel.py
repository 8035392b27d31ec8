"""What data parallelism and EPLB need, and vLLM has only for GPUs. Its own code still dispatches and moves experts."""

from typing import Any

import torch
from torch import Tensor


def _all_gatherv(group: Any, tensors: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None) -> Any:
    if isinstance(tensors, list):
        return [_all_gatherv(group, tensor, dim, sizes) for tensor in tensors]
    parts: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(parts, tensors.clone(), group=group.cpu_group)
    return torch.cat(parts, dim)


def _reduce_scatterv(group: Any, tensor: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
    total: Tensor = group.all_reduce(tensor.clone())
    return (total.split(sizes, dim) if sizes else total.chunk(group.world_size, dim))[group.rank_in_group]


def _to_physical(
    topk_ids: Tensor,
    expert_load_view: Tensor,
    logical_to_physical_map: Tensor,
    logical_replica_count: Tensor,
    record_enabled: Tensor,
    num_unpadded_tokens: Tensor,
) -> Tensor:
    """Tokens take turns among an expert's replicas."""
    tokens, logical = torch.arange(len(topk_ids))[:, None], topk_ids.long().clamp(min=0)
    physical = logical_to_physical_map[logical, tokens % logical_replica_count[logical]].masked_fill(topk_ids < 0, -1)
    counted = physical[(physical >= 0) & (tokens < num_unpadded_tokens) & record_enabled.bool()]
    expert_load_view += counted.bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


REPLACEMENTS: dict[str, dict[str, Any]] = {
    "vllm.distributed.device_communicators.cpu_communicator": {
        "CpuCommunicator.all_gatherv": _all_gatherv, "CpuCommunicator.reduce_scatterv": _reduce_scatterv,
    },
    # Off a GPU vLLM keeps the logical ids, which are wrong once an expert has moved.
    "vllm.model_executor.layers.fused_moe.router.base_router": {"eplb_map_to_physical_and_record": _to_physical},
    "vllm.platforms.cpu": {"CpuPlatform.supports_eplb": staticmethod(lambda: True)},
    # EPLB logs how long it took.
    "vllm.v1.worker.cpu.shm": {"_EventPlaceholder.elapsed_time": lambda *_events: 0.0},
}  # fmt: skip
