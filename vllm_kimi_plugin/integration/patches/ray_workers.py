"""Carry what the preflight settled to Ray's workers, which share neither the driver's files nor its environment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.tuning.aiter_tables.merge import install_table, or_aiters_own
from vllm_kimi_plugin.tuning.aiter_tables.table import TableKind


def hand_over(config: Any, variables: Mapping[str, str], tables: Mapping[TableKind, Path]) -> None:
    """Put the variables and AITER's tables in the config, if Ray will start the workers."""
    parallel = config.parallel_config
    if not (variables or tables) or not (parallel.use_ray or parallel.data_parallel_backend == "ray"):
        return
    # vLLM copies the driver's environment only after a worker's imports, and those read AITER's switches.
    runtime = dict(parallel.ray_runtime_env or {})
    parallel.ray_runtime_env = {**runtime, "env_vars": {**runtime.get("env_vars", {}), **variables}}
    setattr(
        config.model_config,
        compat.HANDOVER,
        (dict(variables), {kind: path.read_text("utf-8") for kind, path in tables.items()}),
    )


def receive(config: Any) -> None:
    """In a worker, before it builds anything."""
    variables, tables = getattr(config.model_config, compat.HANDOVER)
    for kind, text in tables.items():
        with or_aiters_own(kind):
            install_table(kind, text)
    if variables:
        os.environ.update(variables)
        compat.refresh_aiter_flags()
