"""Score a text under each backend, and compare the scores with those of the exact one."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.tools.evaluation.metrics import compare
from vllm_kimi_plugin.tools.evaluation.notes import short_prompt_notes, stand_in_notes
from vllm_kimi_plugin.tools.evaluation.runs import gauges_of, paired_windows, score
from vllm_kimi_plugin.tools.evaluation.windows import ANSWERS
from vllm_kimi_plugin.tools.gauges import fp8_switches
from vllm_kimi_plugin.tools.progress import progress

_BASELINE = settings.Backend.W4A16
_MOST_CHARACTERS_PER_TOKEN = 256
"""The rest of a text is not tokenized, which would take a hundred times its size in memory."""


def evaluate(
    model: str, text: str, backends: Sequence[str], tokens: int, window: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the report of `eval` on the text's first tokens. `options` go to vLLM's engine."""
    dry_run = settings.read_settings().dry_run or (None if detect_gpu() else "h100")
    text = text[: _MOST_CHARACTERS_PER_TOKEN * (tokens + 1)]
    request = {"model": model, "text": text, "tokens": tokens, "window": window}
    request |= {"answers": True, "options": {**options, "dtype": "float32" if dry_run else "auto"}}
    rows, failed, notes = [], {}, list[str]()
    with tempfile.TemporaryDirectory() as folder:
        for backend in progress(list(dict.fromkeys([_BASELINE, *backends])), "Backends"):
            baseline, scores = Path(folder, _BASELINE), Path(folder, backend)
            try:
                choices = score(scores, request, backend, dry_run)
            except PluginError as error:
                if backend == _BASELINE:
                    raise
                failed[backend] = str(error)
                continue
            comparison = compare(paired_windows(baseline, scores))
            answers = compare(paired_windows(baseline / ANSWERS, scores / ANSWERS))
            answered = {"answer_kl": answers.kl, "answer_tokens": answers.tokens}
            rows.append({"backend": backend, **asdict(comparison), **answered, "layers": choices})
            notes += short_prompt_notes(rows[-1], window, fp8_switches(gauges_of(scores)))
            if backend != _BASELINE:
                shutil.rmtree(scores)

    if dry_run:
        notes += stand_in_notes(rows)
    return {"dry_run": dry_run, "backends": rows, "failed": failed, "notes": notes}
