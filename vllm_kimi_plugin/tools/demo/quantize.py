"""Quantize to the nearest value, with the scales and the packing of compressed-tensors."""

import json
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
    "int4-zp-g128": ("W4A16_ASYM", "pack-quantized"),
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


def _with_scales(weight: Tensor, scheme: QuantizationScheme) -> dict[str, Tensor]:
    state = {"weight": weight}
    if scheme.weights.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*weight.float().aminmax())
        if scheme.input_activations:
            state["input_global_scale"] = torch.ones(1)
    low, high = weight.unflatten(-1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
    state["weight_scale"], zeros = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
    return state if scheme.weights.symmetric else {**state, "weight_zero_point": zeros}


def compress(weight: Tensor, scheme: QuantizationScheme) -> dict[str, Tensor]:
    """The tensors that a checkpoint stores for one matrix."""
    return dict(BaseCompressor.get_value_from_registry(scheme.format).compress(_with_scales(weight, scheme), scheme))


def _pack_fp4(values: Tensor) -> Tensor:
    """Round to the nearest E2M1 value, with ties to even, and put two codes in each byte."""
    # Neighbouring values are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart. So a magnitude's code is the
    # lowest of three straight lines.
    magnitudes = values.abs()
    codes = torch.minimum((magnitudes * 2).round_(), magnitudes.round().add_(2))
    codes = torch.minimum(codes, (magnitudes / 2).round_().add_(4)).clamp_(max=7)
    codes.sub_(values.sign().clamp_(max=0), alpha=8)  # The top bit is the sign.
    return codes[:, 0::2].add(codes[:, 1::2], alpha=16).to(torch.uint8)


def compress_quickly(weight: Tensor, scheme: QuantizationScheme) -> dict[str, Tensor]:
    """The same tensors as `compress` gives. On a CPU, the library takes a minute to pack a billion weights as FP4."""
    if (scheme.weights.type, scheme.weights.num_bits) != ("float", 4):
        return compress(weight, scheme)
    state = _with_scales(weight, scheme)
    scales = state["weight_scale"]
    if "weight_global_scale" in state:
        divisors, stored = scales / state["weight_global_scale"], scales.to(torch.float8_e4m3fn)
    else:
        divisors, stored = scales, scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    values = state.pop("weight").unflatten(-1, (-1, scheme.weights.group_size)) / divisors[..., None]
    return {**state, "weight_scale": stored, "weight_packed": _pack_fp4(values.flatten(-2).float())}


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


def save_packed(
    folder: Path,
    tensors: Mapping[str, Tensor],
    packed: Mapping[str, Mapping[str, Tensor]],
    scheme: QuantizationScheme,
    ignore: list[str],
) -> None:
    """Write the weights beside an existing config.json. A module in `packed` replaces its weight in `tensors`."""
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
