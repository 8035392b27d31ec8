"""Serve a tiny 4-bit checkpoint on the w4a8 kernels, and compare its logprobs with those of transformers."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.tools.demo.place import Place, plugin_choices

_PROMPT = "Keep it 4-bit, multiply in FP8."
# FP8 and bfloat16 rounding each give 0.07 on this model, and swapping its experts' gate and up gives 0.4.
_ALLOWED_GAP = 0.2
_SERVE_ARGUMENTS = ("--enforce-eager", "--max-model-len=128", "--max-num-seqs=4", f"--kv-cache-memory-bytes={2**26}")


def run_tiny(number_format: str, place: Place) -> tuple[dict[str, Any], int]:
    """Return the report of `demo`, and how many logprobs it compared."""
    environment = place.environment(settings.Backend.W4A8)  # Refuse before the slow part.

    from transformers.utils import logging

    from vllm_kimi_plugin.tools.demo.checkpoint import make_checkpoint
    from vllm_kimi_plugin.tools.demo.compare import ask
    from vllm_kimi_plugin.tools.server import serve

    logging.disable_progress_bar()
    what = f"a tiny {number_format} checkpoint with Kimi K2's architecture"
    print(f"Serving {what} {place.words} ...", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = make_checkpoint(Path(folder), number_format)
        with serve(checkpoint.folder, [*_SERVE_ARGUMENTS, *place.serve_options], environment) as server:
            answer, choices = ask(server, _PROMPT, new_tokens=4), plugin_choices(server.gauges())

    gaps = answer.gaps(checkpoint.model)
    gap = gaps.median().item()
    passed = gap <= _ALLOWED_GAP
    report = {"dry_run": place.dry_run, "kernels": place.kernels, "backend": choices[0]["backend"], "layers": choices}
    return {**report, "gap": gap, "allowed_gap": _ALLOWED_GAP, "passed": passed}, len(gaps)
