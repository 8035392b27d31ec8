"""The default configs' targets for a whole layer, at every width that the models take."""

import math

import pytest
import torch

from tests.helpers.kernels.cases import each_backend
from vllm_kimi_plugin.formats import INT4, MXFP4
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, Tile, config_for
from vllm_kimi_plugin.kernels.launch.offline import moe_launches
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tools.analysis.layer_report import report_layer
from vllm_kimi_plugin.tools.analysis.padding import rows_ratio
from vllm_kimi_plugin.tools.bench.workloads import EVERY_LAYER
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.profile import suits

LAYERS = {name: shape for name, shape in EVERY_LAYER.items() if isinstance(shape, MoEShape)}


def assert_few_launches(report, shape, is_direct):
    assert report.launches_at_one_token <= (3 if is_direct else 4), shape
    for tokens in range(1, 257 if is_direct else 64 // shape.top_k + 1):
        assert config_for(list(report.launches.values()), tokens) <= 4, (shape, tokens)


def assert_wide_tiles(report, shape, backend):
    """A program takes 256 weight rows. After a short K it takes twice what four warps can keep in registers."""
    steps = shape.down.padded[1] // 128
    for tokens, reads in report.input_reads.items():
        down = 256
        if steps <= 4 and backend == "w4a16":
            down = 128 if steps > 2 else 256
        elif steps <= 2 and 1.5 * tokens * shape.top_k / shape.experts <= 96:
            down = 512
        assert reads == {"gate_up": shape.gate_up.outputs // 256, "down": shape.hidden // down}, (shape, tokens)


@each_backend
@pytest.mark.parametrize("number_format", [MXFP4, INT4], ids=["mxfp4", "int4"])
def test_every_layer(gpu, number_format, backend):
    layout = Layout(number_format, backend, gpu.arch)
    for name, shape in LAYERS.items():
        report, schedule = report_layer(layout, shape), default_schedule(gpu, layout, torch.bfloat16, shape)
        assert all(map(suits, schedule, [shape] * len(schedule), TOKEN_BUCKETS)), name
        assert_few_launches(report, shape, is_direct=backend == "w4a16" and not gpu.arch.is_amd)
        if gpu.arch.is_amd:
            assert report.gate_up_shares_xcd, name
            assert report.down_waves_per_simd >= 1, name
        else:
            assert_wide_tiles(report, shape, backend)
        assert report.rows_ratio[8192] <= 1.2, name
        # K3's experts then get 37 rows, just over a tile of 32.
        assert report.rows_ratio[2048] <= (1.53 if name.startswith("k3") else 1.5), name
        if gpu.arch.is_amd:
            assert all(config.gate_up.stream for config in schedule[: TOKEN_BUCKETS.index(256) + 1]), name
        if gpu.arch.is_amd and shape.intermediate <= 512:
            assert (report.atomic_bytes, report.experts_share_xcd) == ({2048: 0, 8192: 0}, True), name
        # vLLM's Triton MoE takes two 16-bit buffers of tokens x top-k x hidden, and keeps those of its largest batch.
        for tokens, nbytes in report.scratch_bytes.items():
            assert nbytes <= 4 * max(tokens, 32) * shape.top_k * shape.hidden, (name, tokens)


@pytest.mark.parametrize("name", LAYERS)
def test_one_token_has_a_program_for_most_units(gpu, name):
    layout, shape = Layout(MXFP4, "w4a8", gpu.arch), LAYERS[name]
    config = default_schedule(gpu, layout, torch.bfloat16, shape)[0]
    gate_up, down = (math.prod(one.grid) for one in moe_launches(shape, layout, config, 1) if "C" in one.kwargs)
    # With expert parallelism, a rank gets only its share of the token's experts.
    assert gate_up * max(1, shape.top_k // shape.expert_parallel) / shape.top_k >= gpu.units
    assert down >= 0.7 * gpu.units


def test_the_expected_rows_are_those_of_random_routes():
    shape, tile = MoEShape(96, 4, 128, 128), Tile(64, 128, 4, 1, heights=3)
    scores = torch.rand(40, 1000, shape.experts, generator=torch.Generator().manual_seed(0))
    rows = torch.zeros_like(scores).scatter_(2, scores.topk(shape.top_k).indices, 1).sum(1)
    rest = rows % 64
    computed = rows - rest + 16 * (rest > 0) + 16 * (rest > 16) + 32 * (rest > 32)
    expected = rows_ratio(shape, MoEConfig(tile, tile), "gate_up", 1000)
    assert expected == pytest.approx(float(computed.sum() / rows.sum()), rel=0.01)


@each_backend
def test_few_experts_are_sorted_before_their_weights_are_read_many_times(gpu, backend):
    schedule = default_schedule(gpu, Layout(INT4, backend, gpu.arch), torch.bfloat16, MoEShape(8, 2, 4096, 1024))
    assert [tokens for tokens in TOKEN_BUCKETS if config_for(schedule, tokens).unsorted] == [1, 2, 4, 8]
