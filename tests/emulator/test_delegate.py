"""A failure in the second process must not get lost."""

import os
import shutil
import subprocess
import sys

from tests.emulator import delegate

CONFTEST = """
import os
from pathlib import Path
from folder.delegate import Delegate

def pytest_configure(config):
    if "TRITON_INTERPRET" in os.environ:
        config.pluginmanager.register(Delegate([Path(__file__).parent]))
"""
TESTS = """
import os

def test_fails():
    assert 6 * 7 == 43

def test_crashes():
    os._exit(3)

def test_passes():
    assert "TRITON_INTERPRET" not in os.environ
"""


def test_each_outcome_comes_back(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    shutil.copy(delegate.__file__, folder)
    for name, text in {"__init__.py": "", "conftest.py": CONFTEST, "test_them.py": TESTS}.items():
        (folder / name).write_text(text)
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "folder"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 1
    for expected in ("2 failed, 1 passed", "assert (6 * 7) == 43", "ended with status 3"):
        assert expected in run.stdout
