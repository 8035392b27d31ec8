"""`plan`'s report, for people."""

from typing import Any

from vllm_kimi_plugin.cli.output import print_table
from vllm_kimi_plugin.kernels.schedule import describe_switch
from vllm_kimi_plugin.tools.numbers import counted, number
from vllm_kimi_plugin.tools.planner.command import HEAD_NODE
from vllm_kimi_plugin.tools.planner.fit import MOST_GPUS


def _gigabytes(count: int | None) -> str:
    if not count:
        return "unknown"
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def _print_verdict(report: dict[str, Any]) -> None:
    model, gpu, layout = report["name"], report["gpu"], report["layout"]
    if not report["fits"]:
        verdict = "CANNOT RUN" if report["is_refused"] else "DOES NOT FIT"
        print(f"{model} {verdict} on {report['gpus']} x {gpu} ({layout}): {report['why_not']}")
    elif report["replicas"]:
        need = f"{counted(report['users'], 'user')} with room for {report['max_model_len']:,} tokens each"
        replicas = f"{report['replicas']} x {report['gpus']} GPUs ({layout})"
        print(f"{model} needs {report['total_gpus']} x {gpu} for {need}, as {replicas}")
    else:
        print(f"{model} fits on {report['gpus']} x {gpu} ({layout})")
    for warning in report["warnings"]:
        print(f"WARNING: {warning}")


def _print_speed(report: dict[str, Any]) -> None:
    speed = report["speed"]
    cached = f"{speed['cached_len']:,} cached, " * bool(speed["cached_len"])
    lengths = f"{cached}{speed['input_len']:,} input and {speed['output_len']:,} output tokens"
    print(f"Speed of one replica with {speed['max_concurrency']:,} at once, for requests of {lengths}:")
    figures = {
        "Output tokens a second": "tokens_per_second",
        "The same for each user": "tokens_per_second_per_user",
        "Seconds to the first token": "seconds_to_first_token",
    }
    rows = [
        [title, *(number(speed[f"{kind}_{key}"]) for kind in ("estimated", "ceiling"))]
        for title, key in figures.items()
    ]
    print_table(("", "Estimate", "Ceiling"), rows)
    limit, (low, high) = speed["limited_by"], speed["estimate_over_published"]
    cost, each = (
        "the latency of launching each layer" if limit == "latency" else limit,
        speed["estimated_tokens_per_second_per_user"],
    )
    print(f"Limited by {cost}, which takes {speed['time_shares'][limit]:.0%} of the time.")
    print("This is a model of tuned kernels. The plugin's own kernels have never been timed on a GPU.")
    print(f"On published servers left out of its fit, the estimate was {low:.2f} to {high:.2f} times the real speed.")
    print(f"By that, a user would really get {number(each / high)} to {number(each / low)} tokens a second.")
    if speed["extrapolates_to"]:
        print(f"Here it extrapolates, to: {'; '.join(speed['extrapolates_to'])}.")


def _print_memory(report: dict[str, Any]) -> None:
    loaded, stored = report["weight_bytes"], report["stored_weight_bytes"]
    has_grown = stored and loaded > 1.03 * stored
    growth = has_grown and f", {loaded / stored - 1:.1%} more than the {_gigabytes(stored)} of the checkpoint's format"
    print(f"Weights: {_gigabytes(loaded)} in all{growth or ''}")
    sizes = (_gigabytes(report[f"{name}_bytes_per_gpu"]) for name in ("weight", "peak", "memory"))
    print("Each GPU: {} of weights, {} at the peak of loading, out of {}".format(*sizes))
    if dense := report["fp8_dense"]:
        saved, after, before = (
            _gigabytes(dense[key])
            for key in ("saved_bytes_per_gpu", "read_bytes_per_token", "read_bytes_per_token_without")
        )
        print(f"FP8 for {' and '.join(dense['modules'])} saves {saved} on each GPU.")
        print(f"For one token, a GPU reads {after} of weights in place of {before}.")
    if report["fits"]:
        engines = f", in each of {report['data_parallel']} engines" if report["data_parallel"] > 1 else ""
        requests = f"{report['concurrent_requests']:,} requests of {report['max_model_len']:,}"
        print(f"KV cache: about {report['kv_cache_tokens']:,} tokens, or {requests}{engines}")


