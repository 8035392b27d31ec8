"""The README's table and headline are the product's."""

import re

import pytest

from tests.helpers.pages import PAGES
from tests.helpers.rehearsal.configs import checkpoint

README = PAGES["README.md"]
ROWS = {"Kimi K2.5, K2.6 (INT4)": "k2-int4", "Kimi K2.x (NVFP4)": "k2-nvfp4", "Kimi K3 (MXFP4)": "k3-mxfp4"}
ROWS["DeepSeek-V4 (MXFP4)"] = "v4-mxfp4"
NAMES = {
    "plugin": "**`adaptive`**", "triton": "Triton", "emulation": "emulation", "aiter": "AITER", "flydsl": "FlyDSL",
    "humming": "Humming 16-bit", "humming-fp8": "Humming FP8",
}  # fmt: skip


@pytest.mark.parametrize("row", ROWS)
def test_the_table_of_kernels(cli, tmp_path, monkeypatch, row):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    cells = []
    for gpu in ("mi325x", "mi355x", "h200"):
        experts = cli("plan", checkpoint(ROWS[row], tmp_path, short=False), "--gpu", gpu)["layers"]
        one = next(layer for layer in experts if layer["kind"] == "MoE experts")
        cells.append(" → ".join(dict.fromkeys(NAMES[one[side]] for side in ("stock", "kernel"))))
    assert f"| {' | '.join([row, *cells])} |" in README


def test_the_headline_follows_from_the_manuals_counts():
    rows = re.search(r"\| gfx942 \| 1 .*?(?=\| gfx950)", PAGES["docs/performance.md"], re.DOTALL)[0].splitlines()
    ratios = [float(stock) / float(ours) for stock, ours, *_ in (re.findall(r"\d+\.\d\d", row) for row in rows)]
    assert f"**{min(ratios):.1f} to {max(ratios):.1f} times" in README
