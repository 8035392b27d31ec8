"""The real engine, with the kernels' AMD machine code on our emulator."""

import pytest
import torch

from tests.helpers.engine.engines import backends, engine, served, settings_for
from tests.helpers.engine.rounding import with_w4a8_rounding
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.gemm.sum_parts import sum_parts
from vllm_kimi_plugin.tools.dryrun import emulator_process

GEMMS = {"_gate_up_kernel", "_down_kernel", "_linear_kernel"}


@pytest.mark.parametrize(
    ("number_format", "gpu", "instruction"),
    [
        pytest.param("nvfp4", "mi300x", "v_mfma_f32_16x16x32_fp8_fp8", marks=pytest.mark.slow),
        pytest.param("mxfp4", "mi300x", "v_mfma_f32_16x16x32_fp8_fp8", marks=pytest.mark.slow),
        pytest.param("int4", "mi300x", "v_mfma_f32_16x16x32_fp8_fp8", marks=pytest.mark.slow),
        ("mxfp4", "mi355x", "v_mfma_scale_f32_16x16x128_f8f6f4"),
    ],
)
def test_w4a8_has_the_references_rounding(tiny, tmp_path, number_format, gpu, instruction):
    checkpoint, arch = tiny(number_format), NAMED_GPUS[gpu].arch
    settings = {"gpu": gpu, "backend": "w4a8", "kernels": "emulator", "TRITON_CACHE_DIR": str(tmp_path)}
    emulator_process._child.cache_clear()  # A new one takes this test's cache.
    with engine(checkpoint.folder, **settings) as running:
        answer, choices, log = running.ask(), running.choices(), running.log()
    assert backends(choices) == {(kind, number_format, "w4a8") for kind in ("MoE experts", "linear layers")}
    assert all(f"; Triton kernels for {arch.name}" in choice["why"] for choice in choices)
    assert f"{arch.name} machine code on our emulator" in log
    # The interpreter compiles nothing.
    compiled = {path.stem for path in tmp_path.glob("*/*.amdgcn") if instruction in path.read_text()}
    assert {name.replace("_short", "").replace("_unsorted", "") for name in compiled} == GEMMS
    assert "_unsorted_down_kernel" in compiled
    gaps = answer.gaps(with_w4a8_rounding(checkpoint, number_format, arch.fnuz))
    assert gaps.median() < 0.005
    assert answer.gaps(checkpoint.model).median() > 10 * gaps.median()


@pytest.mark.slow
def test_a_hopper_dry_run_does_not_start(tiny):
    with (
        pytest.raises(PluginError, match="only AMD machine code, not an h100's"),
        served(tiny("nvfp4").folder, gpu="h100", kernels="emulator"),
    ):
        pass


def test_views_are_written_in_place_and_a_fault_reaches_the_caller(dry_run, monkeypatch):
    for name, value in settings_for(kernels="emulator").items():
        monkeypatch.setenv(name, value)
    memory, parts = torch.zeros(3, 64), torch.arange(128.0).view(1, 2, 1, 64)
    with pytest.raises(RuntimeError, match="_sum_parts_kernel failed on the emulator: Fault"):
        sum_parts(torch.zeros(1, 16), parts, None)
    sum_parts(memory[1:2], parts, None)
    assert memory[1].equal(parts.sum((0, 1, 2)))
    assert not memory[::2].any()
