"""Compiled kernels on our emulator, for both AMD architectures."""

import pytest
import torch

from vllm_kimi_plugin.dryrun.emulator import emulate
from vllm_kimi_plugin.hardware import NAMED_GPUS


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
