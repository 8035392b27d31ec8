import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import triton

from tests.helpers.kernels import plain
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.emulator import Unsupported, emulate

MI300X, MI355X = NAMED_GPUS["mi300x"], NAMED_GPUS["mi355x"]
INSTALLED = """
import sys
import torch
from tests.helpers.kernels import plain
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.tools.emulator import install
install(NAMED_GPUS["mi355x"])
a, out = torch.ones(9), torch.empty(9)
assert plain.add[(1,)](a, a, out, 9, 16).metadata.target.arch == "gfx950"
assert out.sum() == 18 and "vllm" not in sys.modules
"""


def add():
    """Returns the architecture that it was compiled for."""
    a, out = torch.randn(3001), torch.empty(3001)
    compiled = plain.add[(3,)](a, a, out, 3001, 1024)
    assert torch.equal(out, 2 * a)
    return compiled.metadata.target.arch


def test_blocks_nest_and_restore_the_driver(monkeypatch):
    previous = object()
    monkeypatch.setattr(triton.runtime.driver, "_active", previous)
    with emulate(MI300X) as outer:
        with pytest.raises(ZeroDivisionError), emulate(MI355X):  # noqa: PT012
            assert add() == "gfx950"
            raise ZeroDivisionError
        assert not outer.counts
        assert add() == "gfx942"
    assert triton.runtime.driver.active is previous


def test_threads_keep_their_own_gpu():
    previous, both_inside = triton.runtime.driver._active, Barrier(2, timeout=60)

    def work(gpu):
        with emulate(gpu):
            both_inside.wait()
            arch = add()
            both_inside.wait()
        return arch

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [MI300X, MI355X])) == ["gfx942", "gfx950"]
        assert triton.runtime.driver._active is previous
        with emulate(MI355X):
            assert pool.submit(add).result() == "gfx950"


def test_install_lasts_and_needs_no_vllm(pytestconfig):
    subprocess.run([sys.executable, "-c", INSTALLED], cwd=pytestconfig.rootpath, check=True)


def test_hopper_is_refused():
    with pytest.raises(PluginError, match="cannot run sm90"), emulate(NAMED_GPUS["h100"]):
        pass


def test_the_interpreter_is_refused(monkeypatch):
    """It would run the kernels' source, and pass for the emulator."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(PluginError, match="TRITON_INTERPRET"), emulate(MI300X):
        pass


def test_a_tensor_without_memory_is_refused():
    a = torch.empty(3001)
    with emulate(MI300X), pytest.raises(Unsupported, match="out is on meta"):
        plain.add[(3,)](a, a, a.to("meta"), 3001, 1024)


def test_too_much_lds_is_refused_as_on_the_gpu():
    a, out = torch.empty(64, 1024, dtype=torch.float16), torch.empty(64, 64)
    with emulate(MI300X), pytest.raises(triton.OutOfResources, match="Hardware limit: 65536"):
        plain.matmul_kernel[1, 1](a, a, out, 64, 1024, 64, 512)
