"""Pick the description for a config."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models import deepseek_v3, deepseek_v4, gqa, kimi_k3
from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.parts import Model

_FAMILIES = {
    **dict.fromkeys(("kimi_k2", "kimi_k25", "deepseek_v3", "deepseek_v32"), deepseek_v3),
    **dict.fromkeys(("kimi_k3", "kimi_linear"), kimi_k3),
    "deepseek_v4": deepseek_v4,
    **dict.fromkeys(("llama", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "granitemoe"), gqa),
}


def is_known(model_type: object) -> bool:
    """Whether it should be possible to size it. New versions of Kimi and DeepSeek count."""
    return str(model_type) in _FAMILIES or bool(re.fullmatch(r"(kimi_k|deepseek_v)\d+", str(model_type)))


def describe_model(config: Mapping[str, Any]) -> Model:
    model_type = config.get("model_type")
    family = _FAMILIES.get(str(model_type))
    if family is None:
        raise PluginError(f"cannot size a model with model_type={model_type!r}; known are {', '.join(_FAMILIES)}")
    try:
        model: Model = family.describe(Builder(config))
    except PluginError:
        raise
    except KeyError as error:
        raise PluginError(f"the config lacks {error}") from error
    except (AttributeError, IndexError, TypeError, ValueError, re.error) as error:
        raise PluginError(f"the config has a value of the wrong kind: {error}") from error
    return model
