"""Compiled kernels on our emulator, for both AMD architectures."""

import pytest
import torch

from vllm_kimi_plugin.dryrun.emulator import emulate
from vllm_kimi_plugin.hardware import NAMED_GPUS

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


def pytest_collection_modifyitems(items):
    """These compile more kernels, and the interpreter runs them by default."""
    for item in items:
        if item.nodeid.startswith("tests/emulator/") and any(name in item.name for name in _SLOW):
            item.add_marker(pytest.mark.slow)
