"""What reaches Hopper's driver is free of the race, with any toolchain. CI runs this under Triton 3.6 too."""

import logging
import os
import re
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tests.helpers.fakes.hopper import HopperDriver, cuda_version
from tests.helpers.forks import in_compiling_process
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS, SM90
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile, config_for
from vllm_kimi_plugin.kernels.hopper import assemblers, assembly, sass
from vllm_kimi_plugin.kernels.hopper.wgmma_hazards import find_hazards
from vllm_kimi_plugin.kernels.launch.offline import linear_launches, moe_launches
from vllm_kimi_plugin.kernels.launch.replay import run_recorded
from vllm_kimi_plugin.kernels.launch.steps import Launch, launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.tools.bench.workloads import LINEAR_WORKLOADS, MOE_WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule

HAS_FIXED_PTXAS = triton.knobs.nvidia.ptxas_blackwell.version == "13.3"
needs_fixed_ptxas = pytest.mark.skipif(not HAS_FIXED_PTXAS, reason="this Triton has no fixed assembler")
FAST = Layout(NVFP4, "w4a8", SM90)


def gemms(layout=FAST, config=None):
    shape, matrix, gpu = MOE_WORKLOADS["k2-ep8"], LINEAR_WORKLOADS["k2-mlp-down-tp8"], NAMED_GPUS["h100"]
    tile = config.gate_up if config else config_for(default_schedule(gpu, layout, torch.bfloat16, matrix), 8192)
    config = config or config_for(default_schedule(gpu, layout, torch.bfloat16, shape), 8192)
    launches = moe_launches(shape, layout, config, 8192) + linear_launches(matrix, layout, tile, 8192)
    return [one for one in launches if one.is_hopper_gemm]


def describe(cubin):
    code = sass.parse(sass.listing(cubin))
    return {
        "hazards": len(find_hazards(code)),
        "waits": {int(wait[1], 16) for text, _ in code if (wait := re.match(r"WARPGROUP.DEPBAR.*0x(\w+)", text))},
        "cuda": cuda_version(cubin),
    }


def serve(one, driver=None):
    driver = driver or HopperDriver()
    triton.runtime.driver.set_active(driver)
    launch(one.kernel, one.grid, *one.args, **one.kwargs)
    return driver.launches[-1]


def beside_tritons_own_launch():
    one, driver = gemms()[0], HopperDriver()
    ours = serve(one, driver)
    one.kernel[one.grid](*one.args, **one.kwargs)
    theirs = driver.launches[-1]
    same = all(a is b or a == b for a, b in zip(ours.arguments, theirs.arguments, strict=True))
    return describe(ours.cubin), describe(theirs.cubin), same and ours.grid == theirs.grid


def test_tritons_own_code_has_the_race_and_is_left_as_it_is():
    ours, theirs, same_launch = in_compiling_process(beside_tritons_own_launch)
    assert theirs["hazards"] > 0
    assert theirs["cuda"] == 12
    assert ours["hazards"] == 0
    assert same_launch
    if HAS_FIXED_PTXAS:
        assert (ours["cuda"], ours["waits"]) == (13, theirs["waits"])


def replayed_beside_launched():
    one, driver = gemms()[-1], HopperDriver()
    launched = serve(one, driver)
    tensors = {
        name: torch.empty_like(value, device="cpu") for name, value in one.kwargs.items() if torch.is_tensor(value)
    }

    def launch_with(_key, *given):
        launch(one.kernel, one.grid, **one.kwargs | dict(zip(tensors, given, strict=True)))

    run_recorded(launch_with, "", *tensors.values())
    _, replayed = driver.launches
    expected = one._replace(kwargs=one.kwargs | {name: value.data_ptr() for name, value in tensors.items()}).arguments()
    same = (replayed.grid, replayed.cubin, list(replayed.arguments)) == (launched.grid, launched.cubin, expected)
    return describe(replayed.cubin)["hazards"], same


def test_a_replay_launches_the_same_safe_code():
    assert in_compiling_process(replayed_beside_launched) == (0, True)


def hazards_of_every_kind(loads_cuda_13):
    tuned = Tile(64, 256, num_warps=8, num_stages=3, unroll=2)
    launches = [
        *gemms(),
        # The other layouts take turns at gate/up, the dense layer and down.
        gemms(Layout(INT4, "w4a16", SM90))[0],
        gemms(Layout(MXFP4, "w4a8", SM90, portable=True))[2],
        gemms(Layout(INT4, "w4a8", SM90), MoEConfig(tuned, tuned._replace(repeat=2, split_k=2)))[1],
    ]
    return [describe(serve(one, HopperDriver(loads_cuda_13)).cubin) for one in launches]


