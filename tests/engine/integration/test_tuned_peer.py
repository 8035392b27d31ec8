"""On AMD, `bench` also times vLLM's INT4 Triton kernel with the tiles that vLLM has tuned for another GPU."""

from unittest import mock

import pytest
import torch

from vllm_kimi_plugin.formats import INT4, INT4_ZP, MXFP4
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.timing.problem import Batch, Problem

K2 = WORKLOADS["k2-tp8"]


@pytest.fixture
def peers(dry_run, monkeypatch):
    """By name, a problem's baselines on an AMD GPU. In place of a result, each gives the tile that vLLM chooses."""
    from vllm_kimi_plugin.integration.measure import stock_peers
    from vllm_kimi_plugin.tools.analysis.stock_int4 import stock_tiles
    from vllm_kimi_plugin.tools.bench import other_peers

    def tiles(batch):
        if not len(batch.x):
            raise ValueError("no tokens")
        return stock_tiles("mi300x", K2, len(batch.x))

    def peers(problem):
        with mock.patch.object(other_peers.current_platform, "is_rocm", return_value=True):
            return {one.name: one for one in other_peers.every_peer(problem)}

    monkeypatch.setattr(stock_peers, "_load", lambda *_: tiles)
    return peers


def batch(tokens):
    return Batch(torch.empty(tokens, 0), None, None)


def test_it_gets_the_tuned_tiles_and_leaves_the_others_theirs(peers):
    from vllm_kimi_plugin.tools.analysis.stock_int4 import stock_tiles

    found, own = peers(Problem(INT4, K2, "cpu")), stock_tiles("mi300x", K2, 64)
    tuned, plain = found["triton-tuned"].load(), found["triton"].load()
    for tokens in (1, 64, 100, 8192):
        assert tuned(batch(tokens)) == stock_tiles("mi355x", K2, tokens)
    with pytest.raises(ValueError, match="no tokens"):
        tuned(batch(0))
    assert plain(batch(64)) == own != tuned(batch(64))


@pytest.mark.parametrize(("number_format", "workload"), [(MXFP4, "k2-tp8"), (INT4, "k2-ep8")])
def test_it_is_left_out_where_vllm_has_no_tiles(peers, number_format, workload):
    assert "triton-tuned" not in peers(Problem(number_format, WORKLOADS[workload], "cpu"))


def test_weights_with_zero_points_are_handed_over_as_awq_stores_them(dry_run):
    from vllm_kimi_plugin.integration.measure import stock_peers

    problem = Problem(INT4_ZP[64], LinearShape(32, 128), "cpu")
    [weight], dialect = problem.weights, stock_peers.usual_layer(problem).scheme
    assert read_weight(dialect, stock_peers._tensors(weight, dialect), [32]).dequantize().equal(weight.dequantize())
