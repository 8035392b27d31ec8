"""The targets that need no GPU, as `bench --static --json` reports them."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import cycle, islice, starmap
from unittest import mock

import pytest
import torch

from tests.helpers.kernels.targets import (
    DECODE_PROGRAMS,
    assert_targets,
    each_arch,
)
from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.formats import FORMATS, INT4_FP16, INT4_ZP
from vllm_kimi_plugin.hardware import ARCHITECTURES, NAMED_GPUS
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.tools.analysis import static
from vllm_kimi_plugin.tools.analysis.static import inspect_gemm, shipped_gemms
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS, formats_of
from vllm_kimi_plugin.tuning.defaults import default_schedule

each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.mark.slow
@each_arch
@each_format
@pytest.mark.parametrize("backend", ["w4a8", "w4a16"])
def test_machine_code(arch, name, backend):
    options = "--arch", arch, "--format", name, "--backend", backend
    command = ["vllm_kimi_plugin.cli.main", "bench", "--static", "--json", *options]
    kernels = json.loads(subprocess.run([sys.executable, "-m", *command], stdout=subprocess.PIPE, check=True).stdout)
    assert len({kernel["function"] for kernel in kernels}) == (7 if arch == "sm90" else 6)
    for kernel in kernels:
        assert_targets(kernel)
        assert kernel["kernel"] == "linear" or kernel["layer"]["launches_at_one_token"] <= 4


@pytest.mark.slow
@each_arch
@pytest.mark.parametrize("backend", ["w4a8", "w4a16"])
def test_tiles_at_their_other_shapes(arch, backend):
    """One in 37 of them. All of `bench --static --every-shape` is nearly 5,000 GEMMs, and takes hours."""
    layouts = [Layout(one, backend, ARCHITECTURES[arch]) for one in FORMATS.values()]
    for gemm in shipped_gemms(layouts, every_shape=True)[::37]:
        assert_targets(asdict(inspect_gemm(gemm)))


def _kind_of_tile(gemm):
    """The same tile with another length or split of K is nearly the same code."""
    return gemm.launch().kernel.__name__, gemm.tile._replace(unroll=1, split_k=1, repeat=1, num_stages=1, stream=False)


def each_tile_once(arch):
    """The formats take turns, since a GEMM takes seconds to compile."""
    layouts = [Layout(one, "w4a8", ARCHITECTURES[arch]) for one in FORMATS.values()]
    kinds = [list({_kind_of_tile(gemm): gemm for gemm in shipped_gemms([one])}.values()) for one in layouts]
    gemms = [gemm for turn, of_format in enumerate(kinds) for gemm in of_format[turn :: len(layouts)]]
    # A dense layer has the main loop of gate/up, so a tile that both have is compiled once.
    grouped = {gemm.tile[:3] for gemm in gemms if gemm.kernel == "gate_up"}
    dense = [gemm for gemm in gemms if gemm.kernel == "linear"]
    gemms = [gemm for gemm in gemms if gemm not in dense[1:] or gemm.tile[:3] not in grouped]
    if arch == "gfx950":
        # Only MXFP4, which it multiplies natively, has other tiles than on gfx942.
        native = [gemm for gemm in gemms if Layout.parse(gemm.layout).is_native]
        rest = [gemm for gemm in gemms if gemm not in native]
        by_kernel = {gemm.launch().kernel.__name__: gemm for gemm in rest}
        by_format = {gemm.layout: gemm for gemm in reversed(rest)}
        gemms = [*native, *by_kernel.values(), *by_format.values()]
    in_process = mock.patch.object(static, "in_workers", lambda _jobs, work, cases: starmap(work, cases))
    with (
        in_process,
        mock.patch.object(static, "shipped_gemms", return_value=gemms),
        redirect_stdout(io.StringIO()) as out,
    ):
        assert main(["bench", "--static", "--json", "--arch", arch]) == 0
    return json.loads(out.getvalue())


@each_arch
def test_each_tile_in_one_format(arch):
    kernels = each_tile_once(arch)
    assert len({kernel["function"] for kernel in kernels}) == (7 if arch == "sm90" else 6)
    assert {kernel["format"] for kernel in kernels} == set(FORMATS)
    for kernel in kernels:
        assert_targets(kernel)
        assert kernel["kernel"] == "linear" or kernel["layer"]["launches_at_one_token"] <= 4


@each_arch
@pytest.mark.parametrize("backend", ["w4a8", "w4a16"])
def test_gate_up_with_zero_points_at_one_token(arch, backend):
    gemms = shipped_gemms([Layout(INT4_ZP[32], backend, ARCHITECTURES[arch])])
    assert_targets(asdict(inspect_gemm(next(gemm for gemm in gemms if (gemm.kernel, gemm.tokens) == ("gate_up", 1)))))


@pytest.mark.slow
@each_arch
@pytest.mark.parametrize("backend", ["w4a8", "w4a16"])
def test_each_tile_with_zero_points_or_float16_scales(arch, backend):
    """The formats take turns at each kind of tile, and zero points in groups of 32 also get every gate/up tile."""
    layouts = [Layout(one, backend, ARCHITECTURES[arch]) for one in (*INT4_ZP.values(), *INT4_FP16.values())]
    kinds = [list({_kind_of_tile(gemm): gemm for gemm in shipped_gemms([one])}.values()) for one in layouts]
    gemms = [gemm for turn, of_format in enumerate(kinds) for gemm in of_format[turn :: len(layouts)]]
    for gemm in dict.fromkeys(gemms + [gemm for gemm in shipped_gemms(layouts[:1]) if gemm.kernel == "gate_up"]):
        assert_targets(asdict(inspect_gemm(gemm)))


def decode_loops(arch, stride):
    """A split shortens K, so each length is another loop. In the formats that the models are published in."""
    distinct = {}
    for gemm in shipped_gemms([Layout(one, "w4a8", ARCHITECTURES[arch]) for one in FORMATS.values()], every_shape=True):
        is_published = Layout.parse(gemm.layout).format.name in formats_of(gemm.workload)
        if gemm.kernel == "gate_up" and gemm.tile.stream and is_published and gemm.columns_per_program > 1024:
            distinct[gemm.layout, gemm.unsorted, gemm.tile._replace(split_k=1), gemm.columns_per_program] = gemm
    return [asdict(inspect_gemm(gemm)) for gemm in list(distinct.values())[::stride]]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)], ids=["a-quarter", "all"])
def test_amd_keeps_loads_in_flight_at_every_length_of_k(arch, stride):
    kernels = decode_loops(arch, stride)
    assert sum(kernel["counted"] == "loop" for kernel in kernels) > 10 // stride
    for kernel in kernels:
        assert_targets(kernel)


def exact_kernels(arch):
    """gate/up where it comes nearest to its limit, and the short K that takes the most registers.

    The formats take turns, and each architecture starts with another.
    """
    nearest = [("k2-tp8" if arch == "gfx942" else "v4-tp8", 1), ("k3-tp8", 2048), *[("k3-tp4", 1)] * (arch == "sm90")]
    turns = zip(FORMATS, islice(cycle(nearest), [*ARCHITECTURES].index(arch), None), strict=False)
    wanted = {(name, "gate_up", *case) for name, case in turns} | {("int4", "down", "k2-tp4", 4096)}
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
    for kernel in exact_kernels(arch):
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
