"""Pick the description for a config."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_kimi_plugin.errors import PluginError, UnknownModelError
from vllm_kimi_plugin.formats.dialects.lookup import check_quantization
from vllm_kimi_plugin.models import _fields, deepseek_v3, deepseek_v4, gqa, kimi_k3
from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.parts import Model

_FAMILIES = {
    **dict.fromkeys(("kimi_k2", "kimi_k25", "deepseek_v3", "deepseek_v32"), deepseek_v3),
    **dict.fromkeys(("kimi_k3", "kimi_k31", "kimi_linear"), kimi_k3),
    **dict.fromkeys(("deepseek_v4", "deepseek_v41"), deepseek_v4),
    **dict.fromkeys(("llama", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "granitemoe"), gqa),
}


def is_known(model_type: object) -> bool:
    """Return whether the plugin should be able to size this model. New versions of Kimi and DeepSeek count."""
    return str(model_type) in _FAMILIES or bool(re.fullmatch(r"(kimi_k|deepseek_v)\d+", str(model_type)))


def describe_model(config: Mapping[str, Any], is_amd: bool = False) -> Model:
    model_type = config.get("model_type")
    family = _FAMILIES.get(str(model_type))
    if family is None:
        known = ", ".join(_FAMILIES)
        raise UnknownModelError(f"cannot size a model with model_type={model_type!r}; known are {known}")
    _fields.check_fields(config)
    check_quantization(config)
    if model_type == "deepseek_v41":  # vLLM flattens it like this.
        config = {**(config.get("text_config") or {}), **config, "text_config": None}
    try:
        model: Model = family.describe(Builder(config, is_amd))
    except PluginError:
        raise
    # A field that the checks do not know yet must not stop a server, which can do without a description.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise PluginError(f"the config has a value of the wrong kind: {error!r}") from error
    return model
