"""Swap a layer's checkpoint tensors for the kernels' own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration.decisions import logger
from vllm_kimi_plugin.kernels.pack import PackedWeight

# vLLM's MLA looks for a `weight_packed` to learn the layer's device.
_NAMES = ("weight_packed", "packed_scales", "row_scales")


def repack(
    layer: torch.nn.Module,
    layer_name: str,
    prefix: str,
    names: Iterable[str],
    dialect: Dialect,
    part_rows: Sequence[int],
    kernel: Any,
) -> None:
    """Replace the parameters `prefix + name`, so that one copy of the weights remains."""
    tensors = {name: getattr(layer, prefix + name).data for name in names}
    weight = dialect.to_weight(tensors, part_rows)
    packing = kernel.pack(weight if weight.codes.dim() == 3 else weight[None], gated=prefix == "w13_")
    if packing.underflows:
        logger.info(
            "vllm-kimi: %s %sweight: %d of %d values are too small for FP8 beside the rest of their row, and became 0",
            layer_name, prefix, packing.underflows, 2 * weight.codes.numel(),
        )  # fmt: skip
    for name in tensors:
        delattr(layer, prefix + name)
    for name, tensor in zip(_NAMES, packing.weight, strict=True):
        layer.register_parameter(prefix + name, torch.nn.Parameter(tensor, requires_grad=False))


def packed_weight(layer: torch.nn.Module, prefix: str = "") -> PackedWeight:
    """Read at each call, because offloading swaps a layer's parameters."""
    tensors: list[Tensor] = [getattr(layer, prefix + name) for name in _NAMES]
    return PackedWeight(*tensors)
