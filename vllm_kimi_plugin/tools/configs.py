"""Find a model's config as a user names it, and read what the tools need of any architecture's."""

import os
import sys
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.lookup import quantization_of
from vllm_kimi_plugin.models.files import read_json
from vllm_kimi_plugin.schema import NUMBER
from vllm_kimi_plugin.storage import expand_home

_CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
_SECOND_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Older tools keep their settings only there."""


def _download_configs(repository: str) -> Path:
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(repository, _CONFIG))
    except (OSError, ValueError, EntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise PluginError(
            f"{repository} is no file or folder here, and the hub has no {_CONFIG} for it: {cause}"
        ) from error
    is_quantized = bool(quantization_of(read_json(path)))
    for name in (MODELOPT_CONFIG, *(() if is_quantized else _SECOND_FILES)):
        try:
            hf_hub_download(repository, name)
        except (OSError, EntryNotFoundError) as error:
            # A mirror's plain 404 arrives as the cause of a LocalEntryNotFoundError.
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            is_absent = response is not None and response.status_code == HTTPStatus.NOT_FOUND
            # Without that file, a quantized checkpoint would pass for an unquantized one.
            if not (is_absent or constants.HF_HUB_OFFLINE or is_quantized):
                raise PluginError(
                    f"the hub did not say whether {repository} has a {name}. "
                    "Try again, or set HF_HUB_OFFLINE=1 to go by the cache."
                ) from error
    return path


def find_config(model: str) -> Path:
    """Return the path of the config. `model` is a folder, a JSON file or a hub id."""
    path = expand_home(model)
    if path.is_dir():
        return path / _CONFIG
    is_hub_id = model.count("/") == 1 and model[0] not in "/.~" and path.suffix != ".json"
    return _download_configs(model) if is_hub_id and not path.exists() else path


def with_modelopt_config(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """ModelOpt may keep its settings in a second file, which counts only if the first has none."""
    second = path.with_name(MODELOPT_CONFIG)
    if quantization_of(config) or not os.path.lexists(second):
        return config
    return {**config, "quantization_config": read_json(second)}


def read_config(path: Path) -> dict[str, Any]:
    """Return the config in that file, with its quantization config wherever that is kept."""
    config = with_modelopt_config(read_json(path), path)
    for name, method in _SECOND_FILES.items():
        if not quantization_of(config) and path.with_name(name).exists():
            fields = read_json(path.with_name(name))
            # AWQ's tools use either file's name.
            is_awq = fields.keys() & {"w_bit", "q_group_size", "zero_point"}
            config["quantization_config"] = {"quant_method": "awq" if is_awq else method, **fields}
    return config


def unnamed_method(path: Path) -> str | None:
    """Return the quantization that only a second file tells of. vLLM reads that file only with `--quantization`."""
    if quantization_of(with_modelopt_config(read_json(path), path)):
        return None
    return quantization_of(read_config(path)).get("quant_method")


def edits_for_vllm(config: Mapping[str, Any]) -> dict[str, Any]:
    """SGLang's copy of V4 has a type of its own, and FP8 experts. `--hf-overrides` comes too late for that type."""
    if config.get("model_type") != "deepseek_ref":
        return {}
    return {"model_type": "deepseek_v4", "expert_dtype": config.get("expert_dtype", "fp8")}


def text_size(config: Mapping[str, Any], key: str) -> int:
    """Return a size of the text model, or 0 if the config does not say."""
    text = config.get("text_config")
    value = (text if isinstance(text, Mapping) and text else config).get(key)
    return value if type(value) is int and value > 0 else 0


def longest_sequence(config: Mapping[str, Any]) -> int:
    """Return the longest sequence as vLLM derives it, or 0 if the config does not say."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    is_stretched = isinstance(rope, Mapping) and rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
    factor = rope.get("factor", 1) if rope and is_stretched else 1
    NUMBER(factor, "rope factor")
    return int(min(text_size(config, "max_position_embeddings"), sys.maxsize) * (factor or 1))
