"""The check of vLLM's version, what to do when it has changed, and its private symbols. See docs/patches.md."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import vllm

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.integration.patches.probes import call_if_it_fits, shows_a_change
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.settings import SELF_CHECK, read_settings

TESTED_VERSION = "0.35.0"
HANDOVER = "kimi_plugin_handover"
"""An attribute of the model's config, for Ray's workers."""


def usable() -> bool:
    """Say whether the plugin is still in charge, and has not stepped aside."""
    return not state.stepped_aside


def _is_tested(version: str) -> bool:
    # ROCm's builds add a local part, as in 0.35.0+rocm720.
    return version.partition("+")[0] == TESTED_VERSION


@cache
def _warn_of(version: str) -> None:
    logger.warning(
        "vllm-kimi: vLLM %s is untested: the plugin was tested with %s. It steps aside where it finds a difference, "
        "but may not find them all. `vllm-kimi check` and `vllm-kimi rehearse` try this version.",
        version, TESTED_VERSION,
    )  # fmt: skip


def check_version() -> None:
    if not _is_tested(vllm.__version__):
        _warn_of(vllm.__version__)


@contextmanager
def or_step_aside() -> Iterator[None]:
    """If vLLM is not as the block expects, leave the block and every later layer to stock. Our own bugs are raised."""
    try:
        yield
    except Exception as error:
        is_tested = _is_tested(vllm.__version__)
        if not shows_a_change(error, is_tested):
            raise
        cause = f"vLLM {vllm.__version__} is not built like {TESTED_VERSION} ({type(error).__name__}: {error})"
        if is_tested:
            cause += ". Unless this vLLM was patched, that is a bug of the plugin's; please report it"
        if read_settings().names_a_backend:
            raise PluginError(f"the backend that was asked for cannot run: {cause}") from error
        if read_settings().strict_self_check:
            raise PluginError(f"{SELF_CHECK}=strict allows no fallback: {cause}") from error
        if usable():
            logger.warning("vllm-kimi: stepping aside, so vLLM runs as it would without the plugin: %s", cause)
            logger.log(logging.WARNING if is_tested else logging.DEBUG, "vllm-kimi: this is where", exc_info=True)
        state.stepped_aside = True


def expert_routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def target_experts(config: Any) -> None:
    """Make a compressed-tensors config's "Linear" target cover experts, as stock does before it looks."""
    call_if_it_fits(config._add_fused_moe_to_target_scheme_map)


def modelopt_recipe(config: Any, prefix: str) -> dict[str, Any]:
    """Return the fields that a mixed-precision ModelOpt config has for this layer."""
    fields = ("quant_algo", "group_size", "weight_scale_encoding")
    return {field: call_if_it_fits(config._resolve_layer_field, prefix, field) for field in fields}


def quark_layer_config(config: Any, prefix: str, layer: Any) -> Any:
    """Return the part of a Quark config that matches this layer."""
    return call_if_it_fits(config._find_matched_config, prefix, type(layer))


def refresh_aiter_flags() -> None:
    """Make vLLM read AITER's variables again, which it otherwise does only at import."""
    from vllm._aiter_ops import rocm_aiter_ops

    call_if_it_fits(rocm_aiter_ops.refresh_env_variables)
    # This module imports AITER's passes only if it is on by then.
    passes = sys.modules.get("vllm.compilation.passes.pass_manager")
    if passes and rocm_aiter_ops.is_enabled() and not hasattr(passes, "RocmAiterAllReduceFusionPass"):
        importlib.reload(passes)
