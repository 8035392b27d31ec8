"""Say whether a model fits, on which kernels, and with which command, or how many GPUs some users need."""

import argparse
import re
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.output import print_json
from vllm_kimi_plugin.cli.plan_sources import Source, open_source
from vllm_kimi_plugin.cli.plan_text import print_report
from vllm_kimi_plugin.cli.planning import Machine, add_model_arguments, find_machine, positive
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.models.describe import longest_sequence
from vllm_kimi_plugin.models.files import find_config, read_config, stored_bytes
from vllm_kimi_plugin.selection.attention import KV_DTYPES
from vllm_kimi_plugin.selection.command import further_options, serve_command
from vllm_kimi_plugin.selection.layouts import GPUS_PER_NODE, nodes_for
from vllm_kimi_plugin.selection.plan import Fit, Serving
from vllm_kimi_plugin.selection.search import GPU_COUNTS, Fleet, Search, Wanted

_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_MEMORY_ONLY = "This counts memory, not speed: that many requests fit in the KV cache at once, however slowly they run."


def _tokens(text: str) -> int:
    """With vLLM's suffixes: 256k is 256,000 and 256K is 262,144."""
    match = re.fullmatch(r"(\d{1,9})([kKmM]?)", text.strip())
    if not match or not 0 < (count := int(match[1]) * _UNITS[match[2]]) <= 2**30:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens, such as 262144 or 256K")
    return count


def _length(text: str) -> int | None:
    return None if text.strip() in ("auto", "-1") else _tokens(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text.strip()) or not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and up to 1, such as 0.92")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--gpu", help=f"{', '.join(NAMED_GPUS)}; default: this machine's")
    parser.add_argument("--users", type=positive, metavar="N", help="find the fewest GPUs for N full-length requests")
    parser.add_argument("--backend", type=settings.normalize, choices=settings.BACKENDS)
    parser.add_argument("--speculative", action="store_true", help="with the draft that vLLM's recipe uses")
    parser.add_argument("--fp8-dense", action="store_true", help="round 16-bit attention and shared experts to FP8")
    parser.add_argument("--no-aiter", action="store_true", help="plan for a ROCm machine that lacks AITER")
    serve = parser.add_argument_group("as for vllm serve")
    serve.add_argument("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto")
    serve.add_argument("--kv-cache-dtype", choices=KV_DTYPES)
    serve.add_argument("--max-model-len", type=_length, metavar="TOKENS", help="default: the longest that fits")
    serve.add_argument("--max-num-batched-tokens", type=_tokens, metavar="TOKENS")
    serve.add_argument("--max-num-seqs", type=positive, metavar="N")
    serve.add_argument("--gpu-memory-utilization", type=_share, metavar="SHARE")
    serve.add_argument("--data-parallel-size", type=positive, metavar="N")
    serve.add_argument("--decode-context-parallel-size", type=positive, metavar="N")


def _serving(arguments: argparse.Namespace, longest: int) -> Serving:
    serving = Serving(*(getattr(arguments, name) for name in Serving._fields))
    length, batch = serving.max_model_len, serving.max_num_batched_tokens
    if length and longest and length > longest:
        raise PluginError(f"--max-model-len {length} is more than this model's {longest} tokens")
    if batch and batch < serving.sequences:
        raise PluginError(f"--max-num-batched-tokens {batch} is less than --max-num-seqs {serving.sequences}")
    if arguments.users and not (length or longest):
        raise PluginError("--users needs --max-model-len, since the config has no max_position_embeddings")
    return serving._replace(max_model_len=length or longest) if arguments.users else serving


def _layout(fit: Fit) -> dict[str, Any]:
    layout = fit.parallelism
    return {
        "layout": str(layout),
        "gpus": layout.gpus,
        "nodes": nodes_for(layout),
        "tensor_parallel": layout.tensor,
        "pipeline_parallel": layout.pipeline,
        "expert_parallel": layout.expert,
        "data_parallel": layout.data,
        "decode_context_parallel": layout.context,
        "fits": fit.fits,
        "why_not": fit.why_not,
        "is_refused": fit.is_refused,
        "weight_bytes_per_gpu": fit.weight_bytes,
        "peak_bytes_per_gpu": fit.peak_bytes,
        "kv_cache_tokens": fit.cache_tokens,
        "block_size": fit.block_size,
        "max_model_len": fit.max_model_len,
        "concurrent_requests": round(fit.concurrency, 2),
        "users_per_replica": fit.users,
    }


def _with_sequences(serving: Serving, fit: Fit) -> Serving:
    return serving._replace(max_num_seqs=fit.sequences) if 0 < fit.sequences < serving.sequences else serving


