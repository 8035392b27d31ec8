"""The bytes that a model's weights and cache take on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import NamedTuple

from vllm_kimi_plugin.formats.dialects.dialect import FP8_CHANNEL, Dialect, Scheme
from vllm_kimi_plugin.kernels.shapes import STEP, MoEShape, Shape, padded
from vllm_kimi_plugin.models.parts import Block, Cache, Experts, Matrix, Model, Parallelism, Plain
from vllm_kimi_plugin.settings import Backend

_HYBRID_BLOCK_MULTIPLE = 128
MEMORY_SHARE = 0.92
"""vLLM's default `--gpu-memory-utilization`."""
_CONVERSION_BYTES = 2**30
"""An allowance for the float32 pieces that a conversion holds at once."""

BackendOf = Callable[[Scheme, Shape], str]


def _matrix_bytes(scheme: Scheme | None, backend: str, parts: int, rows: int, columns: int, itemsize: int) -> float:
    """`rows` is that of each of the gated parts, or of the whole."""
    if scheme is None:
        return parts * rows * columns * itemsize
    if backend != Backend.STOCK:
        rows, columns = padded(rows), padded(columns)
    rows *= parts
    if backend == Backend.FP8_COMPUTE or scheme.name == "fp8-block":
        return rows * columns + 4 * -(-rows // STEP) * -(-columns // STEP)
    if not isinstance(scheme, Dialect):
        return rows * columns * (scheme.bits + scheme.scale_bits) / 8 + 4 * rows

    number_format = scheme.format
    scale_bytes = (2 if number_format.scale_type else itemsize) if number_format.is_integer else 1.0
    if number_format.has_zero_points:
        scale_bytes += 0.5 if backend == Backend.STOCK else 2
    group_size = scheme.group_size if backend == Backend.STOCK else number_format.group_size
    scales = columns // group_size * scale_bytes if scheme.scales or backend != Backend.STOCK else 0
    row_scale_bytes = 4 * bool(backend != Backend.STOCK or scheme.row_scale)
    return rows * (columns // number_format.codes_per_byte + scales + row_scale_bytes)


def weight_bytes(part: Matrix | Experts, parallelism: Parallelism, backend_of: BackendOf, itemsize: int) -> int:
    """Return the memory that a part's weights take on one rank."""
    shape, scheme = part.shape(parallelism), part.scheme
    scheme = scheme.for_widths(*shape.widths) if isinstance(scheme, Dialect) else scheme
    backend = backend_of(scheme, shape) if scheme else Backend.STOCK
    if not isinstance(shape, MoEShape):
        return int(_matrix_bytes(scheme, backend, 1, *shape, itemsize))
    assert isinstance(part, Experts)
    is_sliced = shape.intermediate < part.whole.intermediate
    width = max(shape.intermediate, part.stock_min_width if backend == Backend.STOCK and is_sliced else 0)
    gate_up = _matrix_bytes(scheme, backend, 2, width, shape.hidden, itemsize)
    return int(shape.local_experts * (gate_up + _matrix_bytes(scheme, backend, 1, shape.hidden, width, itemsize)))


class Stage(NamedTuple):
    """What each GPU of one pipeline stage holds."""

    weights: int
    peak: int
    """While it loads."""
    token_bytes: float
    sequence_bytes: int


@dataclass(frozen=True)
class Sizer:
    """Works out how much memory a model's weights and caches take on each GPU."""

    model: Model
    itemsize: int = 2
    kv_itemsize: int = 2
    with_drafts: bool = False
    fp8_parents: tuple[str, ...] = ()
    """vLLM rounds the matrices of these modules to FP8 as it loads them."""

    @cached_property
    def weights(self) -> list[Matrix | Experts]:
        """Return each distinct matrix and layer of experts that is loaded."""
        return (self.model if self.with_drafts else replace(self.model, drafts=())).weights

    def _stage_blocks(self, stages: int) -> Iterator[list[Block]]:
        """As vLLM shares out the layers: what is left over goes to the stages before the last."""
        model = self.model
        each, left_over = divmod(len(model.layers), stages)
        start, drafts = 0, model.drafts if self.with_drafts else ()
        for stage in range(stages):
            end = start + each + (stages - 1 - left_over <= stage < stages - 1)
            ending = [model.last, *drafts] if stage == stages - 1 else []
            # The first stage has the embedding and the vision tower. A draft needs the embedding too.
            opening = model.first if stage == 0 else model.first[:1] if ending and drafts else ()
            yield [opening, *model.layers[start:end], *ending]
            start = end

    def caches(self, stages: int) -> list[list[Cache]]:
        """Return the caches of each pipeline stage."""
        by_stage = self._stage_blocks(stages)
        return [[part for block in blocks for part in block if isinstance(part, Cache)] for blocks in by_stage]

    def part_bytes(self, part: Matrix | Experts | Plain, parallelism: Parallelism, backend_of: BackendOf) -> int:
        """Return what one rank holds of a part."""
        if isinstance(part, Plain):
            return part.count * (part.itemsize or self.itemsize) // (parallelism.tensor if part.split else 1)
        if isinstance(part, Matrix) and part.parent in self.fp8_parents:
            return weight_bytes(replace(part, scheme=FP8_CHANNEL), parallelism, as_stored, self.itemsize)
        return weight_bytes(part, parallelism, backend_of, self.itemsize)

    def read_bytes(self, parallelism: Parallelism, backend_of: BackendOf) -> int:
        """Return the bytes of weights that a rank reads for one token, on average, summed over the pipeline."""
        parts = (part for block in (*self.model.layers, self.model.last) for part in block)
        return sum(
            self.part_bytes(part, parallelism, backend_of) * part.whole.top_k // part.whole.experts
            if isinstance(part, Experts)
            else self.part_bytes(part, parallelism, backend_of)
            for part in parts
            if not isinstance(part, Cache)
        )

    def stages(self, parallelism: Parallelism, backend_of: BackendOf) -> list[Stage]:
        """Return the memory that one GPU of each pipeline stage needs, with the layers on these backends."""
        ranks = parallelism.tensor

        def block_size(block: Block) -> Stage:
            weights, extra, token_bytes, sequence_bytes = 0, 0, 0.0, 0
            for part in block:
                if isinstance(part, Cache):
                    token_bytes += 0 if part.window else part.bytes_per_token(ranks, self.kv_itemsize)
                    sequence_bytes += part.state_bytes // ranks
                else:
                    weights += self.part_bytes(part, parallelism, backend_of)
                    if not isinstance(part, Plain) and isinstance(part.scheme, Dialect):
                        # While a layer is converted, it is there twice.
                        loaded = replace(part, scheme=part.scheme.loaded)
                        copy_bytes = weight_bytes(loaded, parallelism, as_stored, self.itemsize)
                        extra = max(extra, copy_bytes + _CONVERSION_BYTES)
            return Stage(weights, extra, token_bytes, sequence_bytes)

        stages, blocks_by_stage = [], list(self._stage_blocks(parallelism.pipeline))
        distinct = {id(block): block for blocks in blocks_by_stage for block in blocks}
        sizes = {key: block_size(block) for key, block in distinct.items()}
        for blocks in blocks_by_stage:
            weights, extras, token_bytes, sequence_bytes = zip(*(sizes[id(block)] for block in blocks), strict=True)
            stages.append(Stage(sum(weights), sum(weights) + max(extras), sum(token_bytes), sum(sequence_bytes)))
        return stages

    def fullest(self, parallelism: Parallelism, backend_of: BackendOf) -> int:
        return max(stage.weights for stage in self.stages(parallelism, backend_of))


def as_stored(_scheme: Scheme, _shape: Shape) -> str:
    return Backend.STOCK


def expanded(scheme: Scheme, _shape: Shape) -> str:
    return Backend.FP8_COMPUTE if isinstance(scheme, Dialect) else Backend.STOCK


def shared_page(caches: Sequence[Cache], tensor: int, value_bytes: float, draft_tokens: int) -> tuple[int, int]:
    """Return the tokens and bytes of a page that holds a whole recurrent state, or zeros if there is none."""
    state = max(cache.state_bytes + draft_tokens * cache.draft_state_bytes for cache in caches)
    token_bytes = max((cache.bytes_per_token(tensor, value_bytes) for cache in caches if not cache.window), default=0)
    tokens = ceil(state / tensor / max(token_bytes, 1) / _HYBRID_BLOCK_MULTIPLE) * _HYBRID_BLOCK_MULTIPLE
    return tokens, int(tokens * token_bytes)
