"""Serve a small trained MoE on the adaptive backend, and stream its answer to a question."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.tools.demo import granite
from vllm_kimi_plugin.tools.demo.chat import CONTEXT_TOKENS, chat, check_length
from vllm_kimi_plugin.tools.demo.place import RUNNERS, Place, plugin_choices
from vllm_kimi_plugin.tools.gauges import fp8_switches
from vllm_kimi_plugin.tools.progress import progress, say
from vllm_kimi_plugin.tools.server import serve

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
    is_cached = folder.is_dir()
    check_length(question, folder / granite.TOKENIZER if is_cached else granite.download(granite.TOKENIZER))
    if not is_cached:
        say(f"Downloading {granite.MODEL} if need be, and quantizing its experts once, into {folder} ...")
    return granite.quantize_once(number_format, partial(progress, description="Quantizing"))


def run_chat(question: str, number_format: str, place: Place, show: Callable[[str], object]) -> dict[str, Any]:
    """Pass each piece of the answer to `show`, and return the report of `demo --chat`."""
    environment = place.environment(settings.Backend.ADAPTIVE)
    folder = _checkpoint(number_format, question)
    say(f"Serving {granite.MODEL} with {number_format} experts {place.words} ...")
    if place.kernels in RUNNERS:
        say(f"The {place.kernels} is far slower than the torch reference on a whole trained model.")
    with serve(folder, [*_SERVE_ARGUMENTS, *place.serve_options], environment) as server:
        gauges = server.gauges()
        choices = plugin_choices(gauges)
        reply = chat(server, question, show)
    model = {"model": granite.MODEL, "format": number_format, "checkpoint": str(folder)}
    computed = {"dry_run": place.dry_run, "kernels": place.kernels, "backend": choices[0]["backend"], "layers": choices}
    return {"question": question, **asdict(reply), **model, **computed, "fp8_from_tokens": fp8_switches([gauges])}
