"""The CPU time and the allocations of one call of a layer's custom op, beside an earlier commit's.

python3 -m benchmarks.host_time [--baseline COMMIT] [--json]

Each tree runs in a process of its own, and the two take turns. Without a GPU, nothing is compiled, launched or
zeroed, so the figures leave out Triton's launcher and the driver, which both trees would pay for each launch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

# Only what every commit has.
import vllm_kimi_plugin
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu, detect_gpu
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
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


def work() -> None:
    """Answer each line of input with a measurement."""
    if not Path(vllm_kimi_plugin.__file__).is_relative_to(os.environ["PYTHONPATH"]):
        sys.exit(f"{vllm_kimi_plugin.__file__} was imported in place of {os.environ['PYTHONPATH']}")
    real = detect_gpu()

    def new_call(name: str, layer: str, tokens: int) -> Callable[[], object]:
        if real is None:
            launch_nothing(NAMED_GPUS[name])
        return make_call(real or NAMED_GPUS[name], WORKLOADS[layer], tokens, "cuda" if real else "cpu")

    @cache
    def warm_call(*case: Any) -> Callable[[], object]:
        call = new_call(*case)
        call()
        return call

    for line in sys.stdin:
        measure, name, layer, tokens = json.loads(line)
        call = warm_call(name, layer, tokens)
        if measure == "time":
            answer = microseconds(call, CALLS)
        elif measure == "allocations":
            answer = count_allocations(call)
        else:
            # Single calls, each just after its tensors were made: first with new counts, then with the same again.
            counts = range(tokens - NEW_COUNTS, tokens)
            answer = [median(microseconds(new_call(name, layer, count), 1) for count in counts) for _ in range(2)]
        print(json.dumps(answer), flush=True)


def start_worker(tree: Path) -> subprocess.Popen[str]:
    # The C allocator keeps what is freed, as torch's does on a GPU.
    caching = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    environment = {**os.environ, **caching, "PYTHONPATH": str(tree), "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    environment["KINETO_LOG_LEVEL"] = "6"  # Or the profiler logs each start.
    command = [sys.executable, __file__, "--worker"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def ask(worker: Any, *question: Any) -> Any:
    print(json.dumps(question), file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        sys.exit(f"A worker ended with status {worker.wait()}.")
    return json.loads(answer)


def compare(old: Any, new: Any, *case: Any) -> dict[str, Any]:
    rounds = [(ask(old, "time", *case), ask(new, "time", *case)) for _ in range(ROUNDS)]
    first, again = ask(new, "first", *case) if case[-1] > NEW_COUNTS else (None, None)
    return {
        **dict(zip(("gpu", "layer", "tokens"), case, strict=True)),
        "baseline_us": round(median(before for before, _ in rounds), 1),
        "us": round(median(after for _, after in rounds), 1),
        "ratio": round(median(after / before for before, after in rounds), 3),
        "baseline_allocations": ask(old, "allocations", *case),
        "allocations": ask(new, "allocations", *case),
        "new_token_count_us": first and round(first, 1),
        "new_over_known": first and round(first / again, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", default="9504900", help="the commit to compare with (default: %(default)s)")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work()
    gpus = [torch.cuda.get_device_name()] if detect_gpu() else ["h100", "mi300x"]
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "-C", str(ROOT), "archive", "--end-of-options", options.baseline]
        archive = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with start_worker(Path(folder)) as old, start_worker(ROOT) as new:
            rows = [compare(old, new, gpu, layer, tokens) for gpu in gpus for layer in LAYERS for tokens in TOKENS]
    if options.json:
        return print(json.dumps({"baseline": options.baseline, "launched": bool(detect_gpu()), "rows": rows}, indent=2))
    for cells in (rows[0], *(row.values() for row in rows)):
        widths = (max(len(name), *(len(str(row[name])) for row in rows)) for name in rows[0])
        print(
            *(f"{'' if cell is None else cell:>{width}}" for cell, width in zip(cells, widths, strict=True)), sep="  "
        )
    if not detect_gpu():
        print("No GPU: nothing was launched, and the launcher's own time is in neither column.")


if __name__ == "__main__":
    main()
