import ctypes
import os
import subprocess
import sys
from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoints(tiny, tmp_path_factory):
    """A dialect's folder, and the same model in transformers if that has it."""
    # Not at the top: pytest may read this file before the dry run has set Triton up.
    from tests.helpers.engine.dialects import make

    return cache(lambda dialect: make(tiny, tmp_path_factory.mktemp(dialect), dialect))


@pytest.fixture(scope="session")
def granites(tmp_path_factory):
    """The trained model's folder by format, with a text for `eval`."""

    @cache
    def quantized(name):
        # In a process of its own, which gives its gigabytes back before a server needs them.
        folder, variables = tmp_path_factory.mktemp(f"granite-{name}"), {**os.environ, "GLIBC_TUNABLES": ""}
        subprocess.run([sys.executable, "-m", "benchmarks.granite", name, folder], env=variables, check=True)
        return folder

    return quantized


@pytest.fixture(autouse=True)
def _give_memory_back(request):
    """`tests/run` has glibc keep what is freed, which after the trained model is gigabytes."""
    yield
    if request.node.get_closest_marker("slow"):
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture
def model(tmp_path):
    """The folder of one of the matrix's models, by name."""
    from tests.helpers.rehearsal.configs import checkpoint

    return lambda name: checkpoint(name, tmp_path)
