"""How a module is stored, from the config alone. In the engine, vLLM matches the names."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from vllm_kimi_plugin.errors import PluginError, UnknownModelError
from vllm_kimi_plugin.formats.dialects import _fields, compressed_tensors, deepseek_v4, gptq, modelopt, quark
from vllm_kimi_plugin.formats.dialects.dialect import FP8_BLOCK, FP8_TENSOR, Scheme, Uncovered
from vllm_kimi_plugin.schema import OBJECT, record

_K3_TYPES = ("kimi_k3", "kimi_k31")
_PLACES = record(quantization_config=OBJECT, text_config=record(quantization_config=OBJECT))


def quantization_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    _PLACES(config, "")
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def _method(config: Mapping[str, Any], quantization: Mapping[str, Any]) -> str | None:
    """vLLM renames the methods of K3, V4 and ModelOpt as it reads their configs."""
    method = str(quantization.get("quant_method")).lower()
    if config.get("model_type") in _K3_TYPES and quantization.get("format") == "mxfp4-pack-quantized":
        return compressed_tensors.KIMI_K3.source
    if method in (compressed_tensors.SOURCE, quark.SOURCE, *gptq.SOURCES):
        return method
    if method.startswith(modelopt.SOURCE) or "quantization" in quantization:
        return modelopt.SOURCE
    return "fp8" if method in ("fp8", "deepseek_v4_fp8") else None


def check_quantization(config: Mapping[str, Any]) -> None:
    """Names any field that `scheme_of` could not read."""
    quantization = quantization_of(config)
    _fields.check_fields(_method(config, quantization), quantization)


def scheme_of(config: Mapping[str, Any], names: Sequence[str], is_expert: bool) -> Scheme | None:
    """Return a module's scheme, or None if it is not quantized. `names` are all that a config may call the module."""
    quantization = quantization_of(config)
    if not quantization:
        return None
    method = _method(config, quantization)
    if method == compressed_tensors.KIMI_K3.source:
        return compressed_tensors.kimi_k3_scheme(quantization) if is_expert else None
    if method == compressed_tensors.SOURCE:
        return compressed_tensors.scheme_of(quantization, names)
    if method == modelopt.SOURCE:
        return modelopt.scheme_of(quantization, names)
    if method == quark.SOURCE:
        return quark.scheme_of(quantization, names)
    if method in gptq.SOURCES:
        return gptq.scheme_of(method, quantization, names)
    if method is None:
        name = quantization.get("quant_method")
        raise UnknownModelError(f"cannot size a checkpoint whose quantization_config has quant_method={name!r}")
    if set(names) & set(quantization.get("ignored_layers") or quantization.get("modules_to_not_convert") or ()):
        return None
    if is_expert and config.get("model_type") in deepseek_v4.MODEL_TYPES:
        return deepseek_v4.experts_scheme(config, names[0])
    return FP8_BLOCK if quantization.get("weight_block_size") else FP8_TENSOR


def one_scheme(parts: Mapping[str, Scheme | None]) -> Scheme | None:
    """Return the scheme of modules that vLLM fuses into one. Raise for a mix that no kernel of vLLM's takes either."""
    schemes = [scheme for scheme in parts.values() if scheme and scheme.source in gptq.SOURCES]
    if len(schemes) == len(parts) and len(set(schemes)) > 1:
        bits = fmean(scheme.bits if isinstance(scheme, Uncovered) else 4 for scheme in schemes)
        reason = "the kernels do not take mixed widths, groups or zero points within a layer"
        return Uncovered("int-mixed", reason, bits, schemes[0].source, scale_bits=20 / 128)
    if len(set(parts.values())) > 1:
        listing = ", ".join(f"{name} is {scheme.name if scheme else 'not quantized'}" for name, scheme in parts.items())
        raise PluginError(
            f"modules that vLLM fuses must be quantized alike, but the quantization config says: {listing}"
        )
    return next(iter(parts.values()))
