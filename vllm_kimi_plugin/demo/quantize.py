"""Quantize to the nearest value, with compressed-tensors doing the packing."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import Tensor

_PRESETS = {
    "int4": ("W4A16", "pack-quantized"),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp8": ("MXFP8", "mxfp8-quantized"),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
    "nvfp4-w4a4": ("NVFP4", "nvfp4-pack-quantized"),
}


def scheme_for(name: str) -> QuantizationScheme:
    preset, storage = _PRESETS[name]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = storage
    if name == "int4":
        scheme.weights.group_size = 32
    return scheme


def compress(weight: Tensor, scheme: QuantizationScheme) -> dict[str, Tensor]:
    """The tensors that a checkpoint stores for one matrix."""
    state = {"weight": weight}
    if scheme.weights.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*weight.float().aminmax())
        if scheme.input_activations:
            state["input_global_scale"] = torch.ones(1)
    low, high = weight.unflatten(-1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
    state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
    return dict(BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme))


def decompress(tensors: Mapping[str, Tensor], scheme: QuantizationScheme) -> Tensor:
    """By compressed-tensors too, in float32. It would round the product with a global scale, so that comes last."""
    state = dict(tensors)
    global_scale = state.get("weight_global_scale", 1.0)
    if "weight_global_scale" in state:
        state["weight_global_scale"] = torch.ones(1)
    if scheme.weights.type == "int":
        state["weight_scale"] = state["weight_scale"].float()
    weight: Tensor = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"]
    return weight.float() / global_scale


def save_quantized(
    folder: Path, tensors: Mapping[str, Tensor], scheme: QuantizationScheme, quantized: str, ignore: list[str]
) -> dict[str, dict[str, Tensor]]:
    """Write the weights beside an existing config.json, packing those whose names match `quantized`.

    Returns the packed modules' tensors.
    """
    packed = {
        name.removesuffix(".weight"): compress(weight, scheme)
        for name, weight in tensors.items()
        if re.search(quantized, name)
    }
    stored = {name: tensor for name, tensor in tensors.items() if name.removesuffix(".weight") not in packed}
    for module, parts in packed.items():
        stored.update({f"{module}.{name}": part.contiguous() for name, part in parts.items()})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": scheme.format,
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
        "ignore": ignore,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return packed
