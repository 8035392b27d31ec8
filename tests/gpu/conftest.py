"""Run with `pytest tests/gpu`. Needs torch, Triton and pytest; the tests of vLLM's kernels need vLLM too."""

import os

import pytest

from vllm_kimi_plugin.hardware import detect_gpu


@pytest.fixture(autouse=True)
def gpu():
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("this process interprets Triton; run `pytest tests/gpu` on a GPU")
    return detect_gpu() or pytest.skip("needs an sm90, gfx942 or gfx950 GPU")


@pytest.fixture
def device():
    return "cuda"
