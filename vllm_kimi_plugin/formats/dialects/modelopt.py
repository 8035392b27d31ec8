"""Checkpoints written by NVIDIA's ModelOpt."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from vllm_kimi_plugin.formats import MXFP8, NVFP4
from vllm_kimi_plugin.formats.dialects.dialect import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    Dialect,
    Scheme,
    Uncovered,
    unsupported,
    with_groups,
)

SOURCE = "modelopt"
# DeepSeek-V4's loader on ROCm renames the first to the second.
_INPUT_SCALES = ("input_scale", "input_scale_2")
NVFP4_W4A4 = Dialect(NVFP4, SOURCE, tensor_scale="weight_scale_2", unused=_INPUT_SCALES, weight_only=False)

_ALGORITHMS: dict[str, Scheme] = {
    "NVFP4": NVFP4_W4A4,
    "W4A16_NVFP4": replace(NVFP4_W4A4, weight_only=True),
    "MXFP8": Dialect(MXFP8, SOURCE, codes_type="float8_e4m3fn", weight_only=False),
    "FP8": FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_CHANNEL,
    "FP8_PB_WO": FP8_BLOCK,
    "FP8_BLOCK_SCALES": FP8_BLOCK,
}


def classify(recipe: Mapping[str, Any]) -> Scheme:
    """`recipe` has `quant_algo`: the whole config, or one of a mixed config's `quantized_layers`."""
    algorithm = str(recipe["quant_algo"]).upper()
    bits = 4 if "4" in algorithm else 8
    other = Uncovered(algorithm.lower(), f"the kernels do not take quant_algo={algorithm}", bits)
    scheme = _ALGORITHMS.get(algorithm, with_groups(other, recipe.get("group_size")))
    if isinstance(scheme, Dialect):
        if int(recipe.get("group_size") or scheme.format.group_size) != scheme.format.group_size:
            return with_groups(unsupported(scheme, f"group_size={recipe['group_size']}"), recipe["group_size"])
        if recipe.get("weight_scale_encoding"):
            return unsupported(scheme, f"weight_scale_encoding={recipe['weight_scale_encoding']}")
    return scheme


def is_excluded(config: Mapping[str, Any], names: Sequence[str]) -> bool:
    patterns = config.get("ignore") or config.get("exclude_modules") or ()
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def scheme_of(config: Mapping[str, Any], names: Sequence[str]) -> Scheme | None:
    config = config.get("quantization", config)  # As in hf_quant_config.json.
    if is_excluded(config, names):
        return None
    if config["quant_algo"].upper() == "MIXED_PRECISION":
        layers = config["quantized_layers"]
        # Experts may be listed together, under the name of their parent.
        candidates = [*names, *(name.partition(".experts.")[0] + ".experts" for name in names)]
        return next((classify(layers[name]) for name in candidates if name in layers), None)
    scheme, groups = classify(config), config.get("config_groups")
    if isinstance(scheme, Dialect) and groups and not any(group.get("input_activations") for group in groups.values()):
        return replace(scheme, weight_only=True)
    return scheme