@pytest.mark.parametrize("loads_cuda_13", [pytest.param(True, marks=needs_fixed_ptxas), False], ids=["new", "old"])
def test_no_kind_of_gemm_has_the_race_with_either_driver(loads_cuda_13):
    served = in_compiling_process(hazards_of_every_kind, loads_cuda_13)
    assert [one["hazards"] for one in served] == [0] * 6
    assert {one["cuda"] for one in served} == {13 if loads_cuda_13 else 12}


def with_a_faulty_assembler_taken_for_fixed():
    with mock.patch.object(assemblers, "_FIXED_PTXAS", (12, 0)):
        return describe(serve(gemms()[0]).cubin)


def test_the_code_is_checked_whatever_the_assembler_calls_itself():
    assert in_compiling_process(with_a_faulty_assembler_taken_for_fixed)["hazards"] == 0


def without_a_disassembler():
    unreadable = mock.patch.object(assembly, "listing", side_effect=sass.UnreadableCodeError("no cuobjdump"))
    with unreadable, mock.patch.object(assembly.logger, "log") as log:
        served = serve(gemms()[0])
    return describe(served.cubin), [call.args[2] for call in log.call_args_list if call.args[0] == logging.WARNING]


def test_code_that_cannot_be_read_waits_for_everything():
    served, warnings = in_compiling_process(without_a_disassembler)
    assert served["hazards"] == 0
    assert served["cuda"] == 12
    assert len(warnings) == 1
    assert "could not be checked" in warnings[0]


def with_hazards_everywhere():
    with mock.patch.object(assembly, "find_hazards", return_value=[7]):
        serve(gemms()[0])


def test_a_kernel_with_no_safe_variant_is_not_launched():
    with pytest.raises(PluginError, match="even the waiting variant"):
        in_compiling_process(with_hazards_everywhere)


def test_a_file_that_cuobjdump_refuses_is_unreadable():
    with pytest.raises(sass.UnreadableCodeError, match="cuobjdump failed"):
        sass.listing(b"not a cubin")


@triton.jit
def _strangers_gemm(a, b, out, K: tl.constexpr):
    rows, k, total = tl.arange(0, 64), tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        offsets = rows[:, None] * K + start + k[None, :]
        total = tl.dot(tl.load(a + offsets), tl.load(b + offsets).T, total)
    tl.store(out + rows[:, None] * 64 + k[None, :], total)


def a_gemm_with_none_of_our_arguments():
    a, out = torch.empty(64, 512, dtype=torch.bfloat16, device="meta"), torch.empty(64, 64, device="meta")
    with mock.patch.object(assembly, "find_hazards", return_value=[7]):
        serve(Launch(_strangers_gemm, (1,), (a, a, out, 512), {}))


def test_any_kernel_that_has_a_wgmma_is_checked():
    with pytest.raises(PluginError, match="even the waiting variant of _strangers_gemm"):
        in_compiling_process(a_gemm_with_none_of_our_arguments)


def served_and_named(variables, loads_cuda_13=True):
    os.environ.update(variables)
    with mock.patch.object(assemblers, "_driver_loads", return_value=loads_cuda_13):
        return serve(gemms()[-1], HopperDriver(loads_cuda_13)).cubin, assemblers.hopper_variant()


def test_importing_flashinfer_changes_no_machine_code():
    """It points that variable at the system's ptxas, which may be older than Triton's own."""
    hidden = {"TRITON_PTXAS_BLACKWELL_PATH": triton.knobs.nvidia.ptxas.path}
    assert in_compiling_process(served_and_named, {}) == in_compiling_process(served_and_named, hidden)


@pytest.mark.parametrize("loads_cuda_13", [True, False], ids=["new", "old"])
def test_the_variants_name_is_that_of_the_code_that_is_served(loads_cuda_13):
    cubin, name = in_compiling_process(served_and_named, {}, loads_cuda_13)
    overlaps = loads_cuda_13 and HAS_FIXED_PTXAS
    assert name.startswith("overlapping, ptxas 13." if overlaps else "waiting after each step, ptxas 12.")
    assert cuda_version(cubin) == (13 if overlaps else 12)


def test_a_fixed_ptxas_on_the_path_is_found_without_flashinfer(tmp_path, monkeypatch):
    (ptxas := tmp_path / "ptxas").write_text("#!/bin/sh\necho release 14.1")
    ptxas.chmod(0o755)
    monkeypatch.setattr(assemblers, "_FIXED_PTXAS", (14, 0))
    assert assemblers.fixed_ptxas() is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert assemblers.fixed_ptxas().path == str(ptxas)
