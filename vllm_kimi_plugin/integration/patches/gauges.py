"""Put what the workers chose on vLLM's `/metrics`. Each API server asks them once, as it starts.

A stat logger plugin would be vLLM's way, but it cannot reach the workers, is called at every step, and turns
statistics on for those who have turned them off.
"""

import sys
from collections.abc import Mapping
from functools import cache, wraps
from types import ModuleType
from typing import Any

from vllm_kimi_plugin import __version__
from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.integration.patches.overlays import OVERLAYS
from vllm_kimi_plugin.overlays.overlay import APPLIED
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.gauges import DEFINITIONS, PREFIX, WORKER_LABELS, Gauges
from vllm_kimi_plugin.settings import read_settings

_LONGEST_LABEL = 1000
"""A reason may quote an error of any length, and some collectors drop a scrape that has a longer label than 2,048."""


def worker_gauges() -> Gauges:
    """Return the gauges of this process."""
    active = {"version": __version__, "dry_run": read_settings().dry_run or "", "value": float(compat.usable())}
    overlays = [
        {"name": overlay.name, "target": target, "state": state, "value": float(state == APPLIED)}
        for overlay in OVERLAYS
        for target in overlay.targets
        if target in sys.modules and (state := overlay.state_in(sys.modules[target]))
    ]
    return {"active": [active], **decisions.gauges(), "overlay": overlays}


def _ask_workers(core: Any) -> list[tuple[int, Gauges]]:
    module_name = __name__

    # It must not raise: the executor would leave the other workers' answers unread, and take them for the next step's.
    # Nested, so that it travels by value, to a worker that lacks the plugin too.
    def answer(worker: Any) -> tuple[int, Any]:
        module = sys.modules.get(module_name)
        try:
            return worker.rank, module.worker_gauges() if module else {}
        except Exception as error:
            return worker.rank, f"{type(error).__name__}: {error}"

    answers: list[tuple[int, Any]] = core.collective_rpc(answer)
    if failures := [text for _, text in answers if isinstance(text, str)]:
        raise PluginError(f"a worker could not tell: {failures[0]}")
    return answers


@cache
def _gauge(name: str) -> Any:
    from prometheus_client import Gauge

    labels, meaning = DEFINITIONS[name]
    # Several API servers all set the same values.
    return Gauge(PREFIX + name, meaning, (*WORKER_LABELS, *labels), multiprocess_mode="mostrecent")


def publish(gauges: Gauges, worker: Mapping[str, object]) -> None:
    for name, samples in gauges.items():
        for sample in samples:
            labels = {label: sample[label][:_LONGEST_LABEL] for label in DEFINITIONS[name].labels}
            _gauge(name).labels(**worker, **labels).set(sample["value"])


async def _collect(client: Any) -> None:
    model_name = client.vllm_config.model_config.served_model_name
    engines = await client.call_utility_all_async("kimi_plugin_gauges")
    for engine, workers in zip(client.engine_ranks_managed, engines, strict=True):
        for rank, gauges in workers:
            publish(gauges, {"model_name": model_name, "engine": engine, "rank": rank})


def add_to_engine(module: ModuleType) -> None:
    """Give vLLM's engine core the method that collects the plugin's gauges from its workers."""
    with compat.needed_for(Feature.GAUGES):
        module.EngineCore.kimi_plugin_gauges = _ask_workers


def add_to_client(module: ModuleType) -> None:
    """Collect the gauges as an API server asks for the tasks: once, when its engines are ready, before it listens."""
    with compat.needed_for(Feature.GAUGES):
        ask_for_tasks = module.AsyncMPClient.get_supported_tasks_async

        @wraps(ask_for_tasks)
        async def ask_then_collect(client: Any) -> Any:
            tasks = await ask_for_tasks(client)
            try:
                await _collect(client)
            except Exception as error:  # vLLM raises an engine's error as a bare Exception. None is worth a server.
                logger.warning("vllm-kimi: /metrics will lack the plugin's gauges: %s: %s", type(error).__name__, error)
            return tasks

        module.AsyncMPClient.get_supported_tasks_async = ask_then_collect
