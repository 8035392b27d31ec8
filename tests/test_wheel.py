"""setuptools drops a subpackage or a data file that it was not told about, without a word."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.helpers.packaging import SOURCES

ROOT = Path(__file__).parents[1]
USE = """
import sys; sys.path.insert(0, sys.argv[1])
from vllm_kimi_plugin.overlays import overlay
from vllm_kimi_plugin.tuning.aiter_tables.merge import SHIPPED
assert overlay.__file__.startswith(sys.argv[1]) and str(SHIPPED).startswith(sys.argv[1]) and any(SHIPPED.rglob("*.csv"))
"""


def test_the_wheel_has_every_file_and_works_by_itself(tmp_path):
    """Built from just what the Dockerfiles copy."""
    source = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        str(Path("vllm_kimi_plugin", inside, path.relative_to(source / name)))
        for name, inside in SOURCES.items()
        for path in (source / name).rglob("*.*")
    }
    subprocess.run(
        [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('..')"],
        cwd=source,
        check=True,
    )

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(tmp_path / "installed")
    subprocess.run([sys.executable, "-c", USE, tmp_path / "installed"], cwd=tmp_path, check=True)
