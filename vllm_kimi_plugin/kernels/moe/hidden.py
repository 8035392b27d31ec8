"""A view of the values between a MoE layer's two GEMMs, for checks that go through the custom op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from vllm_kimi_plugin.kernels.gemm.operand import Operand
from vllm_kimi_plugin.kernels.launch.steps import Offer, submit
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.routing import Routing
from vllm_kimi_plugin.kernels.shapes import STEP

Reader = Callable[[Tensor], Tensor]
"""From slots to their hidden values as the down GEMM takes them: float32, in the checkpoint's order."""

_recorded: ContextVar[list[tuple[int, Reader]] | None] = ContextVar("hidden", default=None)


@contextmanager
def record_hidden() -> Iterator[list[tuple[int, Reader]]]:
    """Yield a list that gets, for each piece of a batch, its number of tokens and a reader of its hidden values."""
    pieces: list[tuple[int, Reader]] = []
    token = _recorded.set(pieces)
    try:
        yield pieces
    finally:
        _recorded.reset(token)


def _keep(tokens: int | Tensor, read: Reader) -> None:
    if (pieces := _recorded.get()) is not None and tokens:
        pieces.append((int(tokens), read))


def offer_hidden(tokens: int | Tensor, read: Reader) -> None:
    """Offer the hidden values to `record_hidden`. In a replayed layer, `read` must be a `partial` with its tensors."""
    submit(Offer(_keep, (tokens, read), lambda: _recorded.get() is not None))


def _rows(routing: Routing, slots: Tensor) -> Tensor:
    """A slot that the routing lost reads as another's."""
    placed = routing.slots[: int(routing.row_count)].long()
    row_of_slot = torch.zeros_like(routing.slots, dtype=torch.int64)
    row_of_slot[placed] = torch.arange(len(placed), device=placed.device)
    return row_of_slot[slots]


def read_operand(hidden: Operand, routing: Routing | None, layout: Layout, slots: Tensor) -> Tensor:
    """Read these slots' hidden values from the down GEMM's operand. Without a routing, each slot is its own row."""
    rows = slots if routing is None else _rows(routing, slots)
    values = hidden.values.view(torch.uint8)[rows].view(hidden.values.dtype).float()
    # See `Layout.lane_run` and `Layout.swap_run`.
    values = values.unflatten(1, (-1, STEP // (4 * layout.lane_run), 4, layout.lane_run)).transpose(2, 3).flatten(1)
    if layout.swap_run > 1:
        values = values.unflatten(1, (-1, 2, layout.swap_run // 2, 2)).transpose(2, 4).flatten(1)
    return values if hidden.scales is None else values * hidden.scales[rows, None]
