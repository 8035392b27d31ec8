"""Measure what each backend costs in accuracy, against w4a16."""

import argparse
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.output import print_json, print_table, progress
from vllm_kimi_plugin.cli.planning import positive
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.storage import read_text

_BASELINE = settings.Backend.W4A16
_COMPARED = [settings.Backend.W4A8, settings.Backend.FP8_COMPUTE]
_LONGEST_WINDOW = 1024
"""vLLM computes the logits of a longer prompt in pieces."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8")
    parser.add_argument("--backend", nargs="+", type=settings.normalize, choices=settings.BACKENDS, default=_COMPARED)
    parser.add_argument("--tokens", type=positive, default=4092, help="how many to predict; default: %(default)s")
    parser.add_argument(
        "--window", type=positive, default=_LONGEST_WINDOW, help="context; default and most: %(default)s"
    )
    parser.add_argument("--tensor-parallel-size", type=positive, default=1, metavar="N")
    parser.add_argument("--trust-remote-code", action="store_true")


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["backend"],
        "{:.3f} ({:.3f} to {:.3f})".format(row["perplexity"], *row["perplexity_interval"]),
        "{:+.2%} ({:+.2%} to {:+.2%})".format(row["perplexity_change"], *row["perplexity_change_interval"]),
        f"{row['kl']:.4f}",
        f"{row['top1_agreement']:.1%}",
    ]


def run(arguments: argparse.Namespace) -> int:
    text = read_text(arguments.text)
    if not text.strip():
        raise PluginError(f"{arguments.text} is empty")
    if not 3 <= arguments.window <= _LONGEST_WINDOW:
        raise PluginError(f"--window must be from 3 to {_LONGEST_WINDOW}")
    from vllm_kimi_plugin.evaluation.metrics import compare
    from vllm_kimi_plugin.evaluation.runs import paired_windows, score

    dry_run = settings.read_settings().dry_run or (None if detect_gpu() else "h100")
    options = {"tensor_parallel_size": arguments.tensor_parallel_size, "trust_remote_code": arguments.trust_remote_code}
    request = {"model": arguments.model, "text": text, "tokens": arguments.tokens, "window": arguments.window}
    request["options"] = {**options, "dtype": "float32" if dry_run else "auto"}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for backend in progress(list(dict.fromkeys([_BASELINE, *arguments.backend])), "Backends"):
            choices = score(Path(folder, backend), request, backend, dry_run)
            comparison = compare(paired_windows(Path(folder, _BASELINE), Path(folder, backend)))
            rows.append({"backend": backend, **asdict(comparison), "layers": choices})
            if backend != _BASELINE:
                shutil.rmtree(Path(folder, backend))

    if arguments.json:
        print_json({"dry_run": dry_run, "backends": rows})
    else:
        where = f"on the CPU, by the torch reference for {dry_run}" if dry_run else "on the GPU"
        print(f"{rows[0]['tokens']} tokens, {where}. Intervals are 95%.")
        print_table(("Backend", "Perplexity", "Change", "KL", "Top-1 agreement"), list(map(_cells, rows)))
    return 0
