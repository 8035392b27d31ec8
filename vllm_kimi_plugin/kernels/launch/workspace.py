"""Give all the scratch tensors of a layer's steps their places in one allocation."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from vllm_kimi_plugin.kernels.launch.per_batch import is_per_token
from vllm_kimi_plugin.kernels.launch.steps import Launch, Offer, Step

_ALIGNMENT = 512
"""That of torch's allocator for GPUs."""


class Workspace(NamedTuple):
    nbytes: int
    offsets: dict[UntypedStorage, int]


def extent(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple):
            yield from tensors_in(value)
        elif isinstance(value, partial):
            yield from tensors_in((*value.args, *value.keywords.values()))
        elif isinstance(value, Tensor):
            yield value


def _scratch_lives(steps: Sequence[Step], given: Sequence[Tensor | None]) -> dict[UntypedStorage, tuple[int, int]]:
    """The first and the last step that needs each."""
    lives: dict[UntypedStorage, tuple[int, int]] = {}
    for index, step in enumerate(steps):
        named = step.kwargs.values() if isinstance(step, Launch) else ()
        for tensor in tensors_in((*step.args, *named)):
            storage = tensor.untyped_storage()
            first, last = lives.get(storage, (index, index))
            lives[storage] = first, max(last, len(steps) if isinstance(step, Offer) else index)
    for tensor in tensors_in(given):
        lives.pop(tensor.untyped_storage(), None)
    return lives


def _pack(sizes: dict[UntypedStorage, int], lives: dict[UntypedStorage, tuple[int, int]]) -> Workspace:
    """The largest first, each in the lowest gap that holds it."""
    spans: dict[UntypedStorage, tuple[int, int]] = {}
    for storage in sorted(sizes, key=sizes.__getitem__, reverse=True):
        (first, last), size, offset = lives[storage], -(-sizes[storage] // _ALIGNMENT) * _ALIGNMENT, 0
        taken = [span for other, span in spans.items() if lives[other][0] <= last and first <= lives[other][1]]
        for start, end in sorted(taken):
            if offset + size <= start:
                break
            offset = max(offset, end)
        spans[storage] = offset, offset + size
    nbytes = max((end for _, end in spans.values()), default=0)
    return Workspace(nbytes, {storage: start for storage, (start, _) in spans.items()})


def token_layout(steps: Sequence[Step], given: Sequence[Tensor | None], tokens: int) -> Workspace:
    """Return the per-token buffers as they would lie for one of the batch's `tokens`."""
    lives = _scratch_lives(steps, given)
    return _pack({one: one.nbytes() // tokens for one in lives if is_per_token(one)}, lives)


def lay_out(steps: Sequence[Step], given: Sequence[Tensor | None], tokens: int = 1) -> Workspace:
    """Place every tensor that is no view of a `given` one in a workspace. Those whose steps do not overlap share space.

    The per-token buffers come last, in `token_layout` stretched by `tokens`. So a smaller batch needs no new layout.
    """
    lives, token = _scratch_lives(steps, given), token_layout(steps, given, tokens)
    fixed = _pack({one: one.nbytes() for one in lives if not is_per_token(one)}, lives)
    stretched = {storage: fixed.nbytes + tokens * offset for storage, offset in token.offsets.items()}
    return Workspace(fixed.nbytes + tokens * token.nbytes, fixed.offsets | stretched)
