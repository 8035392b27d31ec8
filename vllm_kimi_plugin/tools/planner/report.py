"""Answer a question to `plan`, which is the command's parsed options, with the report that `--json` prints."""

import math
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.files import stored_bytes
from vllm_kimi_plugin.tools.configs import find_config, longest_sequence, read_config
from vllm_kimi_plugin.tools.planner.command import serve_command
from vllm_kimi_plugin.tools.planner.demand import NO_SPEED, Demand, slow_kernel
from vllm_kimi_plugin.tools.planner.fit import Fit, Serving
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE, Wanted, nodes_for
from vllm_kimi_plugin.tools.planner.machine import Machine, find_machine
from vllm_kimi_plugin.tools.planner.search import GPU_COUNTS, Fleet, Search
from vllm_kimi_plugin.tools.planner.sources import Source, open_source
from vllm_kimi_plugin.tools.planner.speed import USABLE_TOKENS_PER_SECOND
from vllm_kimi_plugin.tools.planner.switches import offered_switches


def _serving(question: Namespace, longest: int) -> Serving:
    serving = Serving(*(getattr(question, name) for name in Serving._fields))
    length, batch = serving.max_model_len, serving.max_num_batched_tokens
    if length and longest and length > longest:
        raise PluginError(f"--max-model-len {length} is more than this model's {longest} tokens")
    if batch and batch < serving.sequences:
        raise PluginError(f"--max-num-batched-tokens {batch} is less than --max-num-seqs {serving.sequences}")
    return serving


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


def _fleet(fleet: Fleet, speed: dict[str, Any] | None) -> dict[str, Any]:
    flags = _with_sequences(fleet.serving, fleet.fit).options()
    return {"total_gpus": fleet.gpus, "replicas": fleet.replicas, "flags": flags, **_layout(fleet.fit), "speed": speed}


def _gpus(search: Search, machine: Machine, question: Namespace) -> int:
    wanted = search.wanted
    copies = (wanted.data or 1) * (wanted.pipeline or 1)
    if gpus := question.gpus or (wanted.tensor and wanted.tensor * copies) or machine.gpus:
        return int(gpus)
    smallest = search.smallest(count * copies for count in GPU_COUNTS)
    return smallest.parallelism.gpus if smallest else max(GPUS_PER_NODE, wanted.context or 1) * copies


def _warnings(question: Namespace, demand: Demand, fit: Fit, speed: dict[str, Any] | None) -> Iterator[str]:
    workload = demand.workload
    if fit.fits and workload.length > max(fit.max_model_len, 2):
        yield f"The KV cache holds a request of {fit.max_model_len:,} tokens, not {workload.length:,}."
    if speed:
        yield from _speed_warnings(question, demand, speed)
    has_lengths = question.input_len or question.output_len or question.cached_len or demand.tokens_per_second
    if fit.fits and demand.users and has_lengths and not question.max_model_len:
        yield f"This server refuses requests of over {workload.length:,} tokens. Give --max-model-len for your longest."


def _speed_warnings(question: Namespace, demand: Demand, speed: dict[str, Any]) -> Iterator[str]:
    each, workload = speed["estimated_tokens_per_second_per_user"], demand.workload
    if each < min(USABLE_TOKENS_PER_SECOND, demand.tokens_per_second or math.inf):
        lengths = "" if question.input_len else "Give your own --input-len and --output-len. "
        yield (
            f"TOO SLOW TO USE: each user would get about {each:.2g} tokens a second, with prompts of "
            f"{workload.cached_len + workload.input_len:,} tokens. {lengths}"
            "--min-tokens-per-second sizes a fleet for speed."
        )
    if kernel := speed["generic_kernel"]:
        yield f"THE SPEED BELOW IS TOO HIGH: {slow_kernel(kernel)}. Do not use it to judge the plugin's gain."
    if waiting := speed["max_concurrency"] - speed["running_requests"]:
        yield f"Only {speed['running_requests']:,} such requests run at once, so {waiting:,} wait in a queue."


