"""vLLM's INT4 Triton MoE kernel, with the tiles that vLLM would choose on an AMD GPU."""

from typing import Any
from unittest import mock

import torch
import triton.language as tl
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_moe_configs,
    get_moe_wna16_block_config,
    invoke_fused_moe_wna16_triton_kernel,
    try_get_optimal_moe_config,
)

from vllm_kimi_plugin.formats import INT4
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.moe.activation import activate_reference
from vllm_kimi_plugin.kernels.shapes import Activation, LinearShape, MoEShape

_BLOCK_SHAPE = [0, INT4.group_size]
_Tiles = tuple[dict[str, Any], dict[str, Any]]


def stock_tiles(gpu_name: str, shape: MoEShape, tokens: int) -> _Tiles:
    """For the gate/up and the down GEMM: from vLLM's tuned table for this GPU, or else its defaults."""
    sizes = [(shape.experts, rows, columns // 2) for rows, columns in (shape.gate_up, shape.down)]
    device_name = f"{get_moe_configs.__module__}.get_device_name_as_file_name"
    # Its cache does not know that the GPU can change.
    get_moe_configs.cache_clear()
    with mock.patch(device_name, return_value=f"AMD_Instinct_{gpu_name.upper()}"):
        config = try_get_optimal_moe_config(*sizes, shape.top_k, "int4_w4a16", tokens, _BLOCK_SHAPE)

    def completed(matrix: LinearShape, slots_per_row: int) -> dict[str, Any]:
        blocks = get_moe_wna16_block_config(
            config=config,
            use_moe_wna16_cuda=False,
            num_valid_tokens=tokens * shape.top_k,
            size_k=matrix.inputs,
            size_n=matrix.outputs,
            num_experts=shape.experts,
            group_size=INT4.group_size,
            real_top_k=slots_per_row,
            block_size_m=config["BLOCK_SIZE_M"],
        )
        return {**config, **blocks}

    return completed(shape.gate_up, shape.top_k), completed(shape.down, 1)


def _blocks(ids: Tensor, block_m: int) -> tuple[Tensor, Tensor, Tensor]:
    """What vLLM's `moe_align_block_size` makes: slots by expert in padded blocks, each block's expert, their size."""
    slots, experts = [], []
    for expert in ids.unique().tolist():
        for block in (ids.flatten() == expert).nonzero().flatten().split(block_m):
            slots += block.tolist() + [ids.numel()] * (block_m - len(block))
            experts.append(expert)
    return torch.tensor(slots).int(), torch.tensor(experts).int(), torch.tensor([len(slots)]).int()


def stock_moe(
    x: Tensor,
    w13: QuantizedWeight,
    w2: QuantizedWeight,
    weights: Tensor,
    ids: Tensor,
    activation: Activation,
    tiles: _Tiles,
) -> Tensor:
    """A bfloat16 layer without row scales. Routing, activation and sum are C++ kernels in vLLM, and torch's here."""
    blocks = _blocks(ids, tiles[0]["BLOCK_SIZE_M"])

    def gemm(rows: Tensor, weight: QuantizedWeight, router_weights: Tensor | None, tile: dict[str, Any]) -> Tensor:
        out = rows.new_full((*ids.shape, weight.rows), torch.nan)
        invoke_fused_moe_wna16_triton_kernel(
            rows,
            weight.codes,
            out,
            weight.scales,
            None,
            router_weights,
            *blocks,
            mul_routed_weight=router_weights is not None,
            top_k=ids.numel() // len(rows),
            config=tile,
            compute_type=tl.bfloat16,
            use_int8_w8a16=False,
            use_int4_w4a16=True,
            block_shape=_BLOCK_SHAPE,
        )
        return out.float()

    gate, up = gemm(x, w13, None, tiles[0]).flatten(0, 1).chunk(2, -1)
    return gemm(activate_reference(gate, up, activation).bfloat16(), w2, weights, tiles[1]).sum(1).bfloat16()
