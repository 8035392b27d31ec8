"""How many requests vLLM's KV cache holds.

vLLM keeps one pool of equal blocks. It sorts the layers' caches into groups, and a block holds one page of each cache
of one group, so the largest group sets the size of a block. A request takes blocks for every group.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from vllm_kimi_plugin.models.parts import Cache
from vllm_kimi_plugin.selection.memory import shared_page


class CacheKind(NamedTuple):
    """What caches must have in common to share a group."""

    is_state: bool
    window: int
    block_size: int
    ends_only: bool


Pages = Mapping[int, Sequence[int]]
"""For each size of page, the pipeline stage of each cache that has it."""


class Engine(NamedTuple):
    """What the cache depends on, beside the model."""

    block_size: int
    """The attention backend's."""
    value_bytes: float
    tensor: int
    context: int
    batch_tokens: int
    batches: int
    """Under way at once. A window's tokens can be dropped only once all have ended."""
    draft_tokens: int
    state_copies: int
    """Of a request's recurrent state, without those for draft tokens."""


class Pool(NamedTuple):
    """vLLM's pool of KV cache blocks, and the groups of caches that take from it."""

    engine: Engine
    block_size: int
    block_bytes: tuple[int, ...]
    """In each pipeline stage."""
    groups: Mapping[CacheKind, int]

    def blocks(self, free_bytes: Sequence[float]) -> int:
        """Every stage gets as many as the tightest."""
        stages = zip(free_bytes, self.block_bytes, strict=True)
        return max(0, min(int(free // max(size, 1)) for free, size in stages))

    def _group_blocks(self, kind: CacheKind, length: int) -> int:
        engine = self.engine
        if kind.is_state:
            return engine.state_copies + engine.draft_tokens
        if kind.window:
            blocks = ceil(min(kind.window - 1 + engine.batches * engine.batch_tokens, length) / kind.block_size) + 1
            ends = (engine.batches + 1) * (ceil((kind.window + engine.draft_tokens) / kind.block_size) + 1)
            return min(blocks, ends) if kind.ends_only else blocks
        return ceil(length / (engine.context * kind.block_size))

    def request_blocks(self, length: int) -> int:
        return sum(count * self._group_blocks(kind, length) for kind, count in self.groups.items())

    @property
    def has_state(self) -> bool:
        return any(kind.is_state for kind in self.groups)

    def most_requests(self, blocks: int) -> int | None:
        """However short they are, if they have recurrent state."""
        return blocks // sum(self.groups.values()) if self.has_state else None


def _round_up(value: float, multiple: int) -> int:
    return ceil(value / multiple) * multiple


def _groups_of_equal_pages(kinds: Mapping[CacheKind, Pages]) -> dict[CacheKind, int]:
    """K3's way: groups as large as the rarest kind, or as the commonest if the two are close. Drafts do not count."""
    counts = {kind: sum(map(len, pages.values())) for kind, pages in kinds.items()}
    fewest, most = (pick(count for kind, count in counts.items() if not kind.window) for pick in (min, max))
    size = most if most < 1.5 * fewest else fewest
    return {kind: ceil(count / size) for kind, count in counts.items()}


def _groups_of_mixed_pages(kinds: Mapping[CacheKind, Pages]) -> dict[CacheKind, int]:
    """V4's way: kinds with as many pages of each size are cut into groups of the length that needs least padding."""
    lengths = {kind: {len(stages) for stages in pages.values()} for kind, pages in kinds.items()}
    repeats = {kind: max(counts) for kind, counts in lengths.items() if len(counts) == 1}
    least = max((count for kind, count in repeats.items() if len(kinds[kind]) > 1), default=0)
    if not least:
        return dict.fromkeys(kinds, 1)
    longest_first = range(max(repeats.values()), least - 1, -1)
    length = min(longest_first, key=lambda length: sum(-count % length for count in repeats.values()))
    return {kind: ceil(repeats.get(kind, 1) / length) for kind in kinds}


def plan_pool(stages: Sequence[Sequence[Cache]], engine: Engine) -> Pool:
    """Group the caches of all pipeline stages as vLLM does, and return the pool that results."""
    caches = [(stage, cache) for stage, caches in enumerate(stages) for cache in caches]
    tokens, common_page = shared_page(
        [cache for _, cache in caches], engine.tensor, engine.value_bytes, engine.draft_tokens
    )
    block_size = max(tokens, engine.block_size)

    kinds = defaultdict[CacheKind, dict[int, list[int]]](lambda: defaultdict(list))
    for stage, cache in caches:
        size, token_bytes = cache.block_size or block_size, cache.bytes_per_token(engine.tensor, engine.value_bytes)
        if common_page and size * token_bytes > common_page:  # A draft's tokens may be larger than its target's.
            divisors = (part for part in range(size, 0, -64) if size % part == 0)
            size = next((part for part in divisors if part * token_bytes <= common_page), 64)
        kind = CacheKind(bool(cache.state_bytes), cache.window, size, cache.ends_only)
        kinds[kind][common_page or _round_up(round(size * token_bytes), cache.alignment)].append(stage)
    groups = _groups_of_equal_pages(kinds) if common_page else _groups_of_mixed_pages(kinds)

    block_bytes = [0] * len(stages)
    for kind, count in groups.items():
        for group in range(count):
            # The layers are dealt out in turn.
            members = {page: members[group::count] for page, members in kinds[kind].items()}
            for stage, largest in enumerate(block_bytes):
                block_bytes[stage] = max(largest, sum(page * some.count(stage) for page, some in members.items()))
    return Pool(engine, block_size, tuple(block_bytes), groups)
