"""The all-to-all libraries as rank 0 of two sees them, after their documented buffers. vLLM's own classes call them.

The other rank sends the same tokens in reverse, and its experts add nothing. Every place without a token holds NaN.
"""

from types import SimpleNamespace

import torch

RANKS, MOST_TOKENS = 2, 8


def _with_peer(*tensors):
    return [torch.cat([tensor.flip(0), tensor]) for tensor in tensors]


def _padded(tensor, rows, value=torch.nan):
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), tensor.shape[1]), value)])


class _Library:
    def __init__(self, local_experts):
        self.local_experts = local_experts

    def _receive(self, *batch):
        """Tokens, ids and weights. Each token that needs an expert here comes once."""
        x, ids, weights = _with_peer(*batch)
        self.arrived = (ids < self.local_experts).any(1)
        return x[self.arrived], ids[self.arrived], weights[self.arrived]

    def _own(self, results):
        total = results.new_zeros(len(self.arrived), results.shape[1])
        total[self.arrived] = results[: int(self.arrived.sum())]
        return total.chunk(RANKS)[1]


class DeepEPLowLatency(_Library):
    def low_latency_dispatch(self, x, ids, most_tokens, _experts, **_options):
        x, ids = _with_peer(x, ids)
        takes = (ids == torch.arange(self.local_experts)[:, None, None]).any(2)
        batches = torch.stack([_padded(x[taken], RANKS * most_tokens) for taken in takes])
        return batches, takes.sum(1).int(), takes.cumsum(1).chunk(RANKS, 1)[1] - 1, None, lambda: None

    def low_latency_combine(self, batches, ids, weights, places, out, **_options):
        tokens, choices = (ids < self.local_experts).nonzero(as_tuple=True)
        experts = ids[tokens, choices]
        parts = batches[experts, places[experts, tokens]] * weights[tokens, choices, None]
        out.copy_(torch.zeros_like(out, dtype=parts.dtype).index_add_(0, tokens, parts))
        return out, None, lambda: None


class DeepEPV2(_Library):
    num_max_tokens_per_rank = MOST_TOKENS
    _done = SimpleNamespace(event=None)

    def dispatch(self, x, topk_idx, topk_weights, num_max_tokens_per_rank, **_options):
        (x, ids, weights), rows = self._receive(x, topk_idx, topk_weights), RANKS * num_max_tokens_per_rank
        handle = SimpleNamespace(psum_num_recv_tokens_per_scaleup_rank=torch.tensor([0, len(x)]).int())
        local = ids.masked_fill(ids >= self.local_experts, -1)
        return _padded(x, rows), _padded(local, rows, 0), _padded(weights, rows), handle, self._done

    def combine(self, x, **_options):
        return self._own(x), None, self._done


class OneSided(_Library):
    """Each sender has rows of its own, and the results are written straight to the library's memory."""

    def dispatch(self, x, ids, weights, runtime_max_tokens_per_rank, **_options):
        x, ids, weights = _with_peer(x, ids, weights)
        assert len(x) == RANKS * runtime_max_tokens_per_rank
        self.absent = (ids >= self.local_experts).all(1, keepdim=True)
        self.results = torch.full_like(x, torch.nan)
        return SimpleNamespace(
            hidden_states=x.masked_fill(self.absent, torch.nan),
            hidden_states_scale=None,
            topk_ids=ids.masked_fill(self.absent, -1),
            topk_weights=weights.masked_fill(self.absent, torch.nan),
        )

    def get_combine_input_buffer(self, _dtype):
        return self.results

    def combine(self, results, output):
        output.copy_(results.masked_fill(self.absent, 0).chunk(RANKS)[1])


class Mori(_Library):
    def dispatch(self, x, weights, _scales, ids):
        (x, ids, weights), rows = self._receive(x, ids, weights), RANKS * MOST_TOKENS
        self.count = len(x)
        # Past the count, the ids are an earlier step's.
        return _padded(x, rows), _padded(weights, rows), None, _padded(ids, rows, 0), torch.tensor([len(x)]).int()

    def combine(self, results, _weights, _ids):
        self.unread = results[self.count :]
        return self._own(results), None


LIBRARIES = {
    "deepep_low_latency": DeepEPLowLatency,
    "deepep_v2": DeepEPV2,
    "flashinfer_nvlink_one_sided": OneSided,
    "mori_high_throughput": Mori,
}
