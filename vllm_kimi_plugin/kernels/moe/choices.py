"""The router's choices as they came, for batches too small to be worth sorting."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.kernels.moe.routing import load_indices


class Choices(NamedTuple):
    ids_ptr: Tensor
    """The ids as int32 words, so that their dtype compiles no other GEMM."""
    expert_map_ptr: Tensor | None
    id_words: int
    global_experts: int
    local_experts: int

    @classmethod
    def of(cls, topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> "Choices":
        ids = (topk_ids if topk_ids.dtype == torch.int32 else topk_ids.long()).contiguous().view(-1)
        expert_map = None if expert_map is None else expert_map.contiguous()
        global_experts = experts if expert_map is None else len(expert_map)
        return cls(ids.view(torch.int32), expert_map, ids.element_size() // 4, global_experts, experts)

    @property
    def slot_count(self) -> int:
        return len(self.ids_ptr) // self.id_words


CHOICE_ARGUMENTS = list(Choices._fields)


@triton.jit
def chosen_expert(
    slots: tl.tensor, ids_ptr: tl.tensor, expert_map_ptr: tl.tensor, id_words: tl.tensor, global_experts: tl.tensor,
    local_experts: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the local expert of one slot or of several, or -1."""
    low, high = tl.load(ids_ptr + slots * id_words), tl.load(ids_ptr + (slots + 1) * id_words - 1)
    named = (low >= 0) & (low < global_experts) & (high * (id_words - 1) == 0)
    if expert_map_ptr is None:
        return tl.where(named, low, -1)
    else:
        return load_indices(expert_map_ptr + low, named, local_experts)
