"""How many rows a MoE layer's tiles compute, as an expectation under uniform routing."""

import math
from collections.abc import Callable

from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.kernels.shapes import MoEShape


def _computed_rows(rows: int, tile: Tile) -> int:
    whole, rest = divmod(rows, tile.block_m)
    heights = [tile.block_m >> i for i in range(tile.heights)]
    return whole * tile.block_m + (rest and min(height for height in heights if height >= rest))


def _mean_for_an_expert(shape: MoEShape, tokens: int, count: Callable[[int], float]) -> float:
    """Each token takes an expert with the same chance, so its rows are binomial."""
    share = shape.top_k / shape.experts

    def chance(rows: int) -> float:
        ways = math.lgamma(tokens + 1) - math.lgamma(rows + 1) - math.lgamma(tokens - rows + 1)
        return math.exp(ways + rows * math.log(share) + (tokens - rows) * math.log1p(-share))

    most = min(tokens, round(2 * tokens * share) + 64)
    return sum(chance(rows) * count(rows) for rows in range(1, most + 1))


def rows_ratio(shape: MoEShape, config: MoEConfig, kernel: str, tokens: int) -> float:
    """Rows that "gate_up" or "down" computes, over real rows."""
    tile, block = getattr(config, kernel), config.gate_up.block_m
    if config.unsorted:
        return float(tile.block_m)

    def computed(rows: int) -> int:
        return rows // block * _computed_rows(block, tile) + _computed_rows(rows % block, tile)

    return _mean_for_an_expert(shape, tokens, computed) / (tokens * shape.top_k / shape.experts)


def tiles_per_expert(shape: MoEShape, tile: Tile, tokens: int) -> float:
    """Among the experts that get any rows."""
    tiles = _mean_for_an_expert(shape, tokens, lambda rows: -(-rows // tile.block_m))
    return tiles / _mean_for_an_expert(shape, tokens, lambda _: 1)
