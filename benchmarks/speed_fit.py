"""Fit the constants of `plan`'s speed model to the measurements that others have published, and say how well it does.

    python -m benchmarks.speed_fit

Each row of published.csv names its source. `kind` says whether the experts ran on a tuned kernel, on a generic one, or
with a draft. `bits` is the width that they multiplied in, and `weights` their format if it is not the model's own.
`batch` is a guess where the source gives no `--max-num-batched-tokens`. `metric` says whether the figure counts output
tokens over whole requests (`e2e`), output tokens between prompts (`decode`), or prompt tokens (`prefill`).
"""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vllm_kimi_plugin.formats.dialects.dialect import FP8_BLOCK, Uncovered
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.parts import Experts, Matrix, Parallelism, Part
from vllm_kimi_plugin.selection.memory import Sizer, as_stored
from vllm_kimi_plugin.tools.catalog import CATALOG, PEAKS
from vllm_kimi_plugin.tools.planner.roofline import EngineStep, Roofline, TimeFloor, Workload
from vllm_kimi_plugin.tools.planner.speed import Efficiency, ceiling_seconds

_BITS_A_WEIGHT = {"int4": 4.5, "mxfp4": 4.25, "int4-channel": 4, "fp8": 8}
_OWN_WEIGHTS = {"k2": "int4", "k3": "mxfp4", "v4": "mxfp4"}
_SHARES = np.arange(4, 41) / 40
_GRID = [axis.ravel() for axis in np.meshgrid(_SHARES, _SHARES, np.arange(41) / 1e5)]


class Point(NamedTuple):
    """A published measurement: the seconds that some work took, and that work's floors."""

    row: dict[str, str]
    seconds: float
    floors: list[TimeFloor]

    def error(self, efficiency: Efficiency) -> float:
        """Return the estimated speed over the published one."""
        return self.seconds / efficiency.seconds(self.floors)


def roofline(model: str, gpu: str, layout: Parallelism, bits: int, batch: int, weights: str = "") -> Roofline:
    """Return a model of the catalog on some GPUs, quantized as it is published."""

    def quantized(part: Part) -> Part:
        if isinstance(part, Experts):
            return replace(part, scheme=Uncovered("", "", _BITS_A_WEIGHT[weights or _OWN_WEIGHTS[model]]))
        return replace(part, scheme=FP8_BLOCK) if isinstance(part, Matrix) and model == "v4" else part

    plain = _described(model, NAMED_GPUS[gpu].arch.is_amd)
    layers = {id(block): tuple(map(quantized, block)) for block in {id(one): one for one in plain.layers}.values()}
    sizer = Sizer(replace(plain, layers=tuple(layers[id(block)] for block in plain.layers)))
    return Roofline(sizer, CATALOG[model], PEAKS[gpu], layout, as_stored, bits, 2, batch)


_described = cache(lambda model, is_amd: describe_model(CATALOG[model], is_amd))


def _point(row: dict[str, str]) -> Point:
    layout = Parallelism(int(row["tp"]), expert=row["ep"] == "1", context=int(row["dcp"]))
    server = roofline(row["model"], row["gpu"], layout, int(row["bits"]), int(row["batch"]), row["weights"])
    users, workload = int(row["users"]), Workload(int(row["input_len"]), int(row["output_len"]))
    if row["metric"] == "decode":
        tokens, floors = users, server.step(EngineStep(users, workload.input_len))
    else:
        tokens = workload.input_len if row["metric"] == "prefill" else users * workload.output_len
        floors = server.round_of_requests(workload, users)[0]
    return Point(row, tokens / float(row["tokens_per_second"]), floors)


@cache
def points() -> list[Point]:
    with Path(__file__).with_name("published.csv").open() as file:
        return [_point(row) for row in csv.DictReader(file)]


def _misses(point: Point) -> np.ndarray:
    """Return the squared logarithm of its error at each place of the grid."""
    bandwidth, arithmetic, latency = _GRID
    seconds = sum(
        np.maximum(one.moving / bandwidth, one.multiplying / arithmetic) + one.layers * latency for one in point.floors
    )
    return np.log(point.seconds / seconds) ** 2


def fit(is_amd: bool) -> tuple[Efficiency, list[float]]:
    """Return a vendor's constants, and each tuned point's error when its source is left out of the fit."""
    tuned = [one for one in points() if one.row["kind"] == "tuned" and NAMED_GPUS[one.row["gpu"]].arch.is_amd == is_amd]
    misses = [(one.row["source"], _misses(one)) for one in tuned]

    def without(source: str | None) -> Efficiency:
        best = np.argmin(sum(miss for other, miss in misses if other != source))
        return Efficiency(*(float(axis[best]) for axis in _GRID))

    return without(None), [one.error(without(one.row["source"])) for one in tuned]


if __name__ == "__main__":
    fits = {is_amd: fit(is_amd) for is_amd in (True, False)}
    for is_amd, (constants, errors) in fits.items():
        print("AMD:" if is_amd else "NVIDIA:", constants)
        print(f"  {len(errors)} points, each with its source left out: {min(errors):.2f} to {max(errors):.2f}")
    print("Then for each point: the ceiling and the estimate, as multiples of the published speed")
    for point in points():
        what = "{model} {gpu} TP {tp} DCP {dcp} {input_len}+{output_len} x {users}, {kind}".format(**point.row)
        estimate = point.error(fits[NAMED_GPUS[point.row["gpu"]].arch.is_amd][0])
        print(f"{what:55} {point.seconds / ceiling_seconds(point.floors):6.1f} {estimate:6.2f}")
