"""Every private symbol of vLLM's that the plugin relies on, and what to do when one has moved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import vllm

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.decisions import logger
from vllm_kimi_plugin.settings import read_settings

TESTED_VERSION = "0.35.0"

_stepped_aside = False


def usable() -> bool:
    return not _stepped_aside


@contextmanager
def or_step_aside() -> Iterator[None]:
    """If vLLM is not as the block expects, leave the block and every later layer to stock."""
    global _stepped_aside
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        cause = f"vLLM {vllm.__version__} is not built like {TESTED_VERSION} ({type(error).__name__}: {error})"
        if read_settings().names_a_backend:
            raise PluginError(f"the backend that was asked for cannot run: {cause}") from error
        if usable():
            logger.warning("vllm-kimi: stepping aside, so vLLM runs as it would without the plugin: %s", cause)
            logger.debug("vllm-kimi: this is where", exc_info=True)
        _stepped_aside = True


def probe_layers() -> None:
    """Raise now for what would otherwise be missed only after the weights have loaded."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    _ = RoutedExperts._expert_routing_tables


def expert_routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def target_experts(config: Any) -> None:
    """Make a compressed-tensors config's "Linear" target cover experts, as stock does before it looks."""
    config._add_fused_moe_to_target_scheme_map()


def modelopt_recipe(config: Any, prefix: str) -> dict[str, Any]:
    fields = ("quant_algo", "group_size", "weight_scale_encoding")
    return {field: config._resolve_layer_field(prefix, field) for field in fields}


def quark_layer_config(config: Any, prefix: str, layer: Any) -> Any:
    return config._find_matched_config(prefix, type(layer))


def refresh_aiter_flags() -> None:
    """vLLM reads AITER's variables once, at import."""
    from vllm._aiter_ops import rocm_aiter_ops

    rocm_aiter_ops.refresh_env_variables()
