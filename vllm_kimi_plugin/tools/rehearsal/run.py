"""One rehearsal, in a process that is on a pretended platform and is good for nothing afterwards."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from pydantic import ValidationError
from vllm.model_executor.models import registry

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.integration.patches.after_import import after_import
from vllm_kimi_plugin.tools.rehearsal import command
from vllm_kimi_plugin.tools.rehearsal.checkpoint import spare_the_tokenizer
from vllm_kimi_plugin.tools.rehearsal.cluster import pretend_cluster
from vllm_kimi_plugin.tools.rehearsal.engine import StageExecutor, plan_kv_cache
from vllm_kimi_plugin.tools.rehearsal.fixes import UNSURE, fix_for
from vllm_kimi_plugin.tools.rehearsal.layers import describe_layers
from vllm_kimi_plugin.tools.rehearsal.report import COULD_NOT_REHEARSE, DOES_NOT_START, STARTS, Report
from vllm_kimi_plugin.tools.rehearsal.tensors import on_meta


def _record_log(report: Report) -> None:
    """With a filter, since vLLM resets handlers and levels when it configures its logging."""

    def record(entry: logging.LogRecord) -> bool:
        report.log.append(entry.getMessage())
        if entry.levelno >= logging.WARNING:
            report.warnings.append(entry.getMessage())
        return True

    logger.isEnabledFor = lambda level: level >= logging.INFO  # type: ignore[method-assign]
    logger.addFilter(record)


def _record_variables(names: set[str]) -> None:
    """Those that the plugin writes. vLLM sets many of its own."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "os.putenv":
            return
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__", "").startswith("vllm_kimi_plugin."):
            names.add(os.fsdecode(arguments[0]))

    sys.addaudithook(audit)


def _start(report: Report, arguments: Sequence[str], scratch: Path) -> None:
    parsed = command.parse(arguments)
    command.warn_of_ignored_options(arguments, parsed)
    report.cannot_show += command.blind_spots(parsed)
    config = command.engine_config(parsed, scratch)
    pretend_cluster()
    after_import("vllm.models.deepseek_v41.common.engram", spare_the_tokenizer)
    # On Hopper, DeepSeek-V4.1 compiles kernels as it is built.
    mhc = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.mhc"
    after_import(mhc, lambda module: setattr(module, "prepare", lambda *_: None))
    with on_meta():
        executor = StageExecutor(config)
        report.layers = describe_layers(pair for worker in executor.workers for pair in worker.models().items())
        report.weight_bytes_per_gpu = max(worker.weight_bytes() for worker in executor.workers)
        report.kv_cache_bytes_per_gpu = min(executor.determine_available_memory())
        cache = plan_kv_cache(executor)
    # The engine's own becomes the smallest block of any kind of cache, which is not what --block-size means.
    report.block_size = executor.block_size
    report.kv_cache_tokens = config.cache_config.kv_cache_size_tokens
    report.max_concurrency = config.cache_config.kv_cache_max_concurrency
    report.max_model_len = config.model_config.max_model_len
    if cache.has_mamba_layers:
        report.max_sequences = cache.num_blocks // len(cache.kv_cache_groups)


def _cause(error: Exception) -> Exception:
    """vLLM's configs wrap what is raised in them, along with all their arguments."""
    if not isinstance(error, ValidationError):
        return error
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    return cause if isinstance(cause, Exception) else ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")


def rehearse_here(gpu_name: str, arguments: Sequence[str], scratch: Path) -> Report:
    """Rehearse a command in this process, and return what was built or what failed."""
    report, names = Report(gpu_name), set[str]()
    os.environ[settings.SELF_CHECK] = "off"
    before = dict(os.environ)
    # vLLM would look at the model's class in a new process, where no GPU is pretended.
    registry._run_in_subprocess = lambda inspect: inspect()
    _record_log(report)
    _record_variables(names)
    try:
        _start(report, arguments, scratch)
        report.starts, report.outcome = True, STARTS
    except Exception as error:  # Whatever vLLM raises is the finding.
        cause = _cause(error)
        report.error, report.fix = f"{type(cause).__name__}: {cause}", fix_for(cause)
        report.outcome = COULD_NOT_REHEARSE if report.fix == UNSURE else DOES_NOT_START
        report.traceback = "".join(traceback.format_exception(cause if cause.__traceback__ else error))
    report.environment = {name: value for name, value in sorted(os.environ.items() - before.items()) if name in names}
    return report
