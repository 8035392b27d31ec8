"""A layer's parameters: first the checkpoint's tensors, then the kernels' own.

The large ones keep the checkpoint's names, because vLLM offloads again by name after a layer is converted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.dialects.checks import check_unused
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.dialects.read import as_loaded, read_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight, scale_dtype
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.kernels.pack import PackedWeight


def checkpoint_tensors(
    dialect: Dialect, leading: tuple[int, ...], part_rows: Sequence[int], columns: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Blank ones, for matrices fused along their rows. Load them through `converting`."""
    dialect, rows = dialect.loaded, (*leading, sum(part_rows))
    codes_dtype = getattr(torch, dialect.codes_type)
    tensors = {dialect.codes: torch.zeros(*rows, columns // dialect.codes_per_element, dtype=codes_dtype)}
    if dialect.scales:
        groups = columns // dialect.format.group_size
        tensors[dialect.scales] = torch.zeros(*rows, groups, dtype=scale_dtype(dialect.format, dtype))
    if dialect.zero_points:
        tensors[dialect.zero_points] = torch.zeros(*rows, groups, dtype=torch.uint8)
    if dialect.tensor_scale:
        tensors[dialect.tensor_scale] = torch.ones(*leading, len(part_rows), dtype=torch.float32)
    if dialect.row_scale:
        tensors[dialect.row_scale] = torch.ones(rows, dtype=torch.float32)
    return tensors


def converting(dialect: Dialect, name: str, load: Any) -> Any:
    """vLLM's loader, behind `as_loaded`. So the slice that vLLM cuts for a rank may end within a group."""
    if dialect == dialect.loaded:
        return load

    @wraps(load)
    def loader(param: Any, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return load(param, as_loaded(dialect, name, loaded_weight, Device.current.torch_device), *args, **kwargs)

    return loader


def _discarding(layer: Any, name: str) -> Any:
    owner = getattr(layer, "layer_name", None) or layer.prefix

    def discard(param: Any, loaded_weight: Tensor, *_others: Any, **named: Any) -> bool:
        of_expert = f" of expert {named['expert_id']}" if "expert_id" in named else ""
        check_unused(loaded_weight, f"{owner}: {name}{of_expert}", name)
        return True

    return discard


def add_unused(layer: Any, prefix: str, dialect: Dialect, experts: int = 1) -> None:
    """vLLM's loaders want a parameter for every tensor of the checkpoint.

    These stay, since in a reload their tensors may come after the layer is converted.
    """
    # Some of GPTQ's writers give each expert a bias of zeros.
    for name in (*dialect.unused, *["bias"] * bool(prefix and dialect.is_transposed)):
        # An empty tensor cannot be pinned for offloading, and EPLB cuts every parameter by expert.
        put(layer, {prefix + name: torch.zeros(experts)})
        parameter = getattr(layer, prefix + name)
        parameter.weight_loader, parameter.weight_loader_numel = _discarding(layer, name), 0


def add_experts(
    layer: Any, dialect: Dialect, experts: int, hidden: int, width: int, dtype: torch.dtype, loader: Any
) -> None:
    for prefix, part_rows, columns in (("w13_", [width, width], hidden), ("w2_", [hidden], width)):
        for name, tensor in checkpoint_tensors(dialect, (experts,), part_rows, columns, dtype).items():
            put(layer, {prefix + name: tensor})
            parameter = getattr(layer, prefix + name)
            parameter.weight_loader = converting(dialect, name, loader)
            parameter.quant_method = {dialect.tensor_scale: "tensor", dialect.row_scale: "channel"}.get(name, "group")
        add_unused(layer, prefix, dialect, experts)


def take(layer: Any, prefix: str, dialect: Dialect, part_rows: Sequence[int] | None = None) -> QuantizedWeight:
    """Remove a matrix's checkpoint tensors from the layer, so that they go once they are converted.

    The result is [experts, N, K], with one expert for a dense layer.
    """
    tensors = {name: getattr(layer, prefix + name).data for name in dialect.needed}
    for name in dialect.needed:
        delattr(layer, prefix + name)
    rows, parts = tensors[dialect.codes].shape[-2], 2 if prefix == "w13_" else 1
    weight = read_weight(dialect.loaded, tensors, part_rows or [rows // parts] * parts)
    if not dialect.scales:
        # The fast exact reader takes scales of the model's own dtype.
        weight = replace(weight, scales=weight.scales.to(layer.params_dtype))
    return weight if prefix else weight[None]


def put(layer: Any, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))


def clear_input_scale(layer: Any, prefix: str) -> None:
    """vLLM's FP8 kernels would quantize by it. Only once the checkpoint's has been loaded."""
    if hasattr(layer, f"{prefix}input_scale"):
        delattr(layer, f"{prefix}input_scale")
    setattr(layer, f"{prefix}input_scale", None)


def keep_codes_name(layer: Any, prefix: str, dialect: Dialect) -> None:
    """Give vLLM's `weight` the checkpoint's name too. That comes first, so `named_parameters` lists it."""
    weight = getattr(layer, f"{prefix}weight")
    delattr(layer, f"{prefix}weight")
    for name in (dialect.codes, "weight"):
        layer.register_parameter(prefix + name, weight)


def put_packed(layer: Any, prefix: str, dialect: Dialect, weight: PackedWeight) -> None:
    """Store a packed weight as the layer's parameters, and note their names on the layer."""
    layer.packed_names = (*dialect.needed[:2], "weight_row_scales")
    put(layer, {prefix + name: tensor for name, tensor in zip(layer.packed_names, weight, strict=True)})


def packed_weight(layer: Any, prefix: str = "") -> PackedWeight:
    """Read at each call, because offloading swaps a layer's parameters."""
    return PackedWeight(*(getattr(layer, prefix + name) for name in layer.packed_names))
