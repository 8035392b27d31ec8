"""Settle an engine's attention from its architecture, and refuse options that vLLM cannot run together."""

import os
from dataclasses import replace
from typing import Any

from vllm import envs

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.integration.deployment import parallelism_of
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.patches import compat, probes, versions
from vllm_kimi_plugin.integration.pending import Changes
from vllm_kimi_plugin.models.parts import Cache, Model
from vllm_kimi_plugin.selection.attention import AITER_MLA, AttentionRequest, select_attention
from vllm_kimi_plugin.selection.combinations import combination_obstacle
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.memory import Sizer, shared_page
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.settings import BACKEND, Backend, Settings


def _request(config: Any, arch: Architecture, model: Model, settings: Settings) -> AttentionRequest:
    cache, speculation, parallel = config.cache_config, config.speculative_config, config.parallel_config
    backend, context = config.attention_config.backend, parallel.decode_context_parallel_size
    may_switch = settings.backend != Backend.STOCK and not envs.VLLM_BATCH_INVARIANT
    request = AttentionRequest(
        arch,
        model.attention,
        model.heads // parallel.tensor_parallel_size,
        model.is_moe,
        cache.cache_dtype,
        speculative_method=speculation and speculation.method,
        speculative_tokens=speculation.num_speculative_tokens if speculation else 0,
        context_parallel=context > 1,
        aiter_installed=Device.current.has_aiter(),
        may_switch=may_switch and not probes.gap(Feature.AITER),
        switches={name: getattr(envs, name) for name in (AITER, AITER_MLA) if name in os.environ},
        backend=backend and backend.name,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        repeatable=envs.VLLM_BATCH_INVARIANT,
    )
    if not (request.aiter_installed and speculation and context > 1):
        return request
    if cause := probes.gap(Feature.DCP_DRAFTS):
        compat.warn_of_gap(Feature.DCP_DRAFTS, cause)
        return replace(request, verifies_with_context=False)
    sharing = context, versions.interleave_with_a_draft(config), request.heads * context
    return replace(request, verifies_with_context=Device.current.aiter_verifies_drafts(*sharing))


def _with_draft_cache(model: Model, speculation: Any) -> Model:
    """Give the model the cache of a DSpark draft that is published apart and has grouped-query attention."""
    draft = speculation and speculation.method == "dspark" and speculation.draft_model_config
    if not draft or draft.use_mla:
        return model
    window = getattr(draft.hf_text_config, "sliding_window", None) or 0
    return replace(model, drafts=((Cache(2 * draft.get_head_size(), draft.get_total_num_kv_heads(), window=window),),))


def _refuse_what_is_fatal(config: Any, model: Model, request: AttentionRequest, settings: Settings) -> None:
    layout = parallelism_of(config)._replace(context=config.parallel_config.decode_context_parallel_size)
    obstacle = combination_obstacle(_with_draft_cache(model, config.speculative_config), request, layout)
    # The rules are for the Kimi and DeepSeek models that `plan` sizes from their configs.
    if not obstacle or model.attention == "gqa" or not model.has_known_cache:
        return
    general = combination_obstacle(model, replace(request, speculative_method=None), layout)
    obstacle, draft = (general, None) if general else (obstacle, request.speculative_method)
    if settings.backend != Backend.STOCK and versions.has_known_limits(model.attention, draft):
        raise PluginError(f"this deployment would fail after loading: {obstacle}. {BACKEND}=stock lets vLLM try.")
    logger.warning("vllm-kimi: vLLM is likely to fail: %s", obstacle)


def settle_attention(config: Any, arch: Architecture, sizer: Sizer, settings: Settings, changes: Changes) -> None:
    """Plan AITER's switches for the model's attention, or raise if nothing can run it."""
    request = _request(config, arch, sizer.model, settings)
    _refuse_what_is_fatal(config, sizer.model, request, settings)
    try:
        choice = select_attention(request)
    except PluginError as error:
        # With no setting to blame on Hopper, vLLM may know a backend that we do not, and it refuses in time.
        if settings.backend != Backend.STOCK and (arch.is_amd or request.backend or request.block_size):
            raise
        logger.warning("vllm-kimi: vLLM is likely to fail: %s", error)
        return
    if choice.backend:
        value_bytes = 1 if request.kv_dtype.startswith("fp8") else sizer.itemsize
        tensor = config.parallel_config.tensor_parallel_size
        least, _ = shared_page(sizer.caches(1)[0], tensor, value_bytes, request.speculative_tokens)
        block_size = max(least, choice.block_size or 0)
        changes.log_lines.append(f"attention: backend={choice.backend} block_size={block_size} ({choice.reason})")
    changes.variables |= {name: str(int(value)) for name, value in choice.switches.items()}
