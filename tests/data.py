"""Real configs and tables, which are not ours to ship. Tests that need them skip where they are absent."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("KIMI_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
CONFIGS = DATA / "configs"

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="set KIMI_TEST_DATA; see docs/architecture.md")
