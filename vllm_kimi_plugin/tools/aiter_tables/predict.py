"""Predict the tuner's kernel for a shape from the measured rows nearest to it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.storage import write_atomically
from vllm_kimi_plugin.tools.aiter_tables import shapes
from vllm_kimi_plugin.tools.catalog import CATALOG
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter, is_ck, suits
from vllm_kimi_plugin.tuning.aiter_tables.merge import OTHER_UNITS, SAME_UNITS
from vllm_kimi_plugin.tuning.aiter_tables.table import (
    DISTINCT_SIZES,
    KINDS,
    POWERS_OF_TWO,
    Key,
    Row,
    Table,
    TableKind,
    look_up,
    to_csv,
)

_GPUS = (NAMED_GPUS["mi300x"], NAMED_GPUS["mi355x"])
_NEIGHBOURS = 15


def _features(key: Key) -> tuple[float, ...]:
    """The best tile follows from how many tiles there are for each unit, and less from M and K themselves."""
    m, n, k = np.log2([max(key.m, 16), key.n / key.units, key.k])
    return 2 * (m + n), m, k / 2, np.log2(key.m) / 16


class Predictor:
    """Predicts the tuner's kernel for a shape from AITER's measured rows."""

    def __init__(self, kind: TableKind, table: Table, gfx: str, units: int) -> None:
        """Learns from GPUs of this size, or failing that from others of the architecture."""
        rows = {key: row for key, row in table.items() if key.gfx == gfx and is_ck(row)}
        same = {key: row for key, row in rows.items() if key.units == units}
        # Some shapes have a row for every M, and would outvote the rest.
        self.rows = [(key, row) for key, row in (same or rows).items() if key.m.bit_count() == 1]
        self.kind, self.is_same_size = kind, bool(same)
        self.points = np.array([_features(key) for key, _ in self.rows])

    def predict(self, key: Key, leave_out_shape: bool = False) -> Row | None:
        distances = np.linalg.norm(self.points - _features(key), axis=1)
        votes: dict[tuple[str, str], float] = defaultdict(float)
        voters = 0
        for index in distances.argsort(kind="stable"):
            other, row = self.rows[index]
            if suits(self.kind, row, key) and not (leave_out_shape and (other.n, other.k) == (key.n, key.k)):
                votes[row["kernelId"], row["kernelName"]] += 1 / (0.25 + distances[index])
                if (voters := voters + 1) == _NEIGHBOURS:
                    break
        if not votes:
            return None
        kernel_id, name = max(votes, key=votes.__getitem__)
        sizes = dict(zip(("gfx", "cu_num", "M", "N", "K"), map(str, key), strict=True))
        return {**sizes, "libtype": "ck", "kernelId": kernel_id, "splitK": "0", "kernelName": name}

    def agreement(self) -> tuple[int, int]:
        """How many measured cases are predicted with their shape left out, and how many there are."""
        guesses = ((self.predict(key, leave_out_shape=True) or {}, row) for key, row in self.rows)
        return sum(guess.get("kernelName") == row["kernelName"] for guess, row in guesses), len(self.rows)


def generate(aiter: Aiter) -> Iterator[tuple[str, str]]:
    """The files of `tuning_tables/aiter`, by relative path."""
    models = [describe_model(config) for config in CATALOG.values()]
    for kind in KINDS:
        table = aiter.table(kind)
        wanted = sorted({shape for model in models for shape in shapes.fp8_shapes(model, kind)})
        yield f"inputs/{kind.stem.replace('_tuned', '_untuned')}.csv", to_csv(shapes.gemm_inputs(wanted), ())
        rows: dict[str, list[Row]] = defaultdict(list)
        for gpu in _GPUS:
            gfx, units = gpu.arch.name, gpu.units
            predictor = Predictor(kind, table, gfx, units)
            for n, k in wanted:
                if all(look_up(table, Key(gfx, units, m, n, k)) for m in DISTINCT_SIZES):
                    continue
                keys = (key for m in POWERS_OF_TWO if (key := Key(gfx, units, m, n, k)) not in table)
                rows[SAME_UNITS if predictor.is_same_size else OTHER_UNITS] += filter(
                    None, map(predictor.predict, keys)
                )
        yield from ((f"{folder}/{kind.stem}.csv", to_csv(found)) for folder, found in rows.items())
    yield "inputs/bf16_untuned_gemm.csv", to_csv(shapes.bf16_inputs(one for one in models if "Kimi" in one.name), ())
    for gpu in _GPUS:
        yield f"inputs/{gpu.arch.name}_untuned_fmoe.csv", to_csv(shapes.moe_inputs(models, gpu.arch.fnuz), ())


def write_tables(aiter: Aiter, folder: Path) -> Iterator[dict[str, Any]]:
    """Write the files of `tuning_tables/aiter` to a folder, and yield each one's path and number of rows."""
    for name, text in generate(aiter):
        write_atomically(folder / name, text)
        yield {"rows": text.count("\n") - 1, "file": str(folder / name)}
