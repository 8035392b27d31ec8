"""Each way to schedule a layer gives the reference's result, in every row."""

import pytest
import torch

from tests.helpers.kernels.cases import CLAMPED, TILE, MoECase, each_backend, each_format
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe import routing
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape

UNSORTED = MoEConfig(TILE, TILE, unsorted=True)


def assert_right(case, config):
    result, expected = case.run(config), case.expected()
    used = expected.any(1)
    assert not result[~used].any()
    # Hopper's sums tip a few hidden values to the next FP8 number.
    limit = 0.06 if result.is_cuda and case.layout.is_fp8 else 0.012
    assert max(map(relative_error, result[used], expected[used])) < limit
    return result


def with_rows(layout, counts, hidden, intermediate, device):
    """Expert i gets counts[i] tokens, in a shuffled order."""
    case = MoECase.random(layout, MoEShape(len(counts), 1, hidden, intermediate), sum(counts), device)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    case.ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0)), None].int().to(device)
    return case


@pytest.mark.parametrize(("ring", "steps"), [(4, 2), (2, 5), (3, 9)], ids=["longer-than-k", "remainder", "whole-turns"])
def test_the_ring_takes_every_step_once(gpu, device, ring, steps):
    case = MoECase.random(Layout(INT4, "w4a8", gpu.arch), MoEShape(1, 1, 128 * steps, 128), 3, device)
    assert_right(case, MoEConfig(Tile(16, 128, 4, 1, ring=ring, stream=True), TILE))


def test_each_height_at_its_edges(gpu, device):
    case = with_rows(Layout(MXFP4, "w4a8", gpu.arch), [16, 17, 0, 32, 33, 65], 128, 256, device)
    tile = Tile(64, 128, 4, 2, heights=3)
    assert_right(case, MoEConfig(tile, tile, fused_sum=True))


@pytest.mark.parametrize(
    ("number_format", "backend", "tile", "fused_sum"),
    [
        (NVFP4, "w4a8", Tile(32, 256, 4, 2, unroll=2, ring=1), False),
        (MXFP4, "w4a8", Tile(16, 128, 8, 3, unroll=3), True),
        (INT4, "w4a16", Tile(32, 128, 4, 2, unroll=2), False),
    ],
    ids=["by-hand", "by-triton", "exact"],
)
def test_a_short_k(gpu, device, number_format, backend, tile, fused_sum):
    case = with_rows(Layout(number_format, backend, gpu.arch), [1, 0, 70], 224, 128 * tile.unroll, device)
    assert_right(case, MoEConfig(Tile(64, 256, 4, 2), tile, fused_sum))


def test_spans_cover_a_large_batch(gpu, device, monkeypatch):
    """More spans than AMD has dies, and an expert with two."""
    monkeypatch.setattr(routing, "_ONE_PROGRAM_SLOTS", 64)
    case = with_rows(Layout(MXFP4, "w4a8", gpu.arch), [1, 2, 0, 515, 1, 1, 1, 1, 1, 3], 128, 128, device)
    assert_right(case, MoEConfig(Tile(128, 256, 4, 2), Tile(64, 128, 4, 1, ring=1)))


@each_format
@each_backend
def test_unsorted_experts_side_by_side(gpu, device, number_format, backend):
    case = MoECase.random(Layout(number_format, backend, gpu.arch), MoEShape(4, 3, 96, 128, CLAMPED), 2, device)
    assert_right(case, UNSORTED._replace(down=TILE._replace(block_n=64)))


@pytest.mark.parametrize(
    "down", [TILE._replace(block_n=64), TILE._replace(block_n=64, split_k=2)], ids=["experts", "splits"]
)
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.int32, marks=pytest.mark.slow), torch.int64], ids=["int32", "int64"]
)
def test_unsorted_slots_that_go_elsewhere(gpu, device, down, dtype):
    """Their hidden rows are never written. The last token has no expert here at all."""
    case = MoECase.random(Layout(NVFP4, "w4a8", gpu.arch), MoEShape(6, 5, 256, 256, expert_parallel=2), 3, device)
    case.ids = torch.tensor([[5, 0, 3, -1, 5], [1, 2, -1, 0, 4], [0, 1, 2, -1, -1]], dtype=dtype, device=device)
    config = MoEConfig(TILE._replace(split_k=2), down, unsorted=True)
    expected = assert_right(case, config)
    if dtype == torch.int64:
        case.ids[case.ids < 0] = torch.tensor([2**32 + 4, 6, 4 - 2**32, 2**31], device=device)
        assert torch.equal(case.run(config), expected)


def test_splits_that_do_not_fit_side_by_side_are_refused(gpu, device):
    case = MoECase.random(Layout(INT4, "w4a8", gpu.arch), MoEShape(1, 1, 128, 384), 1, device)
    with pytest.raises(ValueError, match="side by side"):
        case.run(UNSORTED._replace(down=TILE._replace(split_k=3)))


@each_backend
@pytest.mark.parametrize(("steps", "block_m", "fused_sum"), [(1, 16, False), (3, 32, True)], ids=["plain", "taller"])
def test_weights_pass_by_the_rows_of_a_short_k(gpu, device, backend, steps, block_m, fused_sum):
    case = with_rows(Layout(INT4, backend, gpu.arch), [1, 0, 19], 352, 128 * steps, device)
    assert_right(case, MoEConfig(TILE, Tile(block_m, 64, 4, 3, unroll=steps, repeat=3), fused_sum))


def test_runs_of_blocks_cover_a_batch_that_does_not_divide_among_the_dies(gpu, device):
    case = with_rows(Layout(INT4, "w4a8", gpu.arch), [70, 1, 0, 33, 17], 128, 192, device)
    assert_right(case, MoEConfig(TILE, TILE))
