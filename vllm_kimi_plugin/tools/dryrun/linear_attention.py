"""Kimi Delta Attention one token at a time, in place of K3's GPU kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _scan(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, rates: Tensor, bias: Tensor,
    floor: float | None,
) -> Tensor:  # fmt: skip
    """Advances `state` [heads, values, keys] in place over [tokens, heads, ...]."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q.float(), k.float()))
    gate, rates = gate + bias.view_as(gate[0]), rates.exp().view(-1, 1)
    decays = (-rates * functional.softplus(gate) if floor is None else floor * (rates * gate).sigmoid()).exp()
    outputs = []
    for query, key, value, decay, strength in zip(q, k, v, decays, beta.float().sigmoid(), strict=True):
        state *= decay[:, None, :]
        surprise = value - torch.einsum("hvk,hk->hv", state.float(), key)
        state += torch.einsum("h,hv,hk->hvk", strength, surprise, key)
        outputs.append(torch.einsum("hvk,hk->hv", state.float(), query))
    return (torch.stack(outputs) * q.shape[-1] ** -0.5).to(v.dtype)


def _deliver(sequences: list[Tensor], out: Tensor | None) -> Tensor:
    result = torch.cat(sequences)[None]
    return result if out is None else out.copy_(result)


def chunk_kda_with_fused_gate(*, initial_state: Tensor, cu_seqlens: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    inputs = [named[name][0] for name in ("q", "k", "v", "raw_g", "raw_beta")]
    constants = [named[name] for name in ("A_log", "g_bias", "lower_bound")]
    sequences = [
        _scan(state, *(tensor[start:end] for tensor in inputs), *constants)
        for state, (start, end) in zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True)
    ]
    return _deliver(sequences, named.get("out")), initial_state


def fused_recurrent_kda_packed_decode(
    *, initial_state: Tensor, state_indices: Tensor, **named: Any
) -> tuple[Tensor, None]:
    gate = named["raw_g"][0]
    inputs = [*(part.view_as(gate) for part in named["mixed_qkv"].chunk(3, -1)), gate, named["raw_beta"][0]]
    constants = [named[name] for name in ("A_log", "dt_bias", "lower_bound")]
    sequences = [
        _scan(initial_state[slot], *(tensor[token, None] for tensor in inputs), *constants)
        for token, slot in enumerate(state_indices.tolist())
    ]
    return _deliver(sequences, named.get("out")), None


def gather_initial_states(states: Tensor, indices: Tensor, has_state: Tensor) -> Tensor:
    gathered = states[indices.long()]
    gathered[~has_state] = 0
    return gathered


def causal_conv1d_update(x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, **named: Any) -> Tensor:
    slots = named["conv_state_indices"].long()
    window = torch.cat([states[slots], x.unsqueeze(-1).to(states.dtype)], -1)
    states[slots] = window[..., 1:]
    return functional.silu(
        torch.einsum("tcw,cw->tc", window.float(), weight.float()) + (0 if bias is None else bias)
    ).to(x.dtype)


SCANS = {function.__name__: function for function in (chunk_kda_with_fused_gate, fused_recurrent_kda_packed_decode)}
STATE_OPS = {function.__name__: function for function in (gather_initial_states, causal_conv1d_update)}
