"""Kernels compiled for an H100, on the PTX interpreter."""

from unittest import mock

import pytest
import torch

from tests.helpers.ptx_interpreter.driver import interpreting
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.hopper import assembly
from vllm_kimi_plugin.kernels.launch import steps as launch


@pytest.fixture
def gpu():
    return NAMED_GPUS["h100"]


@pytest.fixture(autouse=True)
def driver():
    torch.manual_seed(0)
    # In this mode `torch.empty` holds NaN or the largest integer, so that reading it shows.
    torch.set_deterministic_debug_mode("warn")
    with interpreting() as driver:
        yield driver
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def variant(request):
    """One of `assembly`'s variants, as where the faster ones are refused."""
    faster = assembly._faster_variants
    kept = {"fastest": slice(None), "step": slice(-1, None), "group": slice(0)}[request.param]
    launch._loaded_without_race.cache_clear()
    with mock.patch.object(assembly, "_faster_variants", lambda ptx: list(faster(ptx))[kept]):
        yield request.param
    launch._loaded_without_race.cache_clear()
