"""Functions that a release promised, and that only tests and users' programs still call."""

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.hardware import SM90
from vllm_kimi_plugin.kernels.config import MoEConfig
from vllm_kimi_plugin.kernels.launch.steps import Launch, record_launches
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.batched import batched_moe
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.scales import fit_scales, store_scales
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.settings import Backend


def batched_launches(
    shape: MoEShape, layout: Layout, config: MoEConfig, tokens: int, capacity: int, dtype: torch.dtype = torch.bfloat16
) -> list[Launch]:
    with torch.device("meta"), record_launches() as launches:
        out, x = (torch.empty(shape.local_experts, capacity, shape.hidden, dtype=dtype) for _ in range(2))
        w13 = PackedWeight.empty(layout, shape.local_experts, *shape.gate_up, dtype, "meta")
        w2 = PackedWeight.empty(layout, shape.local_experts, *shape.down, dtype, "meta")
        counts = torch.empty(shape.local_experts, dtype=torch.int32)
        batched_moe(out, x, w13, w2, counts, tokens, shape.top_k, shape.activation, layout, config)
    return launches


def encode_scales(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """The stored scales and row scales that w4a16 has on Hopper, before they are put in order."""
    layout = Layout(weight.format, Backend.W4A16, SM90)
    fitted = fit_scales(weight, layout)
    return store_scales(fitted.scales, layout, weight.scales.dtype), fitted.row_scales


def tolerance(layout: Layout, dtype: torch.dtype, is_moe: bool) -> float:
    """Return the relative error of a whole layer that another order of summing can explain."""
    if layout.is_fp8 or layout.is_adaptive:
        # Hopper's sums are 0.2% off, which tips some hidden values to the next FP8 number.
        return 0.04 if is_moe else 0.015
    return 1e-4 if dtype == torch.float32 else 0.01
