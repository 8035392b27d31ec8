"""Compiled kernels on our emulator, for both AMD architectures."""

import pytest
import torch

from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.emulator import emulate

_SLOW = ("batches_with_other_configs", "covers_the_batched_format", "in_groups_of_")


@pytest.fixture(params=["gfx942", "gfx950"])
def gpu(request):
    return next(gpu for gpu in NAMED_GPUS.values() if gpu.arch.name == request.param)


@pytest.fixture
def emulator(gpu, request):
    torch.manual_seed(0)
    # In this mode `torch.empty` holds NaN or the largest integer, so that reading it shows.
    # The tests of offsets leave gigabytes untouched.
    torch.set_deterministic_debug_mode("default" if "offsets" in request.node.name else "warn")
    with emulate(gpu) as emulator:
        yield emulator
    torch.set_deterministic_debug_mode("default")


def _is_slow(item):
    """Each case compiles its own kernels, and the interpreter crosses them all by default."""
    if item.path.name not in ("test_cases.py", "test_default_tiles.py"):
        return False
    # gfx950 differs most in MXFP4, which it multiplies natively.
    is_usual = ("gfx950" in item.name) == ("mxfp4" in item.name)
    return not is_usual or any(name in item.name for name in _SLOW)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith("tests/compiled/emulator/") and _is_slow(item):
            item.add_marker(pytest.mark.slow)
