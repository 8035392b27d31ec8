"""Real configs and tables, which are not ours to ship. Tests that need them skip without KIMI_TEST_DATA."""

import os
from pathlib import Path

import pytest

_NAMED = os.environ.get("KIMI_TEST_DATA")
if _NAMED and not os.path.isdir(_NAMED):
    raise pytest.UsageError(f"KIMI_TEST_DATA={_NAMED} is no folder")

DATA = Path(_NAMED or os.devnull).absolute()
CONFIGS = DATA / "configs"

needs_data = pytest.mark.skipif(not _NAMED, reason="set KIMI_TEST_DATA; see CONTRIBUTING.md")


def real_configs():
    """For each checkpoint, its config.json and any hf_quant_config.json, by those names."""
    found = {folder.name: {path.name: path for path in folder.iterdir()} for folder in DATA.glob("more_configs/*")}
    for path in CONFIGS.glob("*.json"):
        if path.stem.endswith(".hf_quant_config"):
            found.setdefault(path.stem.rpartition(".")[0], {})["hf_quant_config.json"] = path
        elif not path.stem.endswith("_header"):
            found.setdefault(path.stem, {})["config.json"] = path
    return dict(sorted(found.items()))
