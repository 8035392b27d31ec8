"""The custom ops replay a recording, and give the bits that the layer's own Python gives."""

import pytest
import torch

from tests.helpers.kernels.cases import FUSED, TILE, MoECase
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, config_for
from vllm_kimi_plugin.kernels.launch.replay import recording_for
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel, linear
from vllm_kimi_plugin.kernels.moe import routing
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.shapes import MoEShape

SPLIT = TILE._replace(split_k=2)
# Two experts for each token, so that the order of an atomic sum changes no bit.
SHAPE = MoEShape(4, 2, 256, 256, expert_parallel=2)


def placed(tensor, where):
    """A copy, which is no allocation's start unless it is `new`."""
    if where == "strided":
        return tensor.new_empty(len(tensor), 2 * tensor.shape[1])[:, ::2].copy_(tensor)
    start = {"new": 0, "inside": 16, "misaligned": 1}[where]
    return tensor.new_empty(start + tensor.numel())[start:].view_as(tensor).copy_(tensor)


CALLS = [(1, "new"), (17, "inside"), (1, "misaligned"), (3, "new"), (3, "strided"), (4, "new"), (18, "new")]
"""Each with a layer of its own."""


def schedule(one_token, a_few, more):
    return (one_token, a_few, a_few, *[more] * (len(TOKEN_BUCKETS) - 3))


def test_a_replayed_moe_has_the_same_bits(gpu, device):
    layout = Layout(NVFP4, "w4a8", gpu.arch)
    kernel = MoEKernel(
        layout, SHAPE.activation, schedule(MoEConfig(SPLIT, TILE, unsorted=True), MoEConfig(TILE, SPLIT), FUSED)
    )
    for seed, (tokens, where) in enumerate(CALLS):
        case = MoECase.random(layout, SHAPE, tokens, device, seed=seed)
        packed, tensors = case.packed(), (torch.full_like(case.x, torch.nan), case.x, case.weights, case.ids)
        out, x, weights, ids = (placed(tensor, where) for tensor in tensors)
        kernel(out, x, *packed, weights, ids, case.expert_map)
        assert out.any()
        assert torch.equal(out, case.run(config_for(kernel.schedule, tokens), packed)), (tokens, where)
    assert recording_for.cache_info().misses == 3


def test_a_replayed_linear_layer_has_the_same_bits(gpu, device):
    layout = Layout(NVFP4, "w4a8", gpu.arch)
    kernel = LinearKernel(layout, SHAPE.hidden, schedule(SPLIT, SPLIT, TILE))
    for seed, (tokens, where) in enumerate(CALLS):
        case = MoECase.random(layout, SHAPE, tokens, device, seed=seed)
        weight, expected = pack(case.w2[:1], layout), torch.empty_like(case.x)
        linear(expected, case.x, weight, layout, config_for(kernel.schedule, tokens))
        assert torch.equal(kernel(placed(case.x, where), weight), expected), (tokens, where)
    assert recording_for.cache_info().misses == 3


@pytest.mark.parametrize(
    ("backend", "config"),
    [
        ("w4a16", MoEConfig(SPLIT, TILE, unsorted=True)),
        ("w4a16", MoEConfig(TILE, TILE._replace(block_n=64, unroll=2, repeat=2))),
        ("w4a8", MoEConfig(TILE, TILE._replace(unroll=2))),
    ],
    ids=["unsorted", "wide", "spans"],
)
def test_one_recording_serves_a_whole_bucket(gpu, device, monkeypatch, backend, config):
    monkeypatch.setattr(routing, "_ONE_PROGRAM_SLOTS", 4)
    layout = Layout(NVFP4, backend, gpu.arch)
    kernel = MoEKernel(layout, SHAPE.activation, (config,) * len(TOKEN_BUCKETS))
    for tokens in (3, 4):
        case = MoECase.random(layout, SHAPE, tokens, device, seed=tokens)
        packed, out = case.packed(), torch.full_like(case.x, torch.nan)
        kernel(out, case.x, *packed, case.weights, case.ids, case.expert_map)
        assert torch.equal(out, case.run(config, packed)), tokens
    assert recording_for.cache_info().misses == 1
