"""The figures of the README and the manual are the product's."""

import re

from benchmarks import gain
from tests.helpers.pages import PAGES, ROOT
from vllm_kimi_plugin.tools.planner.speed import AMD, NVIDIA


def test_the_gains_in_the_table_and_the_picture_are_the_scripts():
    rows = [(name, f"{low:g} to {high:g}") for rows in gain.ranges().values() for name, (low, high) in rows.items()]
    assert re.findall(r"^\| (Kimi .*?) \| (.*?) \|", PAGES["README.md"], re.MULTILINE) == rows
    assert re.findall(r">(.*) times<", (ROOT / "docs" / "gain.svg").read_text()) == [figures for _, figures in rows]


def test_the_speed_models_constants_and_errors():
    for (bandwidth, arithmetic, seconds), (low, high), *_ in (AMD, NVIDIA):
        assert f"{low:.2f} to {high:.2f} times" in PAGES["docs/planning.md"]
        assert f"| {bandwidth} | {arithmetic} | {seconds * 1e6:.0f} µs |" in PAGES["docs/dev/speed-model.md"]
