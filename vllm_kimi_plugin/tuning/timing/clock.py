"""Measure the GPU. Tests replace this class, and nothing else."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.fp8 import fp8_dtype
from vllm_kimi_plugin.hardware import Gpu, detect_gpu

_REPLAYS = 15
_WARM_UP_SECONDS = 0.05
"""A GPU that was idle is first raising its clock, and then lowering it to its power limit."""


class Clock:
    """Times calls on the GPU."""

    device = "cuda"
    rotation_bytes = 2**29
    """Calls take turns over this many bytes of weights: twice MI300X's cache, and ten times Hopper's."""

    def __init__(self) -> None:
        gpu = detect_gpu()
        if gpu is None:
            raise PluginError("timing needs an sm90, gfx942 or gfx950 GPU. `vllm-kimi bench --static` needs none.")
        self.gpu: Gpu = gpu
        self.name: str = torch.cuda.get_device_name()

    def microseconds(self, calls: Sequence[Callable[[], object]]) -> float:
        """Return the median time of a call, over replays of one graph that holds them all."""
        for call in calls:
            call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        warm = time.monotonic() + _WARM_UP_SECONDS
        while time.monotonic() < warm:
            graph.replay()
            torch.cuda.synchronize()
        events = [torch.Event("cuda", enable_timing=True) for _ in range(_REPLAYS + 1)]
        # Queued behind this replay, the timed ones do not wait for the host.
        graph.replay()
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
        return 1000 * milliseconds / len(calls)

    def scratch_bytes(self, call: Callable[[], object]) -> int:
        """Return the peak of what a call allocates, its output included."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def share_held_by_others(self) -> float:
        """Return the share of the GPU's memory that is in use for anything but this process's tensors."""
        free, total = torch.cuda.mem_get_info()
        return (total - free - torch.cuda.memory_reserved()) / total

    def bytes_per_microsecond(self) -> float:
        """Read and written, by a large copy. Of random bytes like the weights', since zeros draw less power."""
        source = torch.randint(256, (2 * self.rotation_bytes,), dtype=torch.uint8, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.microseconds([lambda: target.copy_(source)])

    def fp8_operations_per_microsecond(self) -> float:
        """Measure the FP8 rate with a large matrix product of torch's."""
        size, one = 8192, torch.ones((), device=self.device)
        a, b = torch.randn(2, size, size, device=self.device).to(fp8_dtype(self.gpu.arch.fnuz))
        return 2 * size**3 / self.microseconds([lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)])
