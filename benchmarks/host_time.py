"""The CPU time and the allocations of one call of a layer's custom op, for known token counts and for new ones.

python3 -m benchmarks.host_time [--json]

Without a GPU, nothing is compiled, launched or zeroed, so the figures leave out Triton's launcher and the driver.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu, detect_gpu
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule

LAYERS, TOKENS = ("k2-tp8", "k2-mlp-down-tp8"), (1, 64, 8192)
ROUNDS, CALLS = 21, 30
"""So few calls in a round that a GPU's queue never fills."""
NEW_COUNTS = 31
DTYPE = torch.bfloat16


class IdleKernel(triton.compiler.CompiledKernel):
    def __init__(self, source: Any, **_options: Any) -> None:
        self.src, self.name, self.asm = source, source.name, {"ptx": ""}
        self.metadata = SimpleNamespace(target=triton.runtime.driver.active.get_current_target())
        self.module = self.function = self.packed_metadata = 0
        self._run = lambda *_arguments: None

    def __del__(self) -> None:
        """It has no module to unload."""


def launch_nothing(gpu: Gpu) -> None:
    arch = gpu.arch
    target = GPUTarget("hip", arch.name, 64) if arch.is_amd else GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: arch.name, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    triton.compiler.compile = IdleKernel
    torch.Tensor.zero_ = lambda tensor: tensor


def make_call(gpu: Gpu, shape: Shape, tokens: int, device: str) -> Callable[[], object]:
    layout = Layout(NVFP4, "w4a8", gpu.arch)
    schedule = default_schedule(gpu, layout, DTYPE, shape)
    if not isinstance(shape, MoEShape):
        linear, weight = (
            LinearKernel(layout, shape.outputs, schedule),
            PackedWeight.empty(layout, 1, *shape, DTYPE, device),
        )
        x = torch.empty(tokens, shape.inputs, dtype=DTYPE, device=device)
        return lambda: linear(x, weight)
    moe = MoEKernel(layout, shape.activation, schedule)
    w13, w2 = (PackedWeight.empty(layout, shape.experts, *size, DTYPE, device) for size in (shape.gate_up, shape.down))
    out, x = (torch.empty(tokens, shape.hidden, dtype=DTYPE, device=device) for _ in range(2))
    weights = torch.rand(tokens, shape.top_k, device=device)
    ids = torch.randint(shape.experts, weights.shape, dtype=torch.int32, device=device)
    return lambda: moe(out, x, w13, w2, weights, ids)


def count_allocations(call: Callable[[], object]) -> int:
    """Every tensor with memory of its own comes from one of these two."""
    with torch.autograd.profiler.profile() as profile:
        call()
    return sum(event.name in ("aten::empty", "aten::empty_strided") for event in profile.function_events)


def microseconds(call: Callable[[], object], calls: int) -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.process_time()
    for _ in range(calls):
        call()
    return (time.process_time() - start) / calls * 1e6


def measure(gpu: Gpu, layer: str, tokens: int, device: str) -> dict[str, Any]:
    """Time a known token count, and single calls with the counts just below it: first new, and then known."""
    new_call = partial(make_call, gpu, WORKLOADS[layer], device=device)
    (call := new_call(tokens))()
    row = {"layer": layer, "tokens": tokens, "allocations": count_allocations(call)}
    row |= {"us": round(median(microseconds(call, CALLS) for _ in range(ROUNDS)), 1), "new_over_known": None}
    if tokens > NEW_COUNTS:
        counts = range(tokens - NEW_COUNTS, tokens)
        first, again = (median(microseconds(new_call(count), 1) for count in counts) for _ in range(2))
        row["new_over_known"] = round(first / again, 2)
    return row


def main() -> None:
    """Measure each layer on this GPU, or else as an H100 and as an MI300X."""
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Or the profiler logs each start.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    as_json, real, rows = parser.parse_args().json, detect_gpu(), []
    for gpu in [real] if real else [NAMED_GPUS["h100"], NAMED_GPUS["mi300x"]]:
        if not real:
            launch_nothing(gpu)
        cases = product(LAYERS, TOKENS, ["cuda" if real else "cpu"])
        rows += [{"arch": gpu.arch.name, **measure(gpu, *case), "launched": bool(real)} for case in cases]
    emit_report(as_json, rows, lambda _: print_table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == "__main__":
    main()
