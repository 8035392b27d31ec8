"""`demo --chat`: serve a small trained MoE on the adaptive backend, and stream its answer to a question."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.demo_output import print_choices, waiting_bar
from vllm_kimi_plugin.cli.output import print_json, progress, say
from vllm_kimi_plugin.demo import granite
from vllm_kimi_plugin.demo.chat import CONTEXT_TOKENS, Reply, chat, check_length, check_text
from vllm_kimi_plugin.demo.place import REFERENCE, RUNNERS, find_place, plugin_choices
from vllm_kimi_plugin.demo.server import serve
from vllm_kimi_plugin.demo.switches import fp8_switches

_SERVE_ARGUMENTS = (
    "--enforce-eager",
    f"--max-model-len={CONTEXT_TOKENS}",
    f"--max-num-batched-tokens={CONTEXT_TOKENS}",
    "--max-num-seqs=1",
    f"--kv-cache-memory-bytes={2**27}",
)


def _checkpoint(number_format: str, question: str) -> Path:
    """Refuses a long question before the slow part. Once the checkpoint is cached, the hub is not asked again."""
    folder = granite.cached_folder(number_format)
    if folder.is_dir():
        check_length(question, folder / granite.TOKENIZER)
        return folder
    check_length(question, granite.download(granite.TOKENIZER))
    say(f"Downloading {granite.MODEL} if need be, and quantizing its experts once, into {folder} ...")
    return granite.quantize_once(number_format, partial(progress, description="Quantizing"))


def _rounding(reply: Reply, switches: dict[str, int]) -> Iterator[str]:
    for kind, first in switches.items():
        how = "in FP8" if reply.prompt_tokens >= first else "exactly"
        yield f"{kind} multiplied the prompt's {reply.prompt_tokens} tokens {how}, and each later token exactly."


def run(arguments: argparse.Namespace) -> int:
    question = arguments.chat
    check_text(question)
    place = find_place(arguments.kernels, REFERENCE)
    environment = place.environment(settings.Backend.ADAPTIVE)
    folder = _checkpoint(arguments.format, question)

    say(f"Serving {granite.MODEL} with {arguments.format} experts {place.words} ...")
    if place.kernels in RUNNERS:
        say(f"The {place.kernels} is far slower than the torch reference on a whole trained model.")
    show = (lambda _piece: None) if arguments.json else partial(print, end="", flush=True)
    with serve(folder, [*_SERVE_ARGUMENTS, *place.serve_options], environment, waiting_bar) as server:
        gauges = server.gauges()
        choices = plugin_choices(gauges)
        reply = chat(server, question, show)

    switches = fp8_switches([gauges])
    if arguments.json:
        model = {"model": granite.MODEL, "format": arguments.format, "checkpoint": str(folder)}
        computed = {"dry_run": place.dry_run, "kernels": place.kernels, "backend": choices[0]["backend"]}
        report = {"question": question, **asdict(reply), **model, **computed}
        print_json({**report, "layers": choices, "fp8_from_tokens": switches})
        return 0
    print("\n")
    if reply.finish_reason == "length":
        print(f"The answer was cut off after {reply.answer_tokens} tokens.")
    print(f"Computed by {granite.MODEL} in vllm serve, {place.words}.")
    print_choices(choices)
    for line in _rounding(reply, switches):
        print(line)
    return 0
