"""Measure what each backend costs in accuracy, against w4a16."""

import argparse
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.output import print_json, print_table, progress
from vllm_kimi_plugin.cli.planning import positive
from vllm_kimi_plugin.demo.switches import fp8_switches
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.evaluation.notes import short_prompt_notes, stand_in_notes
from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.integration.windows import DECODE_TOKENS, SHORTEST_WINDOW
from vllm_kimi_plugin.storage import MAX_FILE_BYTES, read_text

_BASELINE = settings.Backend.W4A16
_COMPARED = [settings.Backend.ADAPTIVE, settings.Backend.W4A8, settings.Backend.FP8_COMPUTE]
_MOST_CHARACTERS_PER_TOKEN = 256
"""The rest of a text is not tokenized, which would take a hundred times its size in memory."""
_HEADINGS = ("Backend", "Perplexity", "Change", "KL", "Top-1 agreement", "Answer KL")
_PASSED_ON = ("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "trust_remote_code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument(
        "--text", type=Path, required=True, metavar="FILE", help=f"UTF-8, of at most {MAX_FILE_BYTES // 2**20} MiB"
    )
    parser.add_argument("--backend", nargs="+", type=settings.normalize, choices=settings.BACKENDS, default=_COMPARED)
    parser.add_argument("--tokens", type=positive, default=4092, help="how many to predict; default: %(default)s")
    parser.add_argument(
        "--window", type=positive, default=1024, help="context, whose last quarter is the answer; default: %(default)s"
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
        f"{row['answer_kl']:.4f}",
    ]


def run(arguments: argparse.Namespace) -> int:
    text = read_text(arguments.text)
    if not text.strip():
        raise PluginError(f"{arguments.text} is empty")
    if arguments.window < SHORTEST_WINDOW:
        raise PluginError(f"--window must be at least {SHORTEST_WINDOW}")
    from vllm_kimi_plugin.evaluation.metrics import compare, compare_answers
    from vllm_kimi_plugin.evaluation.runs import gauges_of, paired_answers, paired_windows, score

    dry_run = settings.read_settings().dry_run or (None if detect_gpu() else "h100")
    options = {name: getattr(arguments, name) for name in _PASSED_ON}
    text = text[: _MOST_CHARACTERS_PER_TOKEN * (arguments.tokens + 1)]
    request = {"model": arguments.model, "text": text, "tokens": arguments.tokens, "window": arguments.window}
    request |= {"answers": True, "options": {**options, "dtype": "float32" if dry_run else "auto"}}
    rows, failed, notes = [], {}, list[str]()
    with tempfile.TemporaryDirectory() as folder:
        for backend in progress(list(dict.fromkeys([_BASELINE, *arguments.backend])), "Backends"):
            baseline, scores = Path(folder, _BASELINE), Path(folder, backend)
            try:
                choices = score(scores, request, backend, dry_run)
            except PluginError as error:
                if backend == _BASELINE:
                    raise
                failed[backend] = str(error)
                continue
            comparison = compare(paired_windows(baseline, scores))
            answers = compare_answers(paired_answers(baseline, scores))
            rows.append({"backend": backend, **asdict(comparison), **asdict(answers), "layers": choices})
            notes += short_prompt_notes(rows[-1], arguments.window, fp8_switches(gauges_of(scores)))
            if backend != _BASELINE:
                shutil.rmtree(scores)

    if dry_run:
        notes += stand_in_notes(rows)
    if arguments.json:
        print_json({"dry_run": dry_run, "backends": rows, "failed": failed, "notes": notes})
    else:
        where = f"on the CPU, by the torch reference for {dry_run}" if dry_run else "on the GPU"
        print(f"{rows[0]['tokens']} tokens, {where}. Intervals are 95%.")
        print(
            f"Answer KL is over {rows[0]['answer_tokens']} of them, in batches of up to {DECODE_TOKENS} after a prompt."
        )
        print_table(_HEADINGS, list(map(_cells, rows)))
        for note in notes:
            print(note)
    for cause in failed.values():
        print(f"vllm-kimi: {cause}", file=sys.stderr)
    return int(bool(failed))
