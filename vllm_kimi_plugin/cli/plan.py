"""Say whether a model fits, on which kernels, and with which command. Reads no weights."""

import argparse
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.output import print_json, print_table
from vllm_kimi_plugin.cli.planning import add_model_arguments, choose_fit, find_machine, make_planner
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.models.files import find_config, read_config, stored_bytes
from vllm_kimi_plugin.selection.attention import KV_DTYPES
from vllm_kimi_plugin.selection.command import further_options, serve_command, speculation_option
from vllm_kimi_plugin.selection.layouts import GPUS_PER_NODE, legal_layouts
from vllm_kimi_plugin.selection.plan import MOST_GPUS, Fit, LayerPlan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--gpu", help=f"{', '.join(NAMED_GPUS)}; default: this machine's")
    parser.add_argument("--backend", type=settings.normalize, choices=settings.BACKENDS)
    parser.add_argument("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto")
    parser.add_argument("--kv-cache-dtype", choices=KV_DTYPES, default="auto")
    parser.add_argument("--speculative", action="store_true", help="load the checkpoint's draft layers too")
    parser.add_argument("--no-aiter", action="store_true", help="plan for a ROCm machine that lacks AITER")


def _layout(fit: Fit) -> dict[str, Any]:
    layout = fit.parallelism
    return {
        "layout": str(layout),
        "gpus": layout.gpus,
        "nodes": -(-layout.gpus // GPUS_PER_NODE),
        "tensor_parallel": layout.tensor,
        "pipeline_parallel": layout.pipeline,
        "expert_parallel": layout.expert,
        "fits": fit.fits,
        "weight_bytes_per_gpu": fit.weight_bytes,
        "peak_bytes_per_gpu": fit.peak_bytes,
        "kv_cache_tokens": fit.cache_tokens,
    }


def _kind_of_layer(plan: LayerPlan) -> dict[str, Any]:
    *rejected, chosen = plan.selection.candidates
    return {
        "kind": plan.layer.kind,
        "format": plan.layer.format,
        "stock": plan.stock,
        "backend": chosen.backend,
        "kernel": chosen.kernel,
        "why": chosen.reason,
        "rejected": {candidate.name: candidate.reason for candidate in rejected},
    }


def _location(model: str, config_path: Path) -> str:
    """What `vllm serve` would be given. A config under another name says nothing of where the weights are."""
    if not Path(model).expanduser().exists():
        return model
    return str(config_path.parent.absolute()) if config_path.name == "config.json" else "MODEL"


def make_report(arguments: argparse.Namespace) -> dict[str, Any]:
    machine = find_machine(arguments.gpu)
    machine = machine._replace(has_aiter=machine.has_aiter and not arguments.no_aiter)
    path = find_config(arguments.model)
    planner = make_planner(
        read_config(path), machine, arguments.backend, arguments.dtype, arguments.kv_cache_dtype, arguments.speculative
    )
    model, fit, smallest = planner.sizer.model, choose_fit(planner, machine, arguments), planner.smallest()
    attention, layers = planner.attention(fit.parallelism), planner.layers(fit.parallelism)
    kinds = list({repr(kind): kind for kind in map(_kind_of_layer, layers)}.values())
    experts = (
        kinds[0] if layers and layers[0].layer.is_moe else {"backend": settings.Backend.STOCK if model.is_moe else None}
    )

    options = [
        f"--{name}={value}"
        for name, value in (("dtype", arguments.dtype), ("kv-cache-dtype", arguments.kv_cache_dtype))
        if value != "auto"
    ]
    options += [speculation_option(model)] if arguments.speculative else []
    chosen = planner.deployment.settings
    variables = {settings.BACKEND: chosen.backend} if chosen.backend != settings.AUTO else {}
    variables |= {settings.NVFP4_BACKEND: chosen.nvfp4_backend} if chosen.nvfp4_backend else {}
    return {
        "model": model.name,
        "gpu": machine.name,
        "memory_bytes_per_gpu": machine.memory_bytes,
        **_layout(fit),
        "weight_bytes": planner.whole_bytes(fit.parallelism),
        "stored_bytes": stored_bytes(path.parent) if path.name == "config.json" else None,
        "moe_backend": experts["backend"],
        "moe_kernel": experts.get("kernel"),
        "attention_backend": attention.backend or "stock",
        "attention": {
            "stock": planner.stock_attention(fit.parallelism) or "stock",
            "block_size": attention.block_size,
            "why": attention.reason,
            "rejected": attention.rejected,
            "sets": planner.variables(fit.parallelism),
        },
        "layers": kinds,
        "layouts": [_layout(planner.fit(layout)) for layout in legal_layouts(model, fit.parallelism.gpus)],
        "smallest": smallest and _layout(smallest),
        "command": serve_command(_location(arguments.model, path), model, fit, options, variables),
        "options": further_options(model, arguments.speculative),
    }


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"


def _print_choice(title: str, ours: str, stock: str, why: str, rejected: dict[str, str]) -> None:
    print(f"{title}: {ours} (stock: {stock})\n  {why}")
    for name, reason in rejected.items():
        print(f"  not {name}: {reason}")


def _print_report(report: dict[str, Any]) -> None:
    verdict = "fits" if report["fits"] else "DOES NOT FIT"
    print(f"{report['model']} {verdict} on {report['gpus']} x {report['gpu']} ({report['layout']})\n")
    print(f"Weights: {_gigabytes(report['weight_bytes'])} in all")
    sizes = (_gigabytes(report[f"{name}_bytes_per_gpu"]) for name in ("weight", "peak", "memory"))
    print("Each GPU: {} of weights, {} at the peak of loading, out of {}".format(*sizes))
    print(f"KV cache: about {report['kv_cache_tokens']:,} tokens\n")

    for kind in report["layers"]:
        ours = f"{kind['backend']}{'' if kind['kernel'] == 'plugin' else ' on ' + kind['kernel']}"
        _print_choice(f"{kind['kind']}, {kind['format']}", ours, kind["stock"], kind["why"], kind["rejected"])
    attention = report["attention"]
    block = f", block size {attention['block_size']}" if attention["block_size"] else ""
    _print_choice(
        "attention", report["attention_backend"] + block, attention["stock"], attention["why"], attention["rejected"]
    )
    for name, value in attention["sets"].items():
        print(f"  the plugin sets {name}={value}")

    print()
    print_table(
        ("Layout", "Nodes", "Fits", "Weights per GPU", "KV tokens"),
        [
            (
                one["layout"],
                one["nodes"],
                "yes" if one["fits"] else "no",
                _gigabytes(one["weight_bytes_per_gpu"]),
                f"{one['kv_cache_tokens']:,}",
            )
            for one in report["layouts"]
        ],
    )
    smallest = report["smallest"]
    fewest = f"{smallest['gpus']} ({smallest['layout']})" if smallest else f"more than {MOST_GPUS}"
    print(f"\nFewest GPUs that fit: {fewest}\n\n{report['command']}\n")
    for purpose, option in report["options"].items():
        print(f"For {purpose}, add {option}")


def run(arguments: argparse.Namespace) -> int:
    (print_json if arguments.json else _print_report)(make_report(arguments))
    return 0
