"""Measure what each backend costs in accuracy, against w4a16."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.output import print_json, print_table, progress
from vllm_kimi_plugin.cli.planning import positive
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.storage import MAX_FILE_BYTES, read_text

_BASELINE = settings.Backend.W4A16
_COMPARED = [settings.Backend.W4A8, settings.Backend.FP8_COMPUTE]
_LONGEST_WINDOW = 1024
"""vLLM computes the logits of a longer prompt in pieces."""
_MOST_CHARACTERS_PER_TOKEN = 256
"""The rest of a text is not tokenized, which would take a hundred times its size in memory."""
_PASSED_ON = ("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "trust_remote_code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument(
        "--text", type=Path, required=True, metavar="FILE", help=f"UTF-8, of at most {MAX_FILE_BYTES // 2**20} MiB"
    )
    parser.add_argument("--backend", nargs="+", type=settings.normalize, choices=settings.BACKENDS, default=_COMPARED)
    parser.add_argument("--tokens", type=positive, default=4092, help="how many to predict; default: %(default)s")
    parser.add_argument(
        "--window", type=positive, default=_LONGEST_WINDOW, help="context; default and most: %(default)s"
    )
    parser.add_argument("--tensor-parallel-size", type=positive, default=1, metavar="N")
    parser.add_argument("--pipeline-parallel-size", type=positive, default=1, metavar="N")
    parser.add_argument("--enable-expert-parallel", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["backend"],
        "{:.3f} ({:.3f} to {:.3f})".format(row["perplexity"], *row["perplexity_interval"]),
        "{:+.2%} ({:+.2%} to {:+.2%})".format(row["perplexity_change"], *row["perplexity_change_interval"]),
        f"{row['kl']:.4f}",
        f"{row['top1_agreement']:.1%}",
    ]


def _notes(rows: list[dict[str, Any]], dry_run: str | None) -> Iterator[str]:
    def on_stock(row: dict[str, Any]) -> set[tuple[str, str]]:
        return {(one["format"], one["kernel"]) for one in row["layers"] if one["backend"] == settings.Backend.STOCK}

    for row in rows if dry_run else ():
        if kernels := sorted({kernel for _, kernel in on_stock(row) - on_stock(rows[0])}):
            yield (
                f"The row of {row['backend']} leaves out the rounding of vLLM's kernels ({', '.join(kernels)}): they "
                "cannot run on a CPU, so exact arithmetic computed their layers. Measure it on a GPU."
            )


def run(arguments: argparse.Namespace) -> int:
    text = read_text(arguments.text)
    if not text.strip():
        raise PluginError(f"{arguments.text} is empty")
    if not 3 <= arguments.window <= _LONGEST_WINDOW:
        raise PluginError(f"--window must be from 3 to {_LONGEST_WINDOW}")
    from vllm_kimi_plugin.evaluation.metrics import compare
    from vllm_kimi_plugin.evaluation.runs import paired_windows, score

    dry_run = settings.read_settings().dry_run or (None if detect_gpu() else "h100")
    options = {name: getattr(arguments, name) for name in _PASSED_ON}
    text = text[: _MOST_CHARACTERS_PER_TOKEN * (arguments.tokens + 1)]
    request = {"model": arguments.model, "text": text, "tokens": arguments.tokens, "window": arguments.window}
    request["options"] = {**options, "dtype": "float32" if dry_run else "auto"}
    rows, failed = [], {}
    with tempfile.TemporaryDirectory() as folder:
        for backend in progress(list(dict.fromkeys([_BASELINE, *arguments.backend])), "Backends"):
            try:
                choices = score(Path(folder, backend), request, backend, dry_run)
            except PluginError as error:
                if backend == _BASELINE:
                    raise
                failed[backend] = str(error)
                continue
            comparison = compare(paired_windows(Path(folder, _BASELINE), Path(folder, backend)))
            rows.append({"backend": backend, **asdict(comparison), "layers": choices})
            if backend != _BASELINE:
                shutil.rmtree(Path(folder, backend))

    notes = list(_notes(rows, dry_run))
    if arguments.json:
        print_json({"dry_run": dry_run, "backends": rows, "failed": failed, "notes": notes})
    else:
        where = f"on the CPU, by the torch reference for {dry_run}" if dry_run else "on the GPU"
        print(f"{rows[0]['tokens']} tokens, {where}. Intervals are 95%.")
        print_table(("Backend", "Perplexity", "Change", "KL", "Top-1 agreement"), list(map(_cells, rows)))
        for note in notes:
            print(note)
    for cause in failed.values():
        print(f"vllm-kimi: {cause}", file=sys.stderr)
    return int(bool(failed))
