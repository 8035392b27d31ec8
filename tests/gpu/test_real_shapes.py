from dataclasses import replace

import pytest
import torch

from tests.helpers.cases.long_sums import test_long_sums_keep_their_precision  # noqa: F401
from tests.helpers.kernels.cases import MoECase, each_backend, each_format
from vllm_kimi_plugin.formats import FORMATS, INT4_FP16, INT4_ZP, MXFP4, NVFP4
from vllm_kimi_plugin.kernels.config import config_for
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.selfcheck.layers import check_linear
from vllm_kimi_plugin.tools.analysis.released import tolerance
from vllm_kimi_plugin.tools.bench.workloads import LINEAR_WORKLOADS, MOE_WORKLOADS, formats_of
from vllm_kimi_plugin.tuning.defaults import default_schedule

DTYPE = torch.bfloat16


def check_layer(gpu, device, layout, shape, token_counts):
    case = MoECase.random(layout, shape, max(token_counts), device)
    packed, schedule = case.packed(), default_schedule(gpu, layout, DTYPE, shape)
    for tokens in sorted(token_counts, reverse=True):
        case.x, case.weights, case.ids = case.x[:tokens], case.weights[:tokens], case.ids[:tokens]
        result = case.run(config_for(schedule, tokens), packed)
        assert relative_error(result, case.expected()) < tolerance(layout, DTYPE, is_moe=True), tokens
        if tokens > 64:
            assert relative_error(result, case.expected(exact=True)) < 0.075, tokens


@pytest.mark.parametrize(("model", "name"), [(model, name) for model in MOE_WORKLOADS for name in formats_of(model)])
def test_w4a8_experts(gpu, device, model, name):
    check_layer(gpu, device, Layout(FORMATS[name], "w4a8", gpu.arch), MOE_WORKLOADS[model], (1, 17, 255, 4099))


@pytest.mark.parametrize(("model", "name"), [(model, name) for model in MOE_WORKLOADS for name in formats_of(model)])
def test_adaptive_experts_at_decode_and_on_either_side_of_the_switch(gpu, device, model, name):
    layout, shape = Layout(FORMATS[name], "adaptive", gpu.arch), MOE_WORKLOADS[model]
    kernel = MoEKernel(layout, shape.activation, default_schedule(gpu, layout, DTYPE, shape))
    case = MoECase.random(layout, shape, kernel.exact_tokens + 1, device)
    packed = case.packed()
    for tokens in (1, 17, kernel.exact_tokens, kernel.exact_tokens + 1):
        x, *routes = (tensor[:tokens] for tensor in (case.x, case.weights, case.ids))
        out, reference = torch.full_like(x, torch.nan), kernel.reference_for(tokens)
        kernel(out, x, *packed, *routes, case.expert_map)
        expected = reference.moe(x, case.w13, case.w2, *routes, case.expert_map, shape.activation)
        assert relative_error(out, expected) < tolerance(layout.reader(reference.fp8), DTYPE, is_moe=True), tokens


@each_format
@pytest.mark.parametrize(("backend", "portable"), [("w4a16", False), ("w4a8", True)])
def test_other_variants(gpu, device, number_format, backend, portable):
    check_layer(gpu, device, Layout(number_format, backend, gpu.arch, portable), MOE_WORKLOADS["v4-tp8"], (1, 1025))


@each_backend
@pytest.mark.parametrize("number_format", [*INT4_ZP.values(), *INT4_FP16.values()], ids=str)
def test_zero_points_and_float16_scales(gpu, device, number_format, backend):
    layout, dense = Layout(number_format, backend, gpu.arch), LINEAR_WORKLOADS["k2-mlp-down-tp8"]
    check_layer(gpu, device, layout, MOE_WORKLOADS["k2-tp8"], (1, 17, 255, 4099))
    error = check_linear(layout, dense, default_schedule(gpu, layout, DTYPE, dense), DTYPE, device)
    assert error < tolerance(layout, DTYPE, is_moe=False)


@each_backend
@pytest.mark.parametrize("model", LINEAR_WORKLOADS)
def test_dense_layers(gpu, device, backend, model):
    layout, shape = Layout(NVFP4, backend, gpu.arch), LINEAR_WORKLOADS[model]
    error = check_linear(layout, shape, default_schedule(gpu, layout, DTYPE, shape), DTYPE, device)
    assert error < tolerance(layout, DTYPE, is_moe=False)


@pytest.mark.parametrize("tokens", [4, 48, 1024])
def test_graph_replay_with_new_routes(gpu, device, tokens):
    layout, shape = Layout(MXFP4, "adaptive", gpu.arch), MOE_WORKLOADS["v4-tp8"]
    case = MoECase.random(layout, shape, tokens, device)
    kernel = MoEKernel(layout, shape.activation, default_schedule(gpu, layout, DTYPE, shape))
    packed, out, graph = case.packed(), torch.empty_like(case.x), torch.cuda.CUDAGraph()
    case.ids.fill_(0)
    kernel(out, case.x, *packed, case.weights, case.ids)
    with torch.cuda.graph(graph):
        kernel(out, case.x, *packed, case.weights, case.ids)

    generator = torch.Generator(device).manual_seed(1)
    for experts in (shape.experts, 8):
        case.ids.random_(-1, experts, generator=generator)
        # Weights that a replay must not need.
        for weight in packed:
            weight.row_scales[experts:] = torch.nan
        graph.replay()
        reader = layout.reader(kernel.reference_for(tokens).fp8)
        assert relative_error(out, replace(case, layout=reader).expected()) < tolerance(reader, DTYPE, is_moe=True)


def test_the_repeatable_schedule_gives_a_token_the_same_bits_in_any_batch(gpu, device):
    layout, shape = Layout(MXFP4, "w4a8", gpu.arch), MOE_WORKLOADS["v4-tp8"]
    case = MoECase.random(layout, shape, 2000, device)
    schedule, packed = default_schedule(gpu, layout, DTYPE, shape, repeatable=True), case.packed()
    in_batch = case.run(config_for(schedule, 2000), packed)
    case.x, case.weights, case.ids = case.x[-1:], case.weights[-1:], case.ids[-1:]
    assert torch.equal(case.run(config_for(schedule, 1), packed), in_batch[-1:])
