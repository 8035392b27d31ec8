"""Humming without vLLM, set up as vLLM's `fused_humming_moe.py` sets it up.

Routing is done ahead and not timed, because vLLM's kernel for it is not here. That favours Humming.
"""

import json
import math
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kimi_plugin.formats import INT4, KERNEL_FORMATS, MXFP4, NVFP4
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape
from vllm_kimi_plugin.models.parts import Family, family_of
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel
from vllm_kimi_plugin.tuning.timing.problem import DTYPE, Batch, Problem
from vllm_kimi_plugin.tuning.timing.race import Contender, Run

_WEIGHTS: dict[Any, dict[str, Any]] = {
    NVFP4: {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"},
    MXFP4: {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32},
    **{
        one: {"dtype": "uint4", "group_size": one.group_size, "has_zero_point": one.has_zero_points}
        for one in KERNEL_FORMATS.values()
        if one.is_integer
    },
}
_FP8_INPUTS: dict[Any, dict[str, Any]] = {
    MXFP4: {"dtype": "float8e4m3", "group_size": 128},
    INT4: {"dtype": "float8e4m3"},
}
# vLLM's exponential, without the care for subnormal results that slows `__expf`.
_EXP = (
    "[](float power) { float result; "
    'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power * 1.44269504f)); return result; }'
)


def humming_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return a weight's tensors under the names and in the types that Humming loads."""
    scales = weight.scales.view(torch.float8_e8m0fnu) if weight.format == MXFP4 else weight.scales
    scales = scales.to(DTYPE) if weight.format.is_integer else scales
    tensors = {"weight": weight.codes.view(torch.int32), "weight_scale": scales}
    if (zeros := weight.zero_points) is not None:
        nibbles = zeros.int().unflatten(-2, (-1, 8)).unbind(-2)
        tensors["zero_point"] = torch.stack([one << 4 * place for place, one in enumerate(nibbles)]).sum(0).int()
    return {**tensors, "weight_scale_2": weight.row_scales[..., 0].reshape(-1)} if weight.format == NVFP4 else tensors


def _layer(weight: QuantizedWeight, inputs: dict[str, Any]) -> Any:
    from humming.layer import HummingLayer

    experts = len(weight.codes) if weight.codes.dim() == 3 else None
    with weight.codes.device:
        layer = HummingLayer(
            weight.rows, weight.columns, dict(_WEIGHTS[weight.format]), dict(inputs),
            pad_n_to_multiple=256, pad_k_to_multiple=128, num_experts=experts, torch_dtype=DTYPE,
        )  # fmt: skip
    layer.load_from_tensors(humming_tensors(weight))
    layer.transform()
    return layer


def _table_rows(rows: int, is_moe: bool) -> int:
    """The size whose config serves `rows` in Humming's table for sm90, which samples ever more thinly."""
    if rows <= 8:
        return triton.next_power_of_2(rows)
    step = next((step for end, step in ((1024, 8), (2048, 16), (4096, 32), (16384, 64)) if rows <= end), 128)
    return min(-(-rows // step) * step, 65536 - 128 if is_moe else 8192 - 64)


def _tuning(layer: Any, rows: int, gemm_type: str) -> dict[str, Any]:
    """One entry of the table that vLLM passes. Given the whole table, Humming compiles every kernel in it."""
    from humming.tune import get_heuristics_config

    shape_m = _table_rows(rows, is_moe=gemm_type != "dense")
    return get_heuristics_config(layer.humming_config, shape_m=shape_m, gemm_type=gemm_type)


def _activation_source(activation: Activation) -> str:
    """A CUDA expression of the gate `a` and of up `b`."""
    limit, beta, linear_beta = activation
    gate, up = (f"fminf(a, {limit}f)", f"fmaxf(fminf(b, {limit}f), -{limit}f)") if limit else ("a", "b")
    bounded = f"{beta}f * tanhf({gate} / {beta}f)" if beta else gate
    up = f"{linear_beta}f * tanhf({up} / {linear_beta}f)" if linear_beta else up
    return f"__fdividef({bounded}, 1.f + {_EXP}(-{gate})) * ({up})"


@triton.jit
def _weighted_sum(
    out_ptr: tl.tensor, parts_ptr: tl.tensor, rows_ptr: tl.tensor, weights_ptr: tl.tensor,
    TOP_K: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows_ptr + token * TOP_K + choice)
        part = tl.load(parts_ptr + row * COLUMNS + columns, mask=(row >= 0) & (columns < COLUMNS), other=0.0)
        total += part.to(tl.float32) * tl.load(weights_ptr + token * TOP_K + choice)
    tl.store(out_ptr + token * COLUMNS + columns, total.to(out_ptr.dtype.element_ty), mask=columns < COLUMNS)


def weighted_sum(parts: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """`rows` is int64 [tokens, top_k], negative for another rank's experts."""
    out = parts.new_empty(len(rows), parts.shape[1])
    _weighted_sum[len(out), triton.cdiv(out.shape[1], 1024)](
        out, parts, rows, weights, rows.shape[1], out.shape[1], 1024
    )
    return out


def indexed_routing(ids: Tensor, experts: int, block: int) -> dict[str, Tensor]:
    """Slots sorted by expert, each expert's padded to whole blocks with a slot past the last."""
    sorted_experts, slots = ids.flatten().long().sort(stable=True)
    counts = sorted_experts.bincount(minlength=experts)
    blocks = -(-counts // block)
    shifts = (blocks.cumsum(0) - blocks) * block - (counts.cumsum(0) - counts)
    sorted_ids = slots.new_full((int(blocks.sum()) * block,), len(slots))
    sorted_ids[torch.arange(len(slots), device=ids.device) + shifts[sorted_experts]] = slots
    padded_count = sorted_ids.new_tensor([len(sorted_ids)])
    return {
        "sorted_ids": sorted_ids.int(),
        "expert_ids": torch.repeat_interleave(blocks).int(),
        "num_tokens_padded": padded_count.int(),
    }


class _Experts:
    def __init__(self, problem: Problem, shape: MoEShape, inputs: dict[str, Any]) -> None:
        self.shape, self.is_grouped = shape, shape.expert_parallel > 1
        self.layers = [_layer(weight, inputs) for weight in problem.weights]
        self.gemm_type = "grouped_contiguous" if self.is_grouped else "indexed"
        self.compute = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": self.gemm_type})
        self.routings: dict[Tensor, tuple[Tensor, list[dict[str, Any]], dict[str, Any]]] = {}

    def _route(self, ids: Tensor) -> tuple[Tensor, list[dict[str, Any]], dict[str, Any]]:
        """Each slot's row of the result, each GEMM's arguments, and those of the first GEMM's input."""
        experts, valid = self.shape.local_experts, math.ceil(ids.numel() / self.shape.expert_parallel)
        tunings = [_tuning(layer, valid, self.gemm_type) for layer in self.layers]
        gemms: list[dict[str, Any]] = [
            {"compute_config": self.compute, "tuning_config": json.dumps(tuning), "valid_shape_m": valid}
            for tuning in tunings
        ]
        if self.is_grouped:
            rows = ids.flatten().argsort(stable=True).argsort().view_as(ids)
            offsets = torch.nn.functional.pad(ids.flatten().bincount(minlength=experts)[:experts].cumsum(0), (1, 0))
            scatter = {"layout": "scatter", "scatter_idx": rows.int(), "num_valid_tokens": offsets[-1:]}
            return rows.masked_fill(ids >= experts, -1), [{**gemm, "expert_layout": offsets} for gemm in gemms], scatter
        for gemm, tuning, top_k in zip(gemms, tunings, (ids.shape[1], 1), strict=True):
            gemm.update(indexed_routing(ids, experts, tuning["block_shape"][0]), top_k=top_k)
        return torch.arange(ids.numel(), device=ids.device).view_as(ids), gemms, {}

    def __call__(self, batch: Batch) -> Tensor:
        from humming.forward import may_process_input

        if batch.ids not in self.routings:
            self.routings[batch.ids] = self._route(batch.ids)
        rows, gemms, scatter = self.routings[batch.ids]
        activation = {"activation_type": "binary_split", "activation_impl": _activation_source(self.shape.activation)}
        x = batch.x
        preparations = scatter, {**activation, "num_valid_tokens": scatter.get("num_valid_tokens")}
        for layer, preparation, gemm in zip(self.layers, preparations, gemms, strict=True):
            x, group_scales, token_scales = may_process_input(layer.humming_config, x, **preparation)
            out = batch.x.new_empty(rows.numel(), layer.shape_n)
            x = layer(x, outputs=out, input_scale=token_scales if group_scales is None else group_scales, **gemm)
        return weighted_sum(x, rows, batch.weights)


def _load(problem: Problem, inputs: dict[str, Any]) -> Run:
    if isinstance(problem.shape, MoEShape):
        return _Experts(problem, problem.shape, inputs)
    layer = _layer(problem.weights[0], inputs)
    return lambda batch: layer(batch.x, tuning_config=_tuning(layer, len(batch.x), "dense"))


def humming_peers(problem: Problem) -> list[Contender]:
    """Return Humming as a contender, and with FP8 activations as another where it takes those."""
    peers = [Contender(VllmKernel.HUMMING, partial(_load, problem, {}))]
    if problem.format in _FP8_INPUTS:
        peers.append(Contender(VllmKernel.HUMMING_FP8, partial(_load, problem, _FP8_INPUTS[problem.format])))
    # DeepSeek-V4 gets FP8 activations by default.
    is_v4 = isinstance(problem.shape, MoEShape) and family_of(problem.shape) == Family.DEEPSEEK_V4
    return peers[::-1] if is_v4 and problem.format == MXFP4 else peers
