"""Rehearse in a process of its own: a pretended platform cannot be left again."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from vllm_kimi_plugin.dryrun.rehearsal.report import Report

_REPORT = "report.json"


def rehearse(gpu_name: str, arguments: Sequence[str], verbose: bool = False) -> Report:
    """`arguments` are those of `vllm serve`. With `verbose`, vLLM's log goes to standard error."""
    with tempfile.TemporaryDirectory(prefix="vllm-kimi-") as scratch:
        # -P: a checkpoint's own modules must not be importable just because it is the working directory.
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, gpu_name, scratch, *arguments],
            env={**os.environ, "VLLM_CACHE_ROOT": scratch, "TRITON_INTERPRET": "0"},
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__ if verbose else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if child.returncode or not Path(scratch, _REPORT).exists():
            last_words = "".join((child.stdout or "").strip().splitlines()[-1:])
            error = f"the rehearsal itself ended with status {child.returncode}. {last_words}".strip()
            return Report(gpu_name, error=error, fix="--verbose shows why. This vLLM may be one that it does not know.")
        return Report(**json.loads(Path(scratch, _REPORT).read_text()))


def _main(gpu_name: str, scratch: str, *arguments: str) -> None:
    gc.disable()  # Nearly all that is made stays to the end, and looking through it takes seconds.
    from vllm_kimi_plugin.dryrun.rehearsal.platform import pretend

    pretend(gpu_name)
    from vllm_kimi_plugin.dryrun.rehearsal.run import rehearse_here

    report = rehearse_here(gpu_name, arguments, Path(scratch))
    Path(scratch, _REPORT).write_text(json.dumps(asdict(report)))
    sys.stdout.flush()
    # vLLM's exit handlers would look for the devices.
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
