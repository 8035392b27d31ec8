"""Checkpoints written by AMD's Quark."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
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

SOURCE = "quark"
_MXFP4 = Dialect(MXFP4, SOURCE, unused=("input_scale",))
_NVFP4 = Dialect(NVFP4, SOURCE, tensor_scale="weight_scale_2", unused=("input_scale", "input_scale_2"))
# FP8 with one scale, then INT4 with one for each row.
_W4A8 = Dialect(
    INT4,
    SOURCE,
    codes_type="int32",
    scales=None,
    tensor_scale="weight_scale",
    row_scale="weight_scale_2",
    signed_interleaved=True,
    unused=("input_scale", "weight_zero_point_2"),
)

_STAGES: dict[tuple[tuple[str, str], ...], Scheme] = {
    (("fp4", "per_group"),): _MXFP4,
    (("fp4", "per_group"), ("fp8_e4m3", "per_tensor")): _NVFP4,
    (("fp8_e4m3", "per_tensor"), ("int4", "per_channel")): _W4A8,
    (("fp8_e4m3", "per_tensor"),): FP8_TENSOR,
    (("fp8_e4m3", "per_channel"),): replace(FP8_CHANNEL, source=SOURCE),
    (("fp8_e4m3", "per_block"),): FP8_BLOCK,
}


def classify(config: Mapping[str, Any], layer: Mapping[str, Any]) -> Scheme | None:
    """`layer` is the config's `global_quant_config`, or an entry of its `layer_quant_config`."""
    if not layer.get("weight"):
        return None
    stages = layer["weight"] if isinstance(layer["weight"], list) else [layer["weight"]]
    last, kinds = stages[-1], tuple((stage["dtype"], stage["qscheme"]) for stage in stages)
    bits = min(int(re.findall(r"\d+", dtype)[0]) for dtype, _ in kinds)
    reason = f"the kernels do not take dtype={last['dtype']} with qscheme={last['qscheme']}"
    # Quark stores zero points for every integer scheme.
    groups = stages[0].get("group_size"), "int" in kinds[0][0]
    scheme = _STAGES.get(kinds, with_groups(Uncovered(kinds[0][0], reason, bits), *groups))
    if isinstance(scheme, Uncovered):
        return scheme

    needed: dict[str, Any] = {"group_size": 32, "scale_format": "e8m0"}
    if scheme is _W4A8:
        needed = {"symmetric": True, "ch_axis": 0, "pack_method": "reorder"}
    found = {**config["export"], **last}
    if scheme is _NVFP4:
        # The second stage rounds the scales of the first, whose groups count.
        needed = {"group_size": 16, "ch_axis": -1, "is_scale_quant": True}
        found |= {field: stages[0].get(field) for field in ("group_size", "ch_axis")}
    for field, value in {**needed, "weight_format": "real_quantized"}.items():
        if found.get(field) != value:
            return with_groups(unsupported(scheme, f"{field}={found.get(field)}"), *groups)
    algorithms = config.get("algo_config") or []
    if any(one.get("name") == "rotation" for one in (algorithms if isinstance(algorithms, list) else [algorithms])):
        return unsupported(scheme, "an algo_config with rotation")
    if layer.get("output_tensors") or layer.get("bias"):
        return unsupported(scheme, "quantized output_tensors or bias")
    return replace(scheme, weight_only=not layer.get("input_tensors"))


def scheme_of(config: Mapping[str, Any], names: Sequence[str]) -> Scheme | None:
    """Return the scheme that a Quark config gives the module with these names, or None if it is not quantized."""

    def matches(pattern: str, is_glob: bool = False) -> bool:
        if pattern.startswith("re:"):
            return any(re.match(pattern[3:], name) for name in names)
        return any(fnmatchcase(name, pattern) if is_glob else name == pattern for name in names)

    if any(map(matches, config.get("exclude") or ())):
        return None
    patterns = config.get("layer_quant_config") or {}
    layers = (layer for pattern, layer in patterns.items() if matches(pattern, is_glob=True))
    return classify(config, next(layers, config["global_quant_config"]))
