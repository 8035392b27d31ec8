"""Hook the plugin into vLLM. Runs in every process, so it imports nothing heavy."""

import os
import sys
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from vllm import envs

from vllm_kimi_plugin import __version__, settings
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.patches import compat, gauges, probes, weight_updates
from vllm_kimi_plugin.integration.patches.after_import import after_import
from vllm_kimi_plugin.integration.patches.overlays import install_overlays
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.selection.features import FEATURE_OF_METHOD, Feature, describe_gap

_QUANTIZATION = "vllm.model_executor.layers.quantization"
# The stock module of a quantization config, and ours.
_TAKEOVERS = {
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors": Feature.COMPRESSED_TENSORS,
    f"{_QUANTIZATION}.modelopt": Feature.MODELOPT,
    f"{_QUANTIZATION}.mxfp4": Feature.KIMI_K3,
    f"{_QUANTIZATION}.quark.quark": Feature.QUARK,
    f"{_QUANTIZATION}.auto_gptq": Feature.GPTQ,
    f"{_QUANTIZATION}.auto_awq": Feature.AWQ,
    f"{_QUANTIZATION}.inc.inc": Feature.AUTO_ROUND,
}


def _take_over(feature: Feature, _stock: ModuleType) -> None:
    name = "mxfp4" if feature == Feature.KIMI_K3 else feature.name.lower()
    with compat.needed_for(feature):
        import_module(f"vllm_kimi_plugin.integration.configs.{name}")


def _take_over_deepseek_v4(for_gpu: bool, stock: ModuleType) -> None:
    with compat.or_step_aside():
        if probes.probed_platform().is_cuda_alike() == for_gpu:
            _take_over(Feature.DEEPSEEK_V4, stock)


def _add_preflight(module: ModuleType) -> None:
    with compat.or_step_aside():
        verify = module.VllmConfig.try_verify_and_update_config

        @wraps(verify)
        def verify_then_preflight(config: Any) -> None:
            # vLLM calls it again for each copy of a config.
            model = getattr(config, "model_config", None)
            is_new = model is not None and not getattr(model, "config_updated", False)
            verify(config)
            if is_new and compat.usable():
                compat.check_version()
                with compat.or_step_aside():
                    probes.probe_layers()
                    import_module("vllm_kimi_plugin.integration.preflight").preflight(config)
            if is_new and not compat.usable():
                setattr(model, compat.STEPPED_ASIDE, True)

        module.VllmConfig.try_verify_and_update_config = verify_then_preflight


def _begin_engine(config: Any) -> None:
    # An engine that failed to start was never shut down.
    if state.engine_id != config.instance_id:
        state.release(config.instance_id)
    if hasattr(config.model_config, compat.STEPPED_ASIDE):
        state.stepped_aside = True
        return
    if hasattr(config.model_config, compat.HANDOVER):
        import_module("vllm_kimi_plugin.integration.patches.ray_workers").receive(config)
    method = config.model_config and config.model_config.quantization
    if (feature := FEATURE_OF_METHOD.get(method)) and (cause := probes.gap(feature)):
        reason = describe_gap(feature, cause)
        decisions.announce("quantized layers", method, settings.Backend.STOCK, "unknown", reason, fallback=True)


def _follow_worker(module: ModuleType) -> None:
    with compat.needed_for(Feature.WORKERS):
        initialize, shut_down = module.WorkerBase.__init__, module.WorkerWrapperBase.shutdown

        @wraps(initialize)
        def initialize_then_receive(worker: Any, *arguments: Any, **named: Any) -> None:
            initialize(worker, *arguments, **named)
            with compat.needed_for(Feature.WORKERS):
                config = worker.vllm_config
                with compat.or_step_aside():
                    _begin_engine(config)

        @wraps(shut_down)
        def shut_down_then_release(wrapper: Any) -> None:
            try:
                shut_down(wrapper)
            finally:
                with compat.needed_for(Feature.WORKERS):
                    if wrapper.worker is None or wrapper.worker.vllm_config.instance_id == state.engine_id:
                        for updates in state.updates:
                            updates.shut_down()
                        state.release()

        module.WorkerBase.__init__, module.WorkerWrapperBase.shutdown = initialize_then_receive, shut_down_then_release


def _join_stages(module: ModuleType) -> None:
    with compat.needed_for(Feature.STAGES):
        create = module.BaseModelLoader.create_model

        @wraps(create)
        def create_together(loader: Any, vllm_config: Any, *arguments: Any, **named: Any) -> Any:
            # A later model is a draft, which only the last stage builds.
            is_first, state.has_model = not state.has_model, True
            is_shared = is_first and compat.usable() and vllm_config.parallel_config.pipeline_parallel_size > 1
            if not is_shared or probes.gap(Feature.STAGES) or vllm_config.quant_config is None:
                return create(loader, vllm_config, *arguments, **named)
            with import_module("vllm_kimi_plugin.integration.ranks").stages_together(vllm_config.model_config.is_moe):
                return create(loader, vllm_config, *arguments, **named)

        module.BaseModelLoader.create_model = create_together


def _keep_safe_path(registry: ModuleType) -> None:
    """vLLM inspects a model's class in a new Python, which would import from the working directory again."""
    with compat.needed_for(Feature.DRY_RUN):
        registry._SUBPROCESS_COMMAND.insert(1, "-P")


@cache
def install() -> None:
    """Arrange for each patch to be applied as its module of vLLM's is imported."""
    compat.check_version()
    with compat.or_step_aside():
        # Known variables pass vLLM's validation, reach Ray workers, and key the compile cache. Paths should not key it.
        for name in settings.VARIABLES:
            envs.environment_variables[name] = (lambda: None) if name in settings.PATHS else partial(os.getenv, name)
        # Not read from the environment: a compiled graph is good only for the kernels it was traced with.
        envs.environment_variables["VLLM_KIMI_RESOLVED"] = lambda: f"{__version__} {decisions.fingerprint()}"

    for stock, feature in _TAKEOVERS.items():
        after_import(stock, partial(_take_over, feature))
    after_import("vllm.models.deepseek_v41.quant_config", partial(_take_over_deepseek_v4, True))
    after_import("vllm.models.deepseek_v4.quant_config", partial(_take_over_deepseek_v4, False))
    after_import("vllm.config.vllm", _add_preflight)
    after_import("vllm.v1.worker.worker_base", _follow_worker)
    after_import("vllm.model_executor.model_loader.base_loader", _join_stages)
    after_import("vllm.model_executor.model_loader.base_loader", weight_updates.add_to_loader)
    after_import("vllm.v1.worker.gpu_worker", weight_updates.add_to_worker)
    after_import("vllm.v1.engine.core", gauges.add_to_engine)
    after_import("vllm.v1.engine.core_client", gauges.add_to_client)
    if sys.flags.safe_path:
        after_import("vllm.model_executor.models.registry", _keep_safe_path)
    install_overlays()
