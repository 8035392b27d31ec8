"""A receipt for each kind of layer that was converted."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.integration.decisions import warn_of_lost_groups
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.settings import RECEIPT, Backend
from vllm_kimi_plugin.storage import write_atomically

FORMAT_VERSION = 1

RecordReceipt = Callable[..., None]
"""Takes a receipt, and for a layer of `adaptive` the largest batch that it reads exactly."""
_Kind = tuple[str, str, str]


def _summary(kind: _Kind, receipts: dict[str, Receipt], switches: dict[str, int | None]) -> dict[str, Any]:
    total, worst = sum(receipts.values(), Receipt()), max(receipts, key=lambda name: receipts[name].relative_error)
    adaptive = {
        "fp8_from_tokens": max((switch + 1 for switch in switches.values() if switch), default=None),
        "exact_layers": [name for name, switch in switches.items() if switch is None],
    }
    return {
        **dict(zip(("kind", "format", "backend"), kind, strict=True)),
        "layers": len(receipts),
        "values": total.values,
        "exact": total.exact,
        "relative_error": total.relative_error,
        "worst_layer": None if total.exact else worst,
        "worst_relative_error": receipts[worst].relative_error,
        "underflows": total.underflows,
        "lost_groups": total.lost_groups,
        **(adaptive if kind[2] == Backend.ADAPTIVE else {}),
    }


class Ledger:
    """Collects what converting each layer cost, for the log and for the receipt file."""

    def __init__(self, path: Path | None) -> None:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        is_shared = path and rank and not os.path.isdir(path)
        self.path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if path and is_shared else path
        self.waiting: dict[_Kind, set[str]] = defaultdict(set)
        self.receipts: dict[_Kind, dict[str, Receipt]] = defaultdict(dict)
        self.switches: dict[_Kind, dict[str, int | None]] = defaultdict(dict)
        # Warns now, and not after an hour of loading, if the file cannot be written.
        self._save()

    def expect(self, layer: Layer, backend: str, name: str) -> RecordReceipt:
        """Return the function that records this layer's receipt. The last layer of a kind has that kind reported."""
        kind = layer.kind, layer.format, backend
        self.waiting[kind].add(name)

        def record(receipt: Receipt, exact_tokens: int | None = None) -> None:
            self.receipts[kind][name], self.switches[kind][name] = receipt, exact_tokens
            self.waiting[kind].discard(name)
            if not self.waiting[kind]:
                self._report(_summary(kind, self.receipts[kind], self.switches[kind]))
                warn_of_lost_groups(*kind, {name: one.lost_groups for name, one in self.receipts[kind].items()})

        return record

    def expect_again(self, name: str) -> None:
        """Have an update reported once for each kind, as the first load is, and not once for each layer."""
        for kind in (kind for kind, receipts in self.receipts.items() if name in receipts):
            self.waiting[kind].add(name)

    def _report(self, summary: dict[str, Any]) -> None:
        outcome = "the weights are exact"
        if not summary["exact"]:
            outcome = (
                "relative error {relative_error:.2%}, worst {worst_relative_error:.2%} in {worst_layer}; "
                "{underflows} of {values} values lost to underflow"
            ).format(**summary)
            if summary.get("fp8_from_tokens"):
                outcome += f"; that is in batches from {summary['fp8_from_tokens']} tokens"
        logger.info(
            "vllm-kimi: receipt for %s, %s to %s: %s", summary["kind"], summary["format"], summary["backend"], outcome
        )
        self._save()

    def _save(self) -> None:
        if not self.path:
            return
        conversions = [_summary(kind, receipts, self.switches[kind]) for kind, receipts in self.receipts.items()]
        try:
            write_atomically(self.path, json.dumps({"version": FORMAT_VERSION, "conversions": conversions}, indent=2))
        except PluginError as error:
            logger.warning("vllm-kimi: the receipts are only in this log, and not at %s: %s", RECEIPT, error)
            self.path = None
