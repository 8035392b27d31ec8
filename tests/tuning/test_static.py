"""The targets that need no GPU, as `bench --static --json` reports them."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from unittest import mock

import pytest
import torch

from tests.kernels.compiling import outside_the_interpreter
from vllm_kimi_plugin.cli import bench_static
from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES, NAMED_GPUS
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.tuning import static
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.static import inspect_gemm, shipped_gemms
from vllm_kimi_plugin.tuning.workloads import MOE_WORKLOADS, formats_of

each_arch = pytest.mark.parametrize("arch", ARCHITECTURES)
each_format = pytest.mark.parametrize("name", FORMATS)
# ALU instructions a weight.
EXACT_GATE_UP = {
    "sm90": {"int4": 1.7, "mxfp4": 2.5, "nvfp4": 2.7},
    "gfx942": {"int4": 1.5, "mxfp4": 1.9, "nvfp4": 2.4},
    "gfx950": {"int4": 1.5, "mxfp4": 0.8, "nvfp4": 2.4},
}
EXACT_INTEGER_PIPE = {"int4": 1.0, "mxfp4": 1.8, "nvfp4": 1.8}
# Sharing its packing with the exact reader may cost the FP8 one 10% over a packing of its own.
FP8_GATE_UP = {
    "sm90": {"int4": 2.63, "mxfp4": 1.83, "nvfp4": 2.08},
    "gfx942": {"int4": 2.70, "mxfp4": 1.40, "nvfp4": 1.69},
    "gfx950": {"int4": 2.67, "mxfp4": 0.326, "nvfp4": 1.66},
}
FP8_ANY_GEMM = {
    "sm90": {"int4": 2.83, "mxfp4": 1.91, "nvfp4": 2.18},
    "gfx942": {"int4": 3.0, "mxfp4": 1.70, "nvfp4": 1.98},
    "gfx950": {"int4": 2.93, "mxfp4": 1.48, "nvfp4": 1.87},
}
# To give each SIMD a wave at one token, a lane gets as few as 32 weights, beside which its set-up counts for much.
NARROW_DOWN = 5.2
# Programs on one of Hopper's multiprocessors. A cap on registers that gave five to all would make them spill.
DECODE_PROGRAMS = {
    "_wide_down_kernel": {"fp8": 5, "exact": 4},
    "_down_kernel": {"fp8": 5, "exact": 4},
    "_unsorted_down_kernel": {"fp8": 4, "exact": 3},
}


def assert_targets(kernel):
    arch, name = kernel["arch"], kernel["format"]
    is_fp8, is_loop = kernel["reader"] == "fp8", kernel["drains"] is not None
    if kernel["kernel"] == "gate_up":
        assert kernel["alu_per_weight"] <= (FP8_GATE_UP if is_fp8 else EXACT_GATE_UP)[arch][name], kernel
        assert is_fp8 or arch != "sm90" or kernel["integer_per_weight"] <= EXACT_INTEGER_PIPE[name], kernel
    is_narrow = arch != "sm90" and kernel["function"] == "_unsorted_down_kernel"
    assert not is_fp8 or kernel["alu_per_weight"] <= (NARROW_DOWN if is_narrow else FP8_ANY_GEMM[arch][name]), kernel
    assert kernel["rescale_per_weight"] <= 1.2, kernel
    assert kernel["spills"] == 0, kernel
    assert kernel["shared_memory_bytes"] <= ARCHITECTURES[arch].shared_memory_bytes, kernel
    assert kernel["two_byte_operand_loads"] == (None if kernel["kernel"] == "linear" else 0), kernel
    assert kernel["weights_in_registers"], kernel
    assert kernel["divisions"] == 0, kernel
    if arch == "sm90":
        assert kernel["mma"].endswith(".E4M3.E4M3" if is_fp8 else ".BF16"), kernel
        assert (kernel["wgmma_serialized"], kernel["wgmma_hazards"]) == (False, 0), kernel
        assert kernel["function"] != "_short_down_kernel" or kernel["barriers"] <= 3, kernel
        assert kernel["dependent_launch"], kernel
        if kernel["tokens"] <= 256 and kernel["tile"]["block_m"] == 16 and kernel["function"] in DECODE_PROGRAMS:
            assert kernel["weights_prefetched"], kernel
            assert kernel["loads_before_wait"] > 0, kernel
            assert kernel["programs_per_sm"] >= DECODE_PROGRAMS[kernel["function"]][kernel["reader"]], kernel
            assert (
                kernel["function"] != "_wide_down_kernel"
                or kernel["tile"]["unroll"] > 2
                or (kernel["programs_per_sm"] >= 6)
            ), kernel
        return
    if is_fp8:
        assert kernel["mma"].endswith(("_fp8_fp8", "_f8f6f4")), kernel
        assert kernel["mma"].startswith("v_mfma_scale_") or (arch, kernel["format"]) != ("gfx950", "mxfp4"), kernel
    assert (kernel["atomics"] > 0) == kernel["fused_sum"], kernel
    if kernel["kernel"] == "gate_up" and kernel["tile"]["stream"]:
        assert kernel["weights_streamed"], kernel
        assert not is_loop or (kernel["drains"] == 0 and kernel["streamed_bytes_in_flight"] >= 4096), kernel
    if (arch, kernel["function"]) == ("gfx942", "_unsorted_gate_up_kernel"):
        # A loop's first turn adds one step's loads to those of the ring.
        share = kernel["tile"]["ring"] / (kernel["tile"]["ring"] + is_loop)
        assert kernel["loads_before_first_wait"] >= share * kernel["first_loads"] > 0, kernel
    if arch == "gfx942" and kernel["tokens"] > 256:
        assert kernel["waves_per_simd"] >= 2, kernel
        assert not is_loop or kernel["load_lead_steps"] >= 1, kernel


@pytest.mark.slow
@each_arch
@each_format
@pytest.mark.parametrize(
    "options",
    [[], ["--backend", "w4a16"], ["--backend", "w4a8", "w4a16", "--every-shape"]],
    ids=["w4a8", "w4a16", "every-shape"],
)
def test_machine_code(arch, name, options):
    command = ["vllm_kimi_plugin.cli.main", "bench", "--static", "--json", "--arch", arch, "--format", name, *options]
    kernels = json.loads(subprocess.run([sys.executable, "-m", *command], stdout=subprocess.PIPE, check=True).stdout)
    assert len({kernel["function"] for kernel in kernels}) == (7 if arch == "sm90" else 6)
    for kernel in kernels:
        assert_targets(kernel)
        assert kernel["kernel"] == "linear" or kernel["layer"]["launches_at_one_token"] <= 4


def each_tile_once(arch):
    """The formats take turns, since a GEMM takes seconds to compile."""
    layouts = [Layout(one, "w4a8", ARCHITECTURES[arch]) for one in FORMATS.values()]
    gemms = [gemm for turn, one in enumerate(layouts) for gemm in shipped_gemms([one])[turn :: len(layouts)]]
    bench_static.ProcessPoolExecutor = lambda *_: ThreadPoolExecutor(1)
    with mock.patch.object(static, "shipped_gemms", return_value=gemms), redirect_stdout(io.StringIO()) as out:
        assert main(["bench", "--static", "--json", "--arch", arch]) == 0
    return json.loads(out.getvalue())


@each_arch
def test_each_tile_in_one_format(arch):
    kernels = outside_the_interpreter(each_tile_once, arch)
    assert len({kernel["function"] for kernel in kernels}) == (7 if arch == "sm90" else 6)
    assert {kernel["format"] for kernel in kernels} == set(FORMATS)
    for kernel in kernels:
        assert_targets(kernel)
        assert kernel["kernel"] == "linear" or kernel["layer"]["launches_at_one_token"] <= 4


def decode_loops(arch, stride):
    """A split shortens K, so each length is another loop. In the formats that the models are published in."""
    distinct = {}
    for gemm in shipped_gemms([Layout(one, "w4a8", ARCHITECTURES[arch]) for one in FORMATS.values()], every_shape=True):
        is_published = Layout.parse(gemm.layout).format.name in formats_of(gemm.workload)
        if gemm.kernel == "gate_up" and gemm.tile.stream and is_published and gemm.columns_per_program > 1024:
            distinct[gemm.layout, gemm.unsorted, gemm.tile._replace(split_k=1), gemm.columns_per_program] = gemm
    return [asdict(inspect_gemm(gemm)) for gemm in list(distinct.values())[::stride]]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)], ids=["a-third", "all"])
def test_amd_keeps_loads_in_flight_at_every_length_of_k(arch, stride):
    kernels = outside_the_interpreter(decode_loops, arch, stride)
    assert sum(kernel["counted"] == "loop" for kernel in kernels) > 10 // stride
    for kernel in kernels:
        assert_targets(kernel)


def exact_kernels(arch):
    """In each format, gate/up where it comes nearest to its limit. Then the short K that takes the most registers."""
    nearest = [("k2-tp8" if arch == "gfx942" else "v4-tp8", 1), ("k3-tp8", 2048), *[("k3-tp4", 1)] * (arch == "sm90")]
    wanted = {(name, "gate_up", *case) for name in FORMATS for case in nearest} | {("int4", "down", "k2-tp4", 4096)}
    gemms = [
        gemm
        for name in FORMATS
        for gemm in shipped_gemms([Layout(FORMATS[name], "w4a16", ARCHITECTURES[arch])], every_shape=True)
        if (name, gemm.kernel, gemm.workload, gemm.tokens) in wanted
    ]
    assert len({(gemm.layout, gemm.kernel, gemm.workload, gemm.tokens) for gemm in gemms}) == len(wanted)
    return [asdict(inspect_gemm(gemm)) for gemm in gemms]


@each_arch
def test_the_exact_reader(arch):
    for kernel in outside_the_interpreter(exact_kernels, arch):
        assert_targets(kernel)


@pytest.mark.parametrize("backend", ["w4a8", "w4a16"])
@each_format
def test_on_hopper_decode_takes_only_the_down_kernels_that_prefetch(name, backend):
    layout = Layout(FORMATS[name], backend, ARCHITECTURES["sm90"])
    for workload, shape in MOE_WORKLOADS.items():
        schedule = default_schedule(NAMED_GPUS["h100"], layout, torch.bfloat16, shape)
        for tokens, config in zip(TOKEN_BUCKETS[:9], schedule, strict=False):
            gemm = static.Gemm(str(layout), "down", workload, tokens, config)
            assert (gemm.launch().kernel.__name__ in DECODE_PROGRAMS, gemm.tile.block_m) == (True, 16), gemm


def test_adaptive_compiles_only_kernels_that_the_other_backends_are_held_to(gpu):
    def kernels(*backends):
        layouts = [Layout(one, backend, gpu.arch) for one in FORMATS.values() for backend in backends]
        gemms = shipped_gemms(layouts, every_shape=True)
        return {(one.layout, one.kernel, one.workload, one.tile, one.fused_sum, one.unsorted) for one in gemms}

    assert kernels("adaptive") < kernels("w4a8", "w4a16")
    assert {Layout.parse(layout).backend for layout, *_ in kernels("adaptive")} == {"w4a8", "w4a16"}
