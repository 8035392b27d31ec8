"""Real configs and tables, which are not ours to ship. Tests that need them skip where they are absent."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("KIMI_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
CONFIGS = DATA / "configs"

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="set KIMI_TEST_DATA; see docs/architecture.md")


def real_configs():
    """For each checkpoint, its config.json and any hf_quant_config.json, by those names."""
    found = {folder.name: {path.name: path for path in folder.iterdir()} for folder in DATA.glob("more_configs/*")}
    for path in CONFIGS.glob("*.json"):
        if path.stem.endswith(".hf_quant_config"):
            found.setdefault(path.stem.rpartition(".")[0], {})["hf_quant_config.json"] = path
        elif not path.stem.endswith("_header"):
            found.setdefault(path.stem, {})["config.json"] = path
    return dict(sorted(found.items()))
