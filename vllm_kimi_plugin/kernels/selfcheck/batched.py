"""One call in the batched format, with every token's result held to the reference."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.selfcheck.trial import ExpertSample


def _counts(experts: int, most: int, total: int) -> list[int]:
    """The last expert gets the most, and each before it a third of the next one's. So tiles of every height run."""
    counts: list[int] = []
    for index in range(experts):
        counts.append(min(most // 3**index, total - sum(counts)))
    return counts[::-1]


def try_batched(
    kernel: MoEKernel,
    packed: Sequence[PackedWeight],
    experts: ExpertSample,
    places: list[int],
    buffer: Tensor,
    tokens: int,
    top_k: int,
    generator: torch.Generator,
) -> float:
    """Return the largest error, or raise. `places` are the sample's local ids, in rising order.

    The tokens are dispatched to `buffer`, [local experts, capacity, width], with NaN in the rest of it.
    """
    (w13, w2), (local_experts, capacity, width), columns = packed, buffer.shape, experts.w13.columns
    counts = torch.zeros(local_experts, dtype=torch.int32, device=buffer.device)
    counts[places] = sizes = counts.new_tensor(_counts(len(places), min(tokens, capacity), tokens * top_k))
    where = (torch.arange(capacity, device=buffer.device) < counts[:, None]).nonzero(as_tuple=True)

    def run(x: Tensor, *_routes: Tensor) -> Tensor:
        out = torch.full_like(buffer.fill_(torch.nan), torch.nan)
        buffer[where] = torch.nn.functional.pad(x, (0, width - columns))
        kernel.batched(out, buffer, w13, w2, counts, tokens, top_k)
        result = out[where]
        if result[:, columns:].any() or int(out[..., 0].isnan().sum()) < local_experts * capacity - len(x):
            raise MismatchError(f"the batched output for {len(x)} tokens has values in its padding")
        return result[:, :columns]

    ids = counts.new_tensor(experts.ids).repeat_interleave(sizes)[:, None]
    x = experts.inputs(len(ids), buffer.dtype, generator)
    return replace(experts, reference=kernel.reference_for(tokens)).try_kernel(
        run, x, torch.ones_like(ids, dtype=torch.float32), ids
    )
