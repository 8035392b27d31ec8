"""Token counts that between them launch every kernel that a layer can."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache

import torch

from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, recorded_tokens, token_chunks
from vllm_kimi_plugin.kernels.launch.offline import linear_launches, moe_launches
from vllm_kimi_plugin.kernels.launch.workspace import tensors_in
from vllm_kimi_plugin.kernels.layer_kernel import is_huge
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.schedule import launch_choice
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape


def _piece(shape: Shape, dtype: torch.dtype) -> int:
    """The most tokens that the custom op runs at once."""
    width = shape.top_k * max(shape.down.padded) if isinstance(shape, MoEShape) else max(shape.padded)
    return int(token_chunks(1, width * dtype.itemsize)[0].stop)


def _changes(variant: Callable[[int], Hashable], low: int, high: int) -> Iterator[int]:
    """The counts after `low` at which the variant changes. Within a bucket only the reader does."""
    if variant(low) == variant(high):
        return
    if high == low + 1:
        yield high
        return
    middle = (low + high) // 2
    yield from _changes(variant, low, middle)
    yield from _changes(variant, middle, high)


def variant_token_counts(
    kernel: MoEKernel | LinearKernel, shape: Shape, dtype: torch.dtype, largest_batch: int
) -> tuple[int, ...]:
    """Return the largest batch, and the fewest tokens for each reader, config, routing path and set of huge buffers.

    The kernels keep Triton from specializing on anything else that depends on the batch.
    """
    piece = _piece(shape, dtype)

    @cache
    def variant(tokens: int) -> Hashable:
        layout, config = launch_choice(kernel.layout, kernel.schedule, tokens)
        if isinstance(shape, MoEShape):
            launches = moe_launches(shape, layout, config, recorded_tokens(tokens, piece), dtype)
        else:
            launches = linear_launches(shape, layout, config, recorded_tokens(tokens, piece), dtype)
        buffers = tuple(tuple(map(is_huge, tensors_in([*launch.kwargs.values()]))) for launch in launches)
        return layout, config, buffers

    counts = dict[Hashable, int]()
    for bucket in TOKEN_BUCKETS:
        low, high = bucket // 2 + 1, min(bucket, piece)
        if low <= high:
            for tokens in (low, *_changes(variant, low, high)):
                counts.setdefault(variant(tokens), tokens)
    # One token more than a piece shows both the largest offsets and the step to the next piece.
    return tuple(sorted({*counts.values(), min(largest_batch, piece + 1)}))


def batched_token_counts(fewest: int, most: int, exact_tokens: int | None = None) -> list[int]:
    """Return a token count for each recording of the batched format, which has one per power of two and reader."""
    counts = {1 << power for power in range((fewest - 1).bit_length(), (most - 1).bit_length() + 1)}
    return sorted(counts | {exact_tokens} if exact_tokens and fewest <= exact_tokens <= most else counts)
