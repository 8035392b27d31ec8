"""Sleep mode, which vLLM's CPU worker ignores. No memory is freed, but level 2 loses the weights as on a GPU."""

from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

import torch

from vllm_kimi_plugin.integration.patches import versions

_GARBAGE = 0xFF
"""In every floating-point format, these bytes make a NaN."""


def _sleep(worker: Any, level: int = 1) -> None:
    preserved = versions.preserved_patterns(worker.model_config)
    for name, parameter in worker.get_model().named_parameters() if level == 2 else ():
        if not any(fnmatchcase(name, pattern) for pattern in preserved):
            torch.empty(0, dtype=torch.uint8).set_(parameter.untyped_storage()).fill_(_GARBAGE)


def add_to_worker(module: ModuleType) -> None:
    """Let vLLM's CPU worker sleep and wake up."""
    module.CPUWorker.sleep, module.CPUWorker.wake_up = _sleep, lambda *_, **_named: None


def add_to_platform(module: ModuleType) -> None:
    """Make vLLM's CPU platform accept `--enable-sleep-mode`."""
    module.CpuPlatform.is_sleep_mode_available = lambda _: True
