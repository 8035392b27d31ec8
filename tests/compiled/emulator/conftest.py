"""Compiled kernels on our emulator, for both AMD architectures."""

import pytest
import torch

from tests.helpers.cases.turns import is_emulated_by_default
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.emulator import emulate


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
    for item in items:
        is_shared = item.nodeid.startswith("tests/compiled/emulator/test_cases.py")
        if is_shared and not is_emulated_by_default(item.name, item.callspec.params["gpu"]):
            item.add_marker(pytest.mark.slow)
