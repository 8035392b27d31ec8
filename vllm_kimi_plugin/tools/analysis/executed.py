"""Count the instructions that our kernels and vLLM's INT4 Triton kernel execute in the emulator. Counts are not times.

The problem is a piece of a layer: as many experts as a token chooses, each with the mean number of rows that a used
expert gets. At one token that is the whole layer. Each side uses its tiles for the whole layer and token count.
"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import INT4
from vllm_kimi_plugin.formats.random import checkpoint_like_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.layer import moe
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.schedule import launch_choice
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.settings import Backend
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS
from vllm_kimi_plugin.tools.children import in_workers
from vllm_kimi_plugin.tools.emulator import emulate
from vllm_kimi_plugin.tools.emulator.program import INSTRUCTION_CLASSES
from vllm_kimi_plugin.tools.progress import progress
from vllm_kimi_plugin.tuning.defaults import default_schedule

_ALLOWED_ERROR = 0.015
"""In any token's result. Summing 8 experts in bfloat16 explains a third of it."""
_GEMMS = ("_gate_up_kernel", "_down_kernel", "fused_moe_kernel_gptq_awq")
"""How their names end."""
_TUNED_GPU = "mi355x"
"""vLLM has no tuned tiles of this kernel for gfx942."""
_BYTES = ("global_load_bytes", "global_store_bytes", "global_atomic_bytes", "lds_read_bytes", "lds_write_bytes")
_VLLM_WITHOUT_A_GPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_PLUGINS": "",
    # Where it finds no GPU, vLLM puts a placeholder in Triton's place, unless this is empty.
    "CUDA_VISIBLE_DEVICES": "",
    # Its log would go into the report, and warns of what only serving needs.
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


@dataclass(frozen=True)
class Executed:
    arch: str
    model: str
    format: str
    tokens: int
    experts: int
    rows: int
    """For each expert."""
    backend: str
    """One of ours, or "stock"."""
    tiles: list[dict[str, Any]]
    error: float
    """In the worst token, against the reference with the backend's rounding."""
    gemm_instructions: int
    """One for each wave that executes it. Waits and no-ops are left out."""
    layer_instructions: int | None
    """With routing, quantizing and summing. None for stock, whose other kernels are not Triton's."""
    gemm_counts: dict[str, int]
    """Instructions by class, and bytes moved."""
    best_tiles: list[dict[str, Any]] | None = None
    best_gemm_instructions: int | None = None
    """For stock: with its own tiles or with those that vLLM has tuned for another AMD GPU, whichever takes fewer."""


def _rows_per_expert(shape: MoEShape, tokens: int) -> int:
    """The mean among the experts that get any, under uniform routing."""
    share = shape.top_k / shape.experts
    return round(tokens * share / (1 - (1 - share) ** tokens))


@cache
def _experts(shape: MoEShape) -> tuple[QuantizedWeight, QuantizedWeight]:
    generator = torch.Generator().manual_seed(0)
    sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
    w13, w2 = (checkpoint_like_weight(INT4, (shape.top_k, *size), torch.bfloat16, generator) for size in sizes)
    return w13, w2


def _instructions(counts: Counter[str]) -> int:
    return sum(counts[name] for name in INSTRUCTION_CLASSES if name != "wait")


def _emulated(gpu: Gpu, run: Callable[[], Tensor]) -> tuple[Tensor, Counter[str], Counter[str]]:
    """The result, the GEMMs' counts and all kernels' counts."""
    with emulate(gpu, twice=False) as emulator:
        result = run()
    gemms = sum((counts for name, counts in emulator.counts.items() if name.endswith(_GEMMS)), Counter[str]())
    if not gemms:
        raise PluginError(f"none of {', '.join(_GEMMS)} ran, so there is nothing to count")
    return result, gemms, sum(emulator.counts.values(), Counter[str]())


def count_executed(arch: str, tokens: int, model: str, backends: Sequence[str]) -> list[Executed]:
    """Stock's row, then each backend's. Needs a process of its own, since it sets vLLM up for the CPU."""
    os.environ.update(_VLLM_WITHOUT_A_GPU)
    from vllm_kimi_plugin.tools.analysis.stock_int4 import stock_moe, stock_tiles

    gpu_name, gpu = next((name, gpu) for name, gpu in NAMED_GPUS.items() if gpu.arch.name == arch)
    shape, generator = MOE_WORKLOADS[model], torch.Generator().manual_seed(1)
    rows, (w13, w2) = _rows_per_expert(shape, tokens), _experts(shape)
    x = torch.randn(rows, shape.hidden, generator=generator).bfloat16()
    weights, order = torch.rand(rows, shape.top_k, generator=generator).sort()
    ids = order.int()

    def measure(backend: str, tiles: Sequence[Any], reference: Reference, run: Callable[[], Tensor]) -> Executed:
        result, gemms, layer = _emulated(gpu, run)
        error = max(map(relative_error, result, reference.moe(x, w13, w2, weights, ids, None, shape.activation)))
        if error > _ALLOWED_ERROR:
            raise PluginError(f"{backend} is {error:.1%} off the reference on {arch} at {tokens} tokens")
        return Executed(
            arch=arch,
            model=model,
            format=INT4.name,
            tokens=tokens,
            experts=shape.top_k,
            rows=rows,
            backend=backend,
            tiles=list(tiles),
            error=error,
            gemm_instructions=_instructions(gemms),
            layer_instructions=None if backend == Backend.STOCK else _instructions(layer),
            gemm_counts={name: gemms[name] for name in (*INSTRUCTION_CLASSES, *_BYTES)},
        )

    def measure_ours(backend: str) -> Executed:
        layout = Layout(INT4, backend, gpu.arch)
        reader, config = launch_choice(layout, default_schedule(gpu, layout, x.dtype, shape), tokens)
        packed = pack(w13, layout, gated=True), pack(w2, layout)

        def run() -> Tensor:
            out = torch.full_like(x, torch.nan)
            moe(out, x, *packed, weights, ids, None, shape.activation, reader, config)
            return out

        tiles = config.gate_up._asdict(), config.down._asdict()
        return measure(backend, tiles, Reference.of(layout, reader.is_fp8), run)

    def measure_stock(tiles: Any) -> Executed:
        run = partial(stock_moe, x, w13, w2, weights, ids, shape.activation, tiles)
        return measure(Backend.STOCK, tiles, Reference(), run)

    own, tuned = stock_tiles(gpu_name, shape, tokens), stock_tiles(_TUNED_GPU, shape, tokens)
    stock = measure_stock(own)
    best = min(stock, stock if tuned == own else measure_stock(tuned), key=lambda one: one.gemm_instructions)
    stock = replace(stock, best_tiles=best.tiles, best_gemm_instructions=best.gemm_instructions)
    return [stock, *map(measure_ours, backends)]


def count_each(
    archs: Sequence[str], tokens: Sequence[int], model: str, backends: Sequence[str], jobs: int
) -> list[Executed]:
    """Count the instructions for each architecture and batch size, emulated in that many processes."""
    cases = [(arch, count, model, backends) for arch in archs for count in tokens]
    return [one for each in progress(in_workers(jobs, count_executed, cases), "Emulating", len(cases)) for one in each]
