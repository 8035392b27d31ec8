"""Score a text under one backend, in an engine of its own."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.processes import python, started
from vllm_kimi_plugin.selection.gauges import Gauges
from vllm_kimi_plugin.tools.children import failure_of
from vllm_kimi_plugin.tools.evaluation.windows import ROWS_AT_ONCE
from vllm_kimi_plugin.tools.gauges import choices_in


def score(folder: Path, request: Mapping[str, Any], backend: str, dry_run: str | None) -> list[dict[str, str]]:
    """Leave each window's logits in `folder`, and return the engine's choices."""
    folder.mkdir()
    (folder / "request.json").write_text(json.dumps(request))
    variables = {settings.BACKEND: backend, settings.NVFP4_BACKEND: "", settings.DRY_RUN: dry_run or ""}
    if dry_run:
        threads = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
        variables |= {
            settings.DRY_RUN_KERNELS: "reference",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "OMP_NUM_THREADS": threads,
        }
    environment = {**settings.LOOPBACK, **variables, "VLLM_LOGGING_LEVEL": "INFO"}
    with started(python("vllm_kimi_plugin.tools.evaluation.scoring", folder), environment, folder / "log") as process:
        failed = process.wait()
    text = (folder / "log").read_text(errors="replace")
    if failed:
        raise PluginError(f"the engine failed with the {backend} backend: {failure_of(text)}")
    choices = [choice for gauges in gauges_of(folder) for choice in choices_in(gauges)]
    if backend in settings.OWN_BACKENDS and backend not in {choice["backend"] for choice in choices}:
        raise PluginError(f"no layer of this model runs on the {backend} backend, so there is nothing to compare")
    return choices


def gauges_of(folder: Path) -> list[Gauges]:
    """Each worker's, as `score` left them."""
    workers: list[Gauges] = json.loads((folder / "gauges.json").read_text())
    return workers


def paired_windows(baseline: Path, other: Path) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The true tokens and both runs' logits for them. A long window comes in pieces."""
    for path in sorted(baseline.glob("*.pt")):
        tensors = *torch.load(path, mmap=True), torch.load(other / path.name, mmap=True)[1]
        yield from zip(*(tensor.split(ROWS_AT_ONCE) for tensor in tensors), strict=True)