def _fleet(fleet: Fleet) -> dict[str, Any]:
    flags = _with_sequences(fleet.serving, fleet.fit).options()
    return {"total_gpus": fleet.gpus, "replicas": fleet.replicas, "flags": flags, **_layout(fleet.fit)}


def _gpus(search: Search, machine: Machine, arguments: argparse.Namespace) -> int:
    wanted = search.wanted
    if gpus := arguments.gpus or (wanted.tensor and wanted.tensor * (wanted.data or 1)) or machine.gpus:
        return int(gpus)
    smallest = search.smallest(count * (wanted.data or 1) for count in GPU_COUNTS)
    return smallest.parallelism.gpus if smallest else max(GPUS_PER_NODE, wanted.context or 1) * (wanted.data or 1)


def _options(source: Source, fit: Fit, others: list[Fit], is_speculative: bool) -> dict[str, str]:
    if not fit.fits:
        return {}
    offers_draft = not is_speculative and source.can_speculate(fit.parallelism)
    options = further_options(source.model, not offers_draft)
    for other in others:
        if other.fits and other.parallelism._replace(context=1) == fit.parallelism != other.parallelism:
            purpose = f"{other.cache_tokens / fit.cache_tokens:.1f} times the KV cache"
            if offers_draft and source.model and source.model.speculative_method:
                purpose += "" if source.can_speculate(other.parallelism) else ", but not with the draft"
            options = {purpose: f"--decode-context-parallel-size={other.parallelism.context}", **options}
    return options


def _answer(source: Source, machine: Machine, arguments: argparse.Namespace, serving: Serving) -> dict[str, Any]:
    wanted = Wanted(
        arguments.tensor_parallel_size, arguments.enable_expert_parallel, arguments.data_parallel_size,
        arguments.decode_context_parallel_size,
    )  # fmt: skip
    search = Search(source.estimator, serving, wanted)
    fleets = search.fleets(arguments.users, arguments.gpus) if arguments.users else []
    fit, serving = fleets[0][:2] if fleets else (search.best(_gpus(search, machine, arguments)), serving)
    if arguments.users and fit.fits and not fleets:  # Only a layout that is not recommended holds the model.
        fleets = [Fleet.of(arguments.users, fit, serving)]
    layout, free = fit.parallelism, Search(source.estimator, serving)
    choices = source.choices(layout, serving)

    listed = free.layouts(layout.gpus)
    if source.is_rehearsed:  # Each would take seconds.
        listed = {one: listed[one] for one in listed if one._replace(context=1) == layout._replace(context=1)}
    others = [source.estimator.fit(one, serving) for one in listed]
    smallest = free.smallest(sorted({*GPU_COUNTS, layout.gpus}))
    if fit.fits and (not smallest or smallest.parallelism.gpus > layout.gpus):
        smallest = fit
    if source.refusal:
        fit = fit._replace(fits=False, why_not=source.refusal, is_refused=True)
    options = [*_with_sequences(serving, fit).options(), *source.options]
    commands = [
        serve_command(source.location, source.model, fit, options, source.variables, node)
        for node in range(nodes_for(layout) * fit.fits)
    ]
    return {
        **_layout(fit),
        **choices,
        "sized_by": "rehearsal" if source.is_rehearsed else "config",
        "users": arguments.users,
        "replicas": fleets[0].replicas if fleets else None,
        "total_gpus": fleets[0].gpus if fleets else None,
        "fleets": [_fleet(fleet) for fleet in fleets],
        "layouts": [{**_layout(other), "recommended": listed[other.parallelism]} for other in others],
        "smallest": smallest and _layout(smallest),
        "command": commands[0] if commands else None,
        "commands": commands,
        "options": _options(source, fit, others, arguments.speculative),
        "notes": [_MEMORY_ONLY, *source.notes],
    }


def make_report(arguments: argparse.Namespace) -> dict[str, Any]:
    machine = find_machine(arguments.gpu)
    machine = machine._replace(has_aiter=machine.has_aiter and not arguments.no_aiter)
    path = find_config(arguments.model)
    config = read_config(path)
    stored = stored_bytes(path.parent) if path.name == "config.json" else None
    serving = _serving(arguments, longest_sequence(config))
    with open_source(arguments, path, config, machine, serving) as source:
        return {
            "model": source.model.name if source.model else config.get("model_type"),
            "gpu": machine.name,
            "memory_bytes_per_gpu": machine.memory_bytes,
            "stored_bytes": stored,
            **_answer(source, machine, arguments, serving),
        }


def run(arguments: argparse.Namespace) -> int:
    (print_json if arguments.json else print_report)(make_report(arguments))
    return 0
