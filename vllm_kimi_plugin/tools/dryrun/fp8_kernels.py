"""Torch references in place of vLLM's FP8 kernels. vLLM's own FP8 methods load the weights and call them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.platforms import PlatformEnum

from vllm_kimi_plugin.formats.block_fp8 import BLOCK, BlockWeight
from vllm_kimi_plugin.integration.describe import activation_of
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.methods.experts import WholeLayerExperts
from vllm_kimi_plugin.integration.patches import versions
from vllm_kimi_plugin.kernels.moe.activation import activate_reference
from vllm_kimi_plugin.tools.dryrun.rounding import round_activations

_BlockKernel: Any = versions.block_fp8_kernel()


def _multiply(x: Tensor, values: Tensor, scales: Tensor, by_block: bool = True) -> Tensor:
    arch = Device.current.arch()
    weight = BlockWeight(values, scales).dequantize() if by_block else values.float() * scales.view(-1, 1)
    return round_activations(x, BLOCK if by_block else x.shape[-1], bool(arch and arch.fnuz)) @ weight.T


class ReferenceFp8Linear(_BlockKernel):
    """Stands in for vLLM's block-scaled FP8 GEMM on a CPU."""

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return _multiply(A, B, Bs)


class ReferenceFp8Experts(WholeLayerExperts):
    """Runs FP8 experts in torch, and rounds their inputs as vLLM's kernels do."""

    @staticmethod
    def is_supported_config(*_arguments: Any) -> tuple[bool, None]:
        return True, None

    def compute(
        self, out: Tensor, x: Tensor, w13: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None
    ) -> None:
        """Compute the layer with torch, one expert at a time, and write the result to `out`."""
        config, total = self.quant_config, torch.zeros_like(x, dtype=torch.float32)
        activation = activation_of(self.moe_config, config.gemm1_clamp_limit)
        ids = ids.long() if expert_map is None else torch.where(ids >= 0, expert_map[ids], -1)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, choices = torch.where(ids == expert)
            gate_up = _multiply(x[tokens], w13[expert], config.w1_scale[expert], config.is_block_quantized)
            gate, up = gate_up.chunk(2, -1)
            hidden = activate_reference(gate, up, activation).to(x.dtype)
            result = _multiply(hidden, w2[expert], config.w2_scale[expert], config.is_block_quantized)
            total.index_add_(0, tokens, result * weights[tokens, choices, None])
        out.copy_(total)


@cache
def register_fp8_references() -> None:
    """Offer these references to vLLM as the CPU's FP8 kernels."""
    register_linear_kernel(ReferenceFp8Linear, PlatformEnum.CPU, "fp8_block")
    versions.offer_fp8_experts(ReferenceFp8Experts)
