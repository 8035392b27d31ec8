"""Run with `pytest tests/gpu -n 12`. Needs torch, Triton and pytest; the tests of vLLM's kernels need vLLM too."""

import gc
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.storage import locked

# These take turns. Each of the others holds at most about 6 GiB, so 12 workers fit an 80 GB GPU.
_LARGE = ("32_bit_offsets", "v4-tp1", "test_vllm_kernels")


def pytest_collection_modifyitems(items):
    """K2's cases go first, in case the run is cut short."""
    items.sort(key=lambda item: not (item.path.parent == Path(__file__).parent and "k2-tp8" in item.name))


@pytest.fixture(autouse=True)
def gpu():
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("this process interprets Triton; run `pytest tests/gpu` on a GPU")
    return detect_gpu() or pytest.skip("needs an sm90, gfx942 or gfx950 GPU")


@pytest.fixture(autouse=True)
def _share_the_gpu(gpu, request, tmp_path_factory):
    is_worker = hasattr(request.config, "workerinput")
    takes_turns = is_worker and any(name in request.node.nodeid for name in _LARGE)
    # The workers' folders have one parent.
    with locked(tmp_path_factory.getbasetemp().parent / "gpu") if takes_turns else nullcontext():
        yield
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            if is_worker:
                # After a fault on the GPU, every later test here would fail. xdist reports this one and starts afresh.
                os._exit(1)
            raise
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def device():
    return "cuda"
