"""What to do when vLLM has changed, and its private symbols. See docs/dev/patches.md."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import vllm

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.integration.patches import probes
from vllm_kimi_plugin.integration.patches.probes import shows_a_change
from vllm_kimi_plugin.integration.patches.versions import SUPPORTED, release_of
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.selection.features import Feature, describe_gap
from vllm_kimi_plugin.settings import SELF_CHECK, read_settings

HANDOVER = "kimi_plugin_handover"
"""An attribute of the model's config, for Ray's workers."""
STEPPED_ASIDE = "kimi_plugin_stepped_aside"
"""Another, which tells the workers that the preflight stepped aside."""


def usable() -> bool:
    """Say whether the plugin is still in charge, and has not stepped aside."""
    return not state.stepped_aside


def _is_supported() -> bool:
    """Say whether this vLLM is a release that the plugin was tested with."""
    return release_of(vllm.__version__) in SUPPORTED


@cache
def _warn_once(message: str) -> None:
    logger.warning("vllm-kimi: %s", message)


def check_version() -> None:
    """Warn once if this release of vLLM is not one that the plugin was tested with."""
    if not _is_supported():
        _warn_once(
            f"vLLM {vllm.__version__} is untested: the plugin was tested with {', '.join(SUPPORTED)}. It does without "
            "what this vLLM lacks, but may not find every difference. `vllm-kimi check` and `rehearse` try it."
        )


def warn_of_gap(feature: Feature, cause: str) -> None:
    """Say once that a feature is lost, unless this release is known never to have had it."""
    if feature not in SUPPORTED.get(release_of(vllm.__version__), ()):
        _warn_once(describe_gap(feature, cause))


def refuse_stock(cause: str) -> None:
    """Raise if the user's settings forbid leaving the checkpoint to vLLM."""
    if read_settings().names_a_backend:
        raise PluginError(f"the backend that was asked for cannot run: {cause}")
    if read_settings().strict_self_check:
        raise PluginError(f"{SELF_CHECK}=strict allows no fallback: {cause}")


@contextmanager
def needed_for(feature: Feature) -> Iterator[None]:
    """If vLLM is not as the block expects, leave the block and do without that feature. Our own bugs are raised."""
    try:
        yield
    except Exception as error:
        if not shows_a_change(error, _is_supported()):
            raise
        cause = probes.found_gaps.setdefault(feature, f"vLLM has changed ({type(error).__name__}: {error})")
        warn_of_gap(feature, cause)


@contextmanager
def or_step_aside() -> Iterator[None]:
    """If vLLM is not as the block expects, leave the block and every later layer to stock. Our own bugs are raised."""
    try:
        yield
    except Exception as error:
        is_tested = _is_supported()
        if not shows_a_change(error, is_tested):
            raise
        cause = f"vLLM {vllm.__version__} is not built as the plugin expects ({type(error).__name__}: {error})"
        if is_tested:
            cause += ". Unless this vLLM was patched, that is a bug of the plugin's; please report it"
        refuse_stock(cause)
        if usable():
            outcome = "builds the remaining layers" if state.engine_id else "runs as it would without the plugin"
            logger.warning("vllm-kimi: stepping aside, so vLLM %s: %s", outcome, cause)
            logger.log(logging.WARNING if is_tested else logging.DEBUG, "vllm-kimi: this is where", exc_info=True)
        state.stepped_aside = True


def expert_routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def target_experts(config: Any) -> None:
    """Make a compressed-tensors config's "Linear" target cover experts, as stock does before it looks."""
    config._add_fused_moe_to_target_scheme_map()


def quark_layer_config(config: Any, prefix: str, layer: Any) -> Any:
    """Return the part of a Quark config that matches this layer."""
    return config._find_matched_config(prefix, type(layer))


def refresh_aiter_flags() -> None:
    """Make vLLM read AITER's variables again, which it otherwise does only at import."""
    from vllm._aiter_ops import rocm_aiter_ops

    rocm_aiter_ops.refresh_env_variables()
    # This module imports AITER's passes only if it is on by then.
    passes = sys.modules.get("vllm.compilation.passes.pass_manager")
    if passes and rocm_aiter_ops.is_enabled() and not hasattr(passes, "RocmAiterAllReduceFusionPass"):
        importlib.reload(passes)


def aiter_verifies_drafts(ranks: int, interleave: int, heads: int) -> bool:
    """Ask vLLM whether AITER's attention can verify draft tokens with DCP. `heads` are those of all its ranks."""
    from vllm.v1.attention.backends.mla import rocm_aiter_mla as mla

    has_assembly = mla._asm_dcp_verify_configured(ranks, interleave, True) and mla._asm_dcp_verify_heads(heads)
    # The last one imports AITER.
    return bool(
        has_assembly
        or mla._triton_dcp_verify_supported(ranks, interleave)
        or mla._segmented_dcp_verify_supported(ranks, interleave)
    )


def abandon_update(module: Any) -> None:
    """Give a module its own tensors back, and drop what vLLM has held back for it from an update that failed."""
    from vllm.model_executor.model_loader.reload import layerwise

    info = layerwise.get_layerwise_info(module)
    if info.can_load():
        layerwise._place_kernel_tensors(module, info)
        info.reset()


@contextmanager
def with_parameters(module: Any, parameters: dict[str, Any]) -> Iterator[None]:
    """Let a module seem to have these parameters and no others, also where it has set their names to None."""
    own, hiding = module._parameters, {name: vars(module).pop(name) for name in parameters if name in vars(module)}
    module._parameters = parameters
    try:
        yield
    finally:
        module._parameters = own
        vars(module).update(hiding)
