"""Checkpoints written by compressed-tensors and llm-compressor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered

_INT4 = Dialect(INT4, "weight_packed", torch.int32, stores_shape=True)
_MXFP4 = Dialect(MXFP4, "weight_packed")
_NVFP4 = Dialect(NVFP4, "weight_packed", tensor_scale="weight_global_scale", tensor_scale_divides=True)


def _unsupported_field(scheme: Mapping[str, Any], dialect: Dialect) -> str | None:
    weights, inputs = scheme["weights"], scheme.get("input_activations")
    strategy, storage = {
        INT4: ("group", "pack-quantized"),
        MXFP4: ("group", "mxfp4-pack-quantized"),
        NVFP4: ("tensor_group", "nvfp4-pack-quantized"),
    }[dialect.format]
    if weights.get("group_size") != dialect.format.group_size:
        return f"group_size={weights.get('group_size')}"
    if (weights.get("strategy") or "group") != strategy:
        return f"strategy={weights['strategy']}"
    if not weights.get("symmetric", True):
        return "symmetric=false (zero points)"
    if weights.get("actorder") in ("group", "dynamic", True):
        return f"actorder={weights['actorder']}"
    if scheme.get("format") != storage:
        return f"format={scheme.get('format')}"
    if scheme.get("output_activations"):
        return "output_activations"
    if inputs and (dialect.format == INT4 or not inputs.get("dynamic")):
        return "these input_activations"
    return None


def classify(scheme: Mapping[str, Any]) -> Dialect | Uncovered:
    """`scheme` is one of `config_groups` as JSON, with its `format` filled in."""
    weights = scheme["weights"]
    name = f"{'int' if weights['type'] == 'int' else 'fp'}{weights['num_bits']}"
    if weights["num_bits"] != 4:
        return Uncovered(name, "the weights are not 4-bit", four_bit=False)
    dialect = _INT4 if name == "int4" else _NVFP4 if weights.get("strategy") == "tensor_group" else _MXFP4
    if field := _unsupported_field(scheme, dialect):
        return Uncovered(dialect.format.name, f"the kernels do not take {field}", four_bit=True)
    if not scheme.get("input_activations"):
        return dialect
    return replace(dialect, weight_only=False, unused_scalars=("input_global_scale",) if dialect is _NVFP4 else ())
