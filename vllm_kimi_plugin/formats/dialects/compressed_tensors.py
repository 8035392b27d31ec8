"""Checkpoints written by compressed-tensors and llm-compressor."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kimi_plugin.formats import INT4, INT4_ZP, MXFP4, MXFP8, NVFP4
from vllm_kimi_plugin.formats.dialects.dialect import (
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    Dialect,
    Packing,
    Scheme,
    Uncovered,
    unsupported,
    with_groups,
)
from vllm_kimi_plugin.formats.int4 import GROUP_SIZES

SOURCE = "compressed-tensors"
_INT4 = Dialect(INT4, SOURCE, "weight_packed", "int32", unused=("weight_shape",))
# llm-compressor does not pack weights whose activations are FP8, unless it is told to.
_UNPACKED_INT4 = Dialect(INT4, SOURCE, codes_type="int8", unpacked=True)
_MXFP4 = Dialect(MXFP4, SOURCE, "weight_packed")
_MXFP8 = Dialect(MXFP8, SOURCE, codes_type="float8_e4m3fn")
_NVFP4 = Dialect(
    NVFP4,
    SOURCE,
    "weight_packed",
    tensor_scale="weight_global_scale",
    tensor_scale_divides=True,
    unused=("input_global_scale",),
)

KIMI_K3 = Dialect(MXFP4, "kimi-k3")
"""vLLM hands K3 to its `mxfp4` method, which quantizes only the routed experts, and renames `weight_packed`."""


def _unsupported_field(scheme: Mapping[str, Any], dialect: Dialect) -> str | None:
    weights, inputs = scheme["weights"], scheme.get("input_activations")
    strategy, storage = {
        MXFP4: ("group", "mxfp4-pack-quantized"),
        MXFP8: ("group", "mxfp8-quantized"),
        NVFP4: ("tensor_group", "nvfp4-pack-quantized"),
    }.get(dialect.format, ("group", "int-quantized" if dialect.unpacked else "pack-quantized"))
    if weights.get("group_size") != dialect.group_size:
        return f"group_size={weights.get('group_size')}"
    if (weights.get("strategy") or "group") != strategy:
        return f"strategy={weights['strategy']}"
    if not weights.get("symmetric", True) and not dialect.zero_points:
        return f"symmetric=false with format={scheme.get('format')}"
    if weights.get("actorder") in ("group", "dynamic", True):
        return f"actorder={weights['actorder']}"
    if scheme.get("format") != storage:
        return f"format={scheme.get('format')}"
    if scheme.get("output_activations"):
        return "output_activations"
    is_fp8 = inputs and (inputs.get("type"), inputs.get("num_bits"), inputs.get("strategy")) == ("float", 8, "token")
    if inputs and not (inputs.get("dynamic") and (is_fp8 if dialect.format == INT4 else not dialect.zero_points)):
        return "these input_activations"
    return None


def _int4_dialect(scheme: Mapping[str, Any]) -> Dialect:
    dialect = _UNPACKED_INT4 if scheme.get("format") == "int-quantized" else _INT4
    group_size = scheme["weights"].get("group_size")
    size = int(group_size) if group_size in GROUP_SIZES else INT4.group_size
    if scheme["weights"].get("symmetric", True) or dialect.unpacked:
        return replace(dialect, scale_repeats=size // INT4.group_size)
    return replace(dialect, format=INT4_ZP[size], zero_points="weight_zero_point", packing=Packing.ROWS)


def classify(scheme: Mapping[str, Any]) -> Scheme:
    """`scheme` is one of `config_groups` as JSON, with its `format` filled in."""
    weights = scheme["weights"]
    name, strategy = f"{'int' if weights['type'] == 'int' else 'fp'}{weights['num_bits']:g}", weights.get("strategy")
    if name == "fp8" and strategy != "group":
        return {"block": FP8_BLOCK, "channel": FP8_CHANNEL}.get(strategy, FP8_TENSOR)
    fp4 = _NVFP4 if strategy == "tensor_group" else _MXFP4
    dialect = {"int4": _int4_dialect(scheme), "fp4": fp4, "fp8": _MXFP8}.get(name)
    groups = weights.get("group_size"), not weights.get("symmetric", True)
    if dialect is None:
        return with_groups(Uncovered(name, "the weights are not 4-bit", weights["num_bits"]), *groups)
    if field := _unsupported_field(scheme, dialect):
        return with_groups(unsupported(dialect, field), *groups)
    return replace(dialect, weight_only=not scheme.get("input_activations"))


def kimi_k3_scheme(config: Mapping[str, Any]) -> Scheme:
    """Return the scheme of K3's routed experts. vLLM's `mxfp4` method reads none of this config."""
    if config.get("transform_config"):
        return unsupported(KIMI_K3, "a transform_config")
    for group in (config.get("config_groups") or {}).values():
        if (group.get("weights") or {}).get("num_bits") == 4:
            found = classify({**group, "format": group.get("format") or config.get("format")})
            if isinstance(found, Uncovered):
                return found
            if found.zero_points:
                return unsupported(KIMI_K3, "symmetric=false")
    return KIMI_K3


def _matches(names: Sequence[str], patterns: Iterable[str]) -> bool:
    return any(re.match(p[3:], name) if p.startswith("re:") else p == name for p in patterns for name in names)


def scheme_of(config: Mapping[str, Any], names: Sequence[str]) -> Scheme | None:
    if _matches(names, config.get("ignore") or ()):
        return None
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    by_name = [group for group in groups if _matches(names, group["targets"])]
    for group in by_name or [group for group in groups if "Linear" in group["targets"]]:
        found = classify({**group, "format": group.get("format") or config.get("format")})
        if config.get("transform_config") and isinstance(found, Dialect):
            return unsupported(found, "a transform_config")
        return found
    return None
