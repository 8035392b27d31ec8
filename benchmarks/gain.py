"""What a better kernel for the experts gains a whole server: as others published it, and by `plan`'s model of speed.

    python -m benchmarks.gain
    uv run --with matplotlib python -m benchmarks.gain docs/gain.svg

Nothing here is a measurement of the plugin. The modelled range runs from a kernel that is as good as the tuned ones
which the model was fitted to, up to one that reaches 60% of the FP8 peak. All else in the server stays the same.
"""

import math
import sys
from dataclasses import dataclass

import numpy as np

from benchmarks.speed_fit import roofline
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.models.parts import Experts, Parallelism
from vllm_kimi_plugin.tools.planner.roofline import Limit, Roofline, TimeFloor, Workload
from vllm_kimi_plugin.tools.planner.speed import AMD, NVIDIA

PUBLISHED = {
    # From 2 users to 40: https://rocm.blogs.amd.com/artificial-intelligence/kimi-k2.5-optimize/README.html
    "Kimi K2.5 on MI300X": (1.5, 2.6),
    # From 16 users to one: https://github.com/vllm-project/vllm/issues/50682
    "Kimi K3 on MI325X": (9, 15),
}
LOADS = (
    (1, Workload(1024, 1024)),
    (64, Workload(1024, 1024)),
    (64, Workload(8192, 1024)),
    (16, Workload(4096, 512, cached_len=61440)),
)
_BEST_ARITHMETIC = 0.6
_GENERIC_MICROSECONDS = {2: 190, 40: 1750, 10240: 24000}
"""One of K2.5's layers on the generic Triton kernel, by tokens. Derived from the first source's before and after."""


@dataclass(frozen=True)
class _OnGenericKernel(Roofline):
    """Its experts take as many times their floor as the generic kernel does at that size of batch."""

    def _experts(self, part: Experts, tokens: float) -> TimeFloor:
        def floor_of(count: float) -> float:
            return max(Roofline._experts(self, part, count)[1:3])

        slowness = [math.log(time / 1e6 / floor_of(count)) for count, time in _GENERIC_MICROSECONDS.items()]
        factor = math.exp(np.interp(math.log(tokens), np.log(list(_GENERIC_MICROSECONDS)), slowness))
        return TimeFloor(Limit.EXPERTS, floor_of(tokens) * factor * AMD.efficiency.bandwidth)


def modelled(gpu: str) -> tuple[float, float]:
    """Return the least and the most gain for Kimi K2.5 at TP 8, over all the loads."""
    tuned = (AMD if NAMED_GPUS[gpu].arch.is_amd else NVIDIA).efficiency
    stock, fp8 = (roofline("k2", gpu, Parallelism(8), bits, 8192) for bits in (16, 8))
    baseline = _OnGenericKernel(**vars(stock)) if gpu == "mi300x" else stock
    gains = []
    for users, workload in LOADS:
        before, alike, best = (one.round_of_requests(workload, users)[0] for one in (baseline, stock, fp8))
        shares = tuned.shares(best) | {
            Limit.EXPERTS: tuned._replace(arithmetic=_BEST_ARITHMETIC).shares(best)[Limit.EXPERTS]
        }
        gains += [tuned.seconds(before) / seconds for seconds in (tuned.seconds(alike), sum(shares.values()))]
    return round(min(gains), 1), round(max(gains), 1)


def ranges() -> dict[str, dict[str, tuple[float, float]]]:
    """Return the ranges of the README, by what they are."""
    ours = {f"Kimi K2.5 on {gpu.upper()}": modelled(gpu) for gpu in ("mi300x", "mi355x", "h200")}
    return {"Published by others, for their own kernels": PUBLISHED, "Our model, not a measurement": ours}


def draw(path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.hashsalt": "gain", "svg.fonttype": "none", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(figsize=(8, 2.9), layout="constrained")
    names: list[str] = []
    for (label, rows), style in zip(
        ranges().items(), ({"color": "#1f7ae0"}, {"color": "#c9ced6", "hatch": "//"}), strict=True
    ):
        places, (lows, highs) = range(len(names), len(names) + len(rows)), np.array(list(rows.values())).T
        bars = axes.barh(places, highs - lows, left=lows, height=0.6, edgecolor="#555", label=label, **style)
        axes.bar_label(bars, [f"{low:g} to {high:g} times" for low, high in rows.values()], padding=5)
        names += rows
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0.95, 32), xlabel="Throughput with a better kernel for the experts, as a multiple of stock's")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    for label, rows in ranges().items():
        print(label, *(f"  {name}: {low:g} to {high:g} times" for name, (low, high) in rows.items()), sep="\n")
    for picture in sys.argv[1:]:
        draw(picture)
