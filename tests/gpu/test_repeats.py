"""A race shows only now and then, so each layer runs many times and must give the same bits."""

from itertools import pairwise

import pytest
import torch

from tests.helpers.kernels.cases import MoECase, each_backend, each_format, reference_for
from vllm_kimi_plugin.formats import INT4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.kernels.config import config_for
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.tools.analysis.released import tolerance
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule

DTYPE = torch.bfloat16
REPEATS = 1000
PREFILL_TOKENS = 8192
# A quarter of the tokens and of the experts runs the same kernels on blocks as full, and still fills the GPU.
SHARE = 4


def assert_repeats(run, expected, allowed):
    first = run()
    assert relative_error(first, expected) < allowed
    # Counted on the GPU, so that the launches follow each other as closely as a server's.
    changed = sum((run().view(torch.int16) != first.view(torch.int16)).any() for _ in range(REPEATS))
    assert changed.item() == 0, f"{changed.item()} of {REPEATS} runs gave other bits"


@each_format
@each_backend
@pytest.mark.parametrize("model", ["k2-tp8"])
def test_experts_repeat_their_bits(gpu, device, number_format, backend, model):
    layout, shape = Layout(number_format, backend, gpu.arch), WORKLOADS[model]
    # The fused sum adds in whatever order the experts finish.
    config = config_for(default_schedule(gpu, layout, DTYPE, shape), PREFILL_TOKENS)._replace(fused_sum=False)
    case = MoECase.random(layout, shape._replace(experts=shape.experts // SHARE), PREFILL_TOKENS // SHARE, device)
    packed = case.packed()
    assert_repeats(lambda: case.run(config, packed), case.expected(), tolerance(layout, DTYPE, is_moe=True))


@each_format
@each_backend
def test_a_dense_layer_repeats_its_bits(gpu, device, number_format, backend):
    layout, shape = Layout(number_format, backend, gpu.arch), WORKLOADS["k2-mlp-gate-up-tp8"]
    tile = config_for(default_schedule(gpu, layout, DTYPE, shape), PREFILL_TOKENS)
    generator = torch.Generator(device).manual_seed(0)
    weight = random_weight(number_format, shape, DTYPE, generator)
    packed = pack(weight[None], layout)
    x = torch.randn(PREFILL_TOKENS // SHARE, shape.inputs, device=device, generator=generator).to(DTYPE)

    def run():
        out = x.new_full((len(x), shape.outputs), torch.nan)
        linear(out, x, packed, layout, tile)
        return out

    assert_repeats(run, reference_for(layout).linear(x, weight), tolerance(layout, DTYPE, is_moe=False))


@pytest.mark.parametrize("tokens", [1, 48])
@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graph"])
def test_layers_that_overlap_give_the_bits_of_layers_that_wait(gpu, device, tokens, graphed):
    """Each layer reads the result of the one before, and reuses its scratch."""
    layout, shape = Layout(INT4, "adaptive", gpu.arch), WORKLOADS["k2-tp8"]._replace(experts=64)
    kernel = MoEKernel(layout, shape.activation, default_schedule(gpu, layout, DTYPE, shape))
    case = MoECase.random(layout, shape, tokens, device)
    packed, states = case.packed(), [case.x / 8, *torch.empty(4, *case.x.shape, dtype=DTYPE, device=device)]

    def run(between=lambda: None):
        for x, out in pairwise(states):
            kernel(out, x, *packed, case.weights, case.ids)
            between()

    run(torch.cuda.synchronize)
    expected, graph = states[-1].clone(), torch.cuda.CUDAGraph()
    assert expected.isfinite().all()
    if graphed:
        with torch.cuda.graph(graph):
            run()

    def again():
        for state in states[1:]:
            state.fill_(torch.nan)
        (graph.replay if graphed else run)()
        return states[-1].clone()

    assert_repeats(again, expected, 1e-9)
