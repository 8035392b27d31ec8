"""Route vLLM's calls for a weight update through `loading.updates`, for the models that have layers of the plugin's."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.patches import compat, probes
from vllm_kimi_plugin.integration.patches.temporary import pinned_variable
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.settings import BACKEND, Backend


def add_to_loader(module: ModuleType) -> None:
    """Follow each model from its creation, since its first load shows what an update has to bring."""
    with compat.needed_for(Feature.UPDATES):
        create = module.BaseModelLoader.create_model

        @wraps(create)
        def create_then_follow(loader: Any, vllm_config: Any, *arguments: Any, **named: Any) -> Any:
            is_draft = state.has_model
            model = create(loader, vllm_config, *arguments, **named)
            if state.converted:
                # Since 0.35, vLLM may write an update straight into the tensors, as if they had kept their layout.
                state.until_release.enter_context(pinned_variable("VLLM_RELOAD_MODE", "layerwise"))
                if not probes.gap(Feature.UPDATES):
                    import_module("vllm_kimi_plugin.integration.loading.updates").follow(model, vllm_config, is_draft)
            return model

        module.BaseModelLoader.create_model = create_then_follow


def _as_step(call: Callable[..., Any], is_last: bool) -> Callable[..., Any]:
    @wraps(call)
    def step(*arguments: Any, **named: Any) -> Any:
        for updates in state.updates:
            updates.notice_start()
        try:
            result = call(*arguments, **named)
        except BaseException as error:
            for updates in state.updates:
                updates.abandon(error)
            raise
        for updates in state.updates if is_last else ():
            updates.finish()
        return result

    return step


def add_to_worker(module: ModuleType) -> None:
    """Check each update as it ends, and let no batch run on what a failed one has left."""
    with compat.needed_for(Feature.UPDATES):
        cls = module.Worker
        reload = _as_step(cls.reload_weights, is_last=True)
        execute, accompany = cls.execute_model, cls.execute_dummy_batch
        update, finish = _as_step(cls.update_weights, is_last=False), _as_step(cls.finish_weight_update, is_last=True)

        @wraps(reload)
        def reload_from_checkpoint(worker: Any, *arguments: Any, **named: Any) -> Any:
            if state.update_refusal:
                raise PluginError(f"{state.update_refusal} Nothing was written.")
            if state.converted and not all((*arguments[2:3], named.get("is_checkpoint_format", True))):
                raise PluginError(
                    "is_checkpoint_format=False writes into a kernel's own layout, and the plugin has changed that. "
                    f"Nothing was written. Send the checkpoint's format, or start with {BACKEND}={Backend.STOCK}."
                )
            return reload(worker, *arguments, **named)

        @wraps(execute)
        def execute_if_whole(worker: Any, batch: Any, *arguments: Any, **named: Any) -> Any:
            for updates in state.updates:
                if batch.total_num_scheduled_tokens:
                    updates.refuse_a_mix()
                elif worker.parallel_config.data_parallel_size > 1:
                    updates.refuse_after_failure()
            return execute(worker, batch, *arguments, **named)

        @wraps(accompany)
        def accompany_if_whole(worker: Any) -> Any:
            for updates in state.updates:
                updates.refuse_after_failure()
            return accompany(worker)

        cls.reload_weights, cls.execute_model = reload_from_checkpoint, execute_if_whole
        cls.update_weights, cls.finish_weight_update, cls.execute_dummy_batch = update, finish, accompany_if_whole
