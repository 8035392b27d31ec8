"""Which reader takes a batch. Needs no torch, so that planning starts quickly.

A schedule holds one config for each token bucket. That of `adaptive` holds one such list for each reader.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, config_for
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape

if TYPE_CHECKING:
    from vllm_kimi_plugin.kernels.layout import Layout


class AdaptiveSchedule(NamedTuple):
    exact: tuple[Any, ...]
    fp8: tuple[Any, ...]
    exact_tokens: int | None
    """The largest batch that is read exactly. With None, every batch is."""


def default_exact_tokens(number_format: str, shape: Shape) -> int:
    """While its experts get few rows, a layer waits for memory and FP8 gains nothing. FP4 costs more to read."""
    rows = 32 if number_format.startswith("int4") else 16
    return rows * shape.experts // shape.top_k if isinstance(shape, MoEShape) else rows


def reads_fp8(exact_tokens: int | None, tokens: int) -> bool:
    return exact_tokens is not None and tokens > exact_tokens


def describe_switch(exact_tokens: int | None) -> str:
    return "exact at every batch size" if exact_tokens is None else f"FP8 from {exact_tokens + 1} tokens, exact below"


def by_reader(layout: "Layout", schedule: Sequence[Any]) -> list[tuple["Layout", Sequence[Any]]]:
    """Return each reader's layout and schedule, the exact one first.

    Buckets on the other side of the switch repeat the nearest config, so a reader has no kernel that it does not need.
    """
    if not layout.is_adaptive:
        return [(layout, schedule)]
    exact, fp8, switch = schedule
    if switch is None:
        return [(layout.reader(fp8=False), tuple(exact))]
    first_fp8 = min(switch + 1, TOKEN_BUCKETS[-1])
    return [
        (layout.reader(fp8=False), tuple(config_for(exact, min(tokens, switch)) for tokens in TOKEN_BUCKETS)),
        (layout.reader(fp8=True), tuple(config_for(fp8, max(tokens, first_fp8)) for tokens in TOKEN_BUCKETS)),
    ]


def reader_for(layout: "Layout", schedule: Sequence[Any], tokens: int) -> tuple["Layout", Sequence[Any]]:
    """Return the one of `by_reader` that takes a batch."""
    return by_reader(layout, schedule)[layout.is_adaptive and reads_fp8(schedule[2], tokens)]


def launch_choice(layout: "Layout", schedule: Sequence[Any], tokens: int) -> tuple["Layout", Any]:
    """Return the reader's layout and the config for a batch that runs in one piece."""
    reader, configs = reader_for(layout, schedule, tokens)
    return reader, config_for(configs, tokens)
