"""Every field of a quantization config that a dialect reads, and what it must be."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_kimi_plugin.schema import FLAG, OBJECT, TEXT, Check, kind, list_of, map_of, one_of, pattern, record, whole

_NAMES, _PATTERNS = list_of(TEXT), list_of(pattern)
_GROUP_SIZE = whole(-1)
_SHARED = record(
    quant_method=TEXT,
    kv_cache_scheme=kind("an object or a string", lambda value: isinstance(value, Mapping | str)),
    quantization=OBJECT,
    never_null=["quantization"],
)

_NUMBERS = record(
    type=one_of("int", "float"),
    num_bits=whole(1, 32),
    strategy=one_of("tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"),
    group_size=_GROUP_SIZE,
    symmetric=FLAG,
    dynamic=one_of(True, False, "local"),
    actorder=one_of(True, False, "group", "weight", "dynamic", "static"),
    required=["type", "num_bits"],
    never_null=["symmetric"],
)
_GROUP = record(
    targets=_PATTERNS,
    format=TEXT,
    weights=_NUMBERS,
    input_activations=_NUMBERS,
    output_activations=OBJECT,
    required=["targets"],
)
_COMPRESSED = {"config_groups": map_of(_GROUP), "format": TEXT, "ignore": _PATTERNS, "transform_config": OBJECT}


def _modelopt_group_size(value: Any, path: str) -> None:
    """vLLM takes it in quotes too."""
    _GROUP_SIZE(int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value, path)


_RECIPE = {"quant_algo": TEXT, "group_size": _modelopt_group_size, "weight_scale_encoding": TEXT}
_EXCLUSIONS = {"ignore": _NAMES, "exclude_modules": _NAMES}


def _modelopt(value: Any, path: str) -> None:
    if "quantization" in value:
        value, path = value["quantization"], f"{path}.quantization"
    is_mixed = str(value.get("quant_algo")).upper() == "MIXED_PRECISION"
    record(
        ["quant_algo", *["quantized_layers"] * is_mixed],
        (),
        **_RECIPE,
        **_EXCLUSIONS,
        quantized_layers=map_of(record(["quant_algo"], (), **_RECIPE)),
        config_groups=map_of(record(input_activations=OBJECT)),
        kv_cache_quant_algo=kind("a string or an object", lambda value: isinstance(value, Mapping | str)),
    )(value, path)


_STAGE = record(
    dtype=kind("a type such as fp4", lambda value: isinstance(value, str) and re.match(r"\D*[1-9]\d?(?!\d)", value)),
    qscheme=TEXT,
    group_size=_GROUP_SIZE,
    scale_format=TEXT,
    symmetric=FLAG,
    ch_axis=whole(-8, 8),
    is_scale_quant=FLAG,
    required=["dtype", "qscheme"],
)
_OBJECTS = list_of(OBJECT, or_one=True)
_QUARK_LAYER = record(
    weight=list_of(_STAGE, or_one=True), input_tensors=_OBJECTS, output_tensors=_OBJECTS, bias=_OBJECTS
)

_BITS = whole(1, 32)
_OVERRIDES = {"bits": _BITS, "sym": FLAG, "desc_act": FLAG, "data_type": TEXT}
_ANY_GROUPS = list_of(_GROUP_SIZE, or_one=True)
_BLOCKS = list_of(list_of(TEXT, or_one=True), or_one=True)


def _qweight(value: Any, path: str) -> None:
    record(group_size=kind("a whole number", lambda size: size != []))(value, path)
    overrides = record((), (), **_OVERRIDES, group_size=_ANY_GROUPS)
    rules = map_of(overrides, key=lambda rule, where: pattern(f"re:{re.sub('^[-+]:', '', rule)}", where))
    record(
        ["w_bit" if "w_bit" in value else "bits"], (), **_OVERRIDES, w_bit=_BITS, zero_point=FLAG, lm_head=FLAG,
        group_size=_ANY_GROUPS, q_group_size=_GROUP_SIZE, dynamic=rules,
        **dict.fromkeys(("checkpoint_format", "format", "version", "packing_format"), TEXT),
        **dict.fromkeys(("modules_in_block_to_quantize", "block_name_to_quantize", "to_quant_block_names"), _BLOCKS),
        modules_to_not_convert=_NAMES, extra_config=map_of(overrides),
    )(value, path)  # fmt: skip


_METHODS: dict[str | None, Check] = {
    "compressed-tensors": record(["config_groups"], (), **_COMPRESSED),
    "kimi-k3": record((), (), **_COMPRESSED),
    "modelopt": _modelopt,
    **dict.fromkeys(("gptq", "awq", "auto-round"), _qweight),
    "quark": record(
        global_quant_config=_QUARK_LAYER,
        layer_quant_config=map_of(_QUARK_LAYER, key=pattern),
        exclude=_PATTERNS,
        export=record(pack_method=TEXT, weight_format=TEXT),
        algo_config=list_of(record(name=TEXT), or_one=True),
        required=["global_quant_config", "export"],
    ),
    "fp8": record(
        (),
        ["expert_dtype"],
        **_RECIPE,
        **_EXCLUSIONS,
        ignored_layers=_NAMES,
        modules_to_not_convert=_NAMES,
        weight_block_size=list_of(whole(1)),
        expert_dtype=one_of("fp4", "fp8"),
        moe_quant_algo=TEXT,
    ),
}


def check_fields(method: str | None, quantization: Mapping[str, Any]) -> None:
    _SHARED(quantization, "quantization_config")
    _METHODS.get(method, OBJECT)(quantization, "quantization_config")
