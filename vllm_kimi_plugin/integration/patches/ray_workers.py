"""Carry what the preflight settled to Ray's workers, which share neither the driver's files nor its environment."""

import os
from typing import Any

from vllm_kimi_plugin.integration.patches import compat, probes
from vllm_kimi_plugin.integration.pending import Changes
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.tuning.aiter_tables.merge import install_table, or_aiters_own


def hand_over(config: Any, changes: Changes) -> None:
    """Plan to put the variables and AITER's tables in the config too, if Ray will start the workers."""
    parallel, variables = config.parallel_config, changes.variables
    if not changes.environment or not (parallel.use_ray or parallel.data_parallel_backend == "ray"):
        return
    if probes.gap(Feature.WORKERS):
        return
    # vLLM copies the driver's environment only after a worker's imports, and those read AITER's switches.
    runtime = dict(parallel.ray_runtime_env or {})
    changes.assign(parallel, "ray_runtime_env", {**runtime, "env_vars": {**runtime.get("env_vars", {}), **variables}})
    tables = {kind: path.read_text("utf-8") for kind, path in changes.tables.items()}
    changes.assign(config.model_config, compat.HANDOVER, (dict(variables), tables))


def receive(config: Any) -> None:
    """Take the driver's variables and tables in a Ray worker, before it builds anything."""
    variables, tables = getattr(config.model_config, compat.HANDOVER)
    for kind, text in tables.items():
        with or_aiters_own(kind):
            install_table(kind, text)
    if variables:
        os.environ.update(variables)
        compat.refresh_aiter_flags()