def _print_choice(title: str, ours: str, choice: dict[str, Any]) -> None:
    stock = f" (stock: {choice['stock']})" if choice["stock"] else ""
    print(f"{title}: {ours}{stock}\n  {choice['why']}")
    if first := choice.get("fp8_from_tokens"):
        print(f"  {describe_switch(first - 1)}")
    for name, reason in choice["rejected"].items():
        print(f"  not {name}: {reason}")


def _print_kernels(report: dict[str, Any]) -> None:
    for kind in report["layers"]:
        ours = {"plugin": kind["backend"]}.get(kind["kernel"], f"{kind['backend']} on vLLM's {kind['kernel']}")
        ours = ours.removeprefix("stock on ")
        _print_choice(", ".join(filter(None, (kind["kind"], kind["format"]))), ours, kind)
    attention = report["attention"]
    block = f", block size {attention['block_size']}" if attention["block_size"] else ""
    _print_choice("attention", report["attention_backend"] + block, attention)
    for name, value in attention["sets"].items():
        print(f"  the plugin sets {name}={value}")


def _print_layouts(report: dict[str, Any]) -> None:
    if report["fleets"]:
        rows = [
            [
                *map(fleet.get, ("total_gpus", "replicas", "gpus", "nodes", "layout", "users_per_replica")),
                fleet["speed"] and number(fleet["speed"]["estimated_tokens_per_second_per_user"]),
                " ".join(fleet["flags"]),
            ]
            for fleet in report["fleets"]
        ]
        print(
            "The best fleet for each size of replica. The first is the one chosen. --gpus sets the size of a replica."
        )
        print_table(
            (
                "GPUs",
                "Replicas",
                "GPUs each",
                "Nodes each",
                "Layout",
                "Users that fit in one",
                "Tokens/s a user",
                "Flags",
            ),
            rows,
        )
        return
    rows = [
        [
            one["layout"],
            one["nodes"],
            "yes" if one["fits"] else "no",
            _gigabytes(one["weight_bytes_per_gpu"]),
            f"{one['kv_cache_tokens'] * one['data_parallel']:,}",
            f"{one['users_per_replica']} x {one['max_model_len']:,}" if one["fits"] else None,
        ]
        for one in report["layouts"]
        if one["recommended"] or one["layout"] == report["layout"]
    ]
    print_table(("Layout", "Nodes", "Fits", "Weights per GPU", "KV tokens", "Requests"), rows)
    smallest = report["smallest"]
    fewest = f"{smallest['gpus']} ({smallest['layout']})" if smallest else f"none up to {MOST_GPUS}"
    print(f"\nFewest GPUs that fit: {fewest}")


def _print_commands(report: dict[str, Any]) -> None:
    if len(report["commands"]) > 1:
        print(f"\nOne command for each node. Put node 0's address in place of {HEAD_NODE}.")
    if (report["replicas"] or 0) > 1:
        print(f"\nStart this for each of the {report['replicas']} replicas:")
    for command in report["commands"]:
        print(f"\n{command}")
    print()
    for switch in report["switches"]:
        print(f"For {switch['purpose']}, {'set' if switch['add'][0].isalpha() else 'add'} {switch['add']}")
        if switch["published_effect"]:
            print(f"  Published: {switch['published_effect']}")
        print(f"  Accuracy: {switch['accuracy_cost']}")
    for note in report["notes"]:
        print(note)


def print_report(report: dict[str, Any]) -> None:
    """Print `plan`'s report for people, with the verdict first and the command last."""
    for section in (_print_verdict, *[_print_speed] * bool(report["speed"]), _print_memory, _print_kernels):
        section(report)
        print()
    _print_layouts(report)
    if report["commands"]:
        _print_commands(report)
