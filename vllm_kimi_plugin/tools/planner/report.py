"""Answer a question to `plan`, which is the command's parsed options, with the report that `--json` prints."""

from argparse import Namespace
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.files import stored_bytes
from vllm_kimi_plugin.tools.configs import find_config, longest_sequence, read_config
from vllm_kimi_plugin.tools.planner.command import further_options, serve_command
from vllm_kimi_plugin.tools.planner.fit import Fit, Serving
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE, Wanted, nodes_for
from vllm_kimi_plugin.tools.planner.machine import Machine, find_machine
from vllm_kimi_plugin.tools.planner.search import GPU_COUNTS, Fleet, Search
from vllm_kimi_plugin.tools.planner.sources import Source, open_source

_MEMORY_ONLY = "This counts memory, not speed: that many requests fit in the KV cache at once, however slowly they run."


def _serving(question: Namespace, longest: int) -> Serving:
    serving = Serving(*(getattr(question, name) for name in Serving._fields))
    length, batch = serving.max_model_len, serving.max_num_batched_tokens
    if length and longest and length > longest:
        raise PluginError(f"--max-model-len {length} is more than this model's {longest} tokens")
    if batch and batch < serving.sequences:
        raise PluginError(f"--max-num-batched-tokens {batch} is less than --max-num-seqs {serving.sequences}")
    if question.users and not (length or longest):
        raise PluginError("--users needs --max-model-len, since the config has no max_position_embeddings")
    return serving._replace(max_model_len=length or longest) if question.users else serving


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


def _gpus(search: Search, machine: Machine, question: Namespace) -> int:
    wanted = search.wanted
    if gpus := question.gpus or (wanted.tensor and wanted.tensor * (wanted.data or 1)) or machine.gpus:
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


def _answer(source: Source, machine: Machine, question: Namespace, serving: Serving) -> dict[str, Any]:
    wanted = Wanted(
        question.tensor_parallel_size, question.enable_expert_parallel, question.data_parallel_size,
        question.decode_context_parallel_size,
    )  # fmt: skip
    search = Search(source.estimator, serving, wanted)
    fleets = search.fleets(question.users, question.gpus) if question.users else []
    fit, serving = fleets[0][:2] if fleets else (search.best(_gpus(search, machine, question)), serving)
    if question.users and fit.fits and not fleets:  # Only a layout that is not recommended holds the model.
        fleets = [Fleet.of(question.users, fit, serving)]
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
        "users": question.users,
        "replicas": fleets[0].replicas if fleets else None,
        "total_gpus": fleets[0].gpus if fleets else None,
        "fleets": [_fleet(fleet) for fleet in fleets],
        "layouts": [{**_layout(other), "recommended": listed[other.parallelism]} for other in others],
        "smallest": smallest and _layout(smallest),
        "command": commands[0] if commands else None,
        "commands": commands,
        "options": _options(source, fit, others, question.speculative),
        "notes": [_MEMORY_ONLY, *source.notes],
    }


def make_report(question: Namespace) -> dict[str, Any]:
    """Read the model's config, search the layouts, and describe the best one with its command."""
    machine = find_machine(question.gpu)
    machine = machine._replace(has_aiter=machine.has_aiter and not question.no_aiter)
    path = find_config(question.model)
    config = read_config(path)
    stored = stored_bytes(path.parent) if path.name == "config.json" else None
    serving = _serving(question, longest_sequence(config))
    with open_source(question, path, config, machine, serving) as source:
        return {
            "model": source.model.name if source.model else config.get("model_type"),
            "gpu": machine.name,
            "memory_bytes_per_gpu": machine.memory_bytes,
            "stored_bytes": stored,
            **_answer(source, machine, question, serving),
        }
