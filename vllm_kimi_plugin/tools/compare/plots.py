"""Line plots against the number of users, as the geometry of an SVG."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from vllm_kimi_plugin.tools.numbers import number

LEFT, RIGHT, TOP, BOTTOM = 58, 325, 12, 180
_MARGIN = 12


class Plot(NamedTuple):
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float, str]]]
    """Each point with what to say of it."""


def _ticks(values: list[float], is_logarithmic: bool) -> list[float]:
    """Round numbers that enclose the values."""
    if is_logarithmic:
        low = math.floor(math.log10(min(values)))
        return [10.0**power for power in range(low, max(low + 1, math.ceil(math.log10(max(values)))) + 1)]
    top = max(values) or 1.0
    unit = 10.0 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= top)
    return [step * index for index in range(math.ceil(top / step) + 1)]


def make_plot(title: str, lines: Mapping[str, Mapping[int, float]]) -> Plot:
    """Users are on a logarithmic scale, and so are values that span more than a factor of 50."""
    levels = sorted({users for line in lines.values() for users in line})
    values = [value for line in lines.values() for value in line.values()]
    is_logarithmic = 0 < 50 * min(values) < max(values)
    ticks = _ticks(values, is_logarithmic)

    def x(users: int) -> float:
        share = math.log(users / levels[0]) / math.log(levels[-1] / levels[0]) if levels[1:] else 0.5
        return round(LEFT + _MARGIN + share * (RIGHT - LEFT - 2 * _MARGIN), 1)

    def y(value: float) -> float:
        share = math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0]) if is_logarithmic else value / ticks[-1]
        return round(BOTTOM - share * (BOTTOM - TOP), 1)

    return Plot(
        title + ", log scale" * is_logarithmic,
        [(x(users), number(users)) for users in levels],
        [(y(tick), number(tick)) for tick in ticks],
        {name: [(x(users), y(value), number(value)) for users, value in line.items()] for name, line in lines.items()},
    )
