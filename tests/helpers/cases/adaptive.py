"""One packed copy of the weights, read exactly up to the switch and as FP8 above it."""

import torch

from tests.helpers.kernels.cases import PLAIN, TILE, MoECase, each_format
from vllm_kimi_plugin.formats import INT4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.schedule import AdaptiveSchedule
from vllm_kimi_plugin.kernels.shapes import MoEShape

SWITCH = 5
"""Inside a bucket, whose batches then differ in their reader."""
SHAPE = MoEShape(2, 1, 128, 128)


def switching(config):
    return AdaptiveSchedule(*[(config,) * len(TOKEN_BUCKETS)] * 2, SWITCH)


def assert_read(result, tokens, expected_with, arch):
    """It matches the reference of its own reader, and not that of the other."""
    exact, fp8 = (relative_error(result, expected_with(Reference(fp8, arch.fnuz))) for fp8 in (False, True))
    own, other = (exact, fp8) if tokens <= SWITCH else (fp8, exact)
    # Hopper's own sums tip a few hidden values to the next FP8 number.
    assert own < (0.018 if result.is_cuda and tokens > SWITCH else 0.005)
    assert other > 0.02


@each_format
def test_experts_on_either_side_of_the_switch(gpu, device, number_format):
    layout = Layout(number_format, "adaptive", gpu.arch)
    kernel, case = MoEKernel(layout, SHAPE.activation, switching(PLAIN)), MoECase.random(layout, SHAPE, 6, device)
    packed = case.packed()
    for tokens in (SWITCH, SWITCH + 1):
        x, *routes = (tensor[:tokens] for tensor in (case.x, case.weights, case.ids))
        out = torch.full_like(x, torch.nan)
        kernel(out, x, *packed, *routes)
        layer = x, case.w13, case.w2, *routes, None, SHAPE.activation
        assert_read(out, tokens, lambda reference, layer=layer: reference.moe(*layer), gpu.arch)


@each_format
def test_a_dense_layer_on_either_side_of_the_switch(gpu, device, number_format):
    generator = torch.Generator(device).manual_seed(0)
    weight = random_weight(number_format, (128, 128), torch.bfloat16, generator)
    kernel = LinearKernel(Layout(number_format, "adaptive", gpu.arch), 128, switching(TILE))
    packed = kernel.pack(weight[None])
    for tokens in (SWITCH, SWITCH + 1):
        x = torch.randn(tokens, 128, generator=generator, device=device).bfloat16()
        assert_read(kernel(x, packed), tokens, lambda reference, x=x: reference.linear(x, weight), gpu.arch)


def test_batches_switch_by_the_tokens_that_all_ranks_sent(gpu, device):
    layout = Layout(INT4, "adaptive", gpu.arch)
    kernel, case = MoEKernel(layout, SHAPE.activation, switching(PLAIN)), MoECase.random(layout, SHAPE, 4, device)
    ids, x = torch.tensor([[0], [0], [1], [1]], device=device), case.x.view(2, 2, 128)
    layer = case.x, case.w13, case.w2, torch.ones_like(case.weights), ids, None, SHAPE.activation
    for tokens in (SWITCH, SWITCH + 1):
        out = torch.full_like(x, torch.nan)
        kernel.batched(out, x, *case.packed(), ids.new_tensor([2, 2]), tokens, 1)
        assert_read(out.view(4, 128), tokens, lambda reference: reference.moe(*layer), gpu.arch)