def _too_slow(source: Source, search: Search, demand: Demand, gpus: int | None) -> PluginError:
    """Return the error for a speed that no replica reaches, with the speed of the largest one that was tried."""
    fit = search.best(gpus) if gpus else search.smallest(count for count in GPU_COUNTS if count >= GPUS_PER_NODE)
    speed = fit and demand._replace(concurrency=1).speed(source, fit, search.serving)
    message = f"no fleet is estimated to give each user {demand.tokens_per_second:g} tokens a second."
    if not fit or not speed:
        return PluginError(message)
    if kernel := speed["generic_kernel"]:
        why = f"{slow_kernel(kernel)}. Another layout, named with -tp, may get another kernel."
        return PluginError(f"--min-tokens-per-second cannot be used on {fit.parallelism}: {why}")
    alone = speed["estimated_tokens_per_second"]
    return PluginError(f"{message} Alone on {fit.parallelism}, a user would get about {alone:.0f}.")


def _choose(
    source: Source, machine: Machine, question: Namespace, serving: Serving, demand: Demand
) -> tuple[Fit, Serving, list[Fleet]]:
    wanted = Wanted(
        question.tensor_parallel_size, question.enable_expert_parallel, question.data_parallel_size,
        question.decode_context_parallel_size, question.pipeline_parallel_size,
    )  # fmt: skip
    fast_users = partial(demand.fast_users, source) if demand.tokens_per_second else None
    search = Search(source.estimator, serving, wanted, demand.concurrency or math.inf, fast_users)
    if fleets := search.fleets(demand.users, question.gpus) if demand.users else []:
        return fleets[0].fit, fleets[0].serving, fleets
    fit = search.best(_gpus(search, machine, question))
    if not (demand.users and fit.fits):
        return fit, serving, []
    # Only a layout that is not recommended holds the model.
    if not (fleet := search.fleet_of(demand.users, fit, serving)):
        raise _too_slow(source, search, demand, question.gpus)
    return fit, serving, [fleet]


def _answer(source: Source, machine: Machine, question: Namespace, serving: Serving, demand: Demand) -> dict[str, Any]:
    fit, serving, fleets = _choose(source, machine, question, serving, demand)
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
    options = [*_with_sequences(serving, fit).options(), *source.options_for(layout)]
    commands = [
        serve_command(source.location, source.model, fit, options, source.variables, node)
        for node in range(nodes_for(layout) * fit.fits)
    ]
    contexts = [one.context for one in listed if one._replace(context=1) == layout != one]
    offers = offered_switches(source, fit, serving, contexts, machine.gpu.arch.is_amd, question.speculative)
    switches = list(offers) if fit.fits else []
    speed = demand.speed(source, fit, serving, fleets[0].replicas if fleets else None)
    return {
        **_layout(fit),
        **choices,
        "sized_by": "rehearsal" if source.is_rehearsed else "config",
        "users": demand.users,
        "replicas": fleets[0].replicas if fleets else None,
        "total_gpus": fleets[0].gpus if fleets else None,
        "fleets": [_fleet(fleet, demand.speed(source, *fleet)) for fleet in fleets],
        "speed": speed,
        "layouts": [{**_layout(other), "recommended": listed[other.parallelism]} for other in others],
        "smallest": smallest and _layout(smallest),
        "command": commands[0] if commands else None,
        "commands": commands,
        "options": {one.purpose: one.add for one in switches if one.add.lstrip("'").startswith("--")},
        "switches": [one._asdict() for one in switches],
        "warnings": list(_warnings(question, demand, fit, speed)),
        "notes": [NO_SPEED] * (source.is_rehearsed or not machine.known_name) + source.notes,
    }


def make_report(question: Namespace) -> dict[str, Any]:
    """Read the model's config, search the layouts, and describe the best one with its command."""
    machine = find_machine(question.gpu)
    machine = machine._replace(has_aiter=machine.has_aiter and not question.no_aiter)
    path = find_config(question.model)
    config = read_config(path)
    stored = stored_bytes(path.parent) if path.name == "config.json" else None
    serving = _serving(question, longest_sequence(config))
    demand, length = Demand.of(question, longest_sequence(config))
    serving = serving._replace(max_model_len=length)
    with open_source(question, path, config, machine, serving) as source:
        return {
            "name": question.model,
            "model": source.model.name if source.model else config.get("model_type"),
            "gpu": machine.name,
            "memory_bytes_per_gpu": machine.memory_bytes,
            "stored_bytes": stored,
            **_answer(source, machine, question, serving, demand),
        }
