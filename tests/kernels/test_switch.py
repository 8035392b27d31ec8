"""Where `adaptive` changes its reader, and when its weights forbid that."""

import pytest
import torch

from tests.helpers.kernels.cases import each_format, ones, reference_for
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.scales import raised_groups
from vllm_kimi_plugin.kernels.schedule import launch_choice
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.tools.bench.workloads import EVERY_LAYER
from vllm_kimi_plugin.tuning.defaults import default_schedule

DTYPE, DENSE = torch.bfloat16, LinearShape(128, 128)


def dense_kernel(gpu, layout, repeatable=False):
    return LinearKernel(layout, DENSE.outputs, default_schedule(gpu, layout, DTYPE, DENSE, repeatable))


@pytest.mark.parametrize(
    ("workload", "number_format", "last_exact"),
    [
        ("k2-tp8", INT4, 1536),
        ("k2-ep8", INT4, 1536),
        ("k2-tp8", NVFP4, 768),
        ("k3-tp8", MXFP4, 896),
        ("v4-tp8", MXFP4, 682),
        ("k2-mlp-down-tp8", INT4, 32),
        ("k2-mlp-down-tp8", NVFP4, 16),
    ],
)
def test_an_expert_gets_32_rows_exactly_or_16_in_fp4(gpu, workload, number_format, last_exact):
    layout = Layout(number_format, "adaptive", gpu.arch)
    schedule = default_schedule(gpu, layout, DTYPE, EVERY_LAYER[workload])
    readers = [launch_choice(layout, schedule, tokens)[0].backend for tokens in (1, last_exact, last_exact + 1, 16384)]
    assert readers == ["w4a16", "w4a16", "w4a8", "w4a8"]


@each_format
def test_all_three_backends_pack_the_same_bytes(gpu, number_format):
    weight = random_weight(number_format, (2, 128, 256), DTYPE, torch.Generator().manual_seed(0))
    adaptive, *others = (pack(weight, Layout(number_format, one, gpu.arch)) for one in ("adaptive", "w4a16", "w4a8"))
    assert all(all(map(torch.equal, adaptive, other)) for other in others)


def test_a_repeatable_schedule_gives_a_token_the_same_bits_in_every_batch(gpu):
    generator = torch.Generator().manual_seed(0)
    kernel = dense_kernel(gpu, Layout(NVFP4, "adaptive", gpu.arch), repeatable=True)
    packed = kernel.pack(random_weight(NVFP4, (1, *DENSE), DTYPE, generator))
    x = torch.randn(40, 128, generator=generator).to(DTYPE)
    assert torch.equal(kernel(x, packed)[:1], kernel(x[:1], packed))


def test_one_graph_serves_both_sides_of_the_switch():
    gpu, generator = NAMED_GPUS["h100"], torch.Generator().manual_seed(0)
    kernel = dense_kernel(gpu, Layout(NVFP4, "adaptive", gpu.arch))
    weight = random_weight(NVFP4, DENSE, DTYPE, generator)
    packed = kernel.pack(weight[None])
    compiled = torch.compile(lambda x: kernel(x, packed), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((17, "default"), (16, "fail_on_recompile")):
        x = torch.randn(tokens, 128, generator=generator).to(DTYPE)
        with torch.compiler.set_stance(stance):
            assert relative_error(compiled(x), Reference(fp8=tokens > 16).linear(x, weight)) < 0.003


def with_a_small_group(number_format, exponent):
    """One group of the first row is 2^-exponent of the others."""
    weight = ones(number_format, (1, *DENSE), "cpu")
    if number_format == MXFP4:
        weight.scales[0, 0, 1] -= exponent
    else:
        weight.scales[:] = 256.0
        weight.scales[0, 0, 1] = 256.0 / 2**exponent
    return weight


@each_format
@pytest.mark.parametrize("exponent", range(8, 15))
def test_a_group_counts_as_raised_when_the_fp8_reader_changes_it(gpu, number_format, exponent):
    layout, weight = Layout(number_format, "adaptive", gpu.arch), with_a_small_group(number_format, exponent)
    read = dense_kernel(gpu, layout)(torch.eye(128, dtype=DTYPE)[16:64], pack(weight, layout))
    is_changed = not torch.equal(read.T.float(), weight.dequantize()[0, :, 16:64])
    assert raised_groups(weight, layout) == is_changed
    assert is_changed == (exponent == 14 and not layout.keeps_fp4) or 8 < exponent < 14


def test_zeros_and_dead_rows_do_not_count_as_raised(gpu):
    layout, weight = Layout(INT4, "adaptive", gpu.arch), with_a_small_group(INT4, 14)
    weight.scales[0, 1, 2] = 0
    assert raised_groups(weight, layout) == 1
    weight.scales[0, 0] *= 2.0**-20
    assert raised_groups(weight, layout) == 0


@each_format
def test_w4a8_rounds_a_small_group_again_and_so_keeps_it_nearer(gpu, number_format):
    layout, weight = Layout(number_format, "w4a8", gpu.arch), with_a_small_group(number_format, 14)
    x = torch.eye(128, dtype=DTYPE)[16:64]
    read = dense_kernel(gpu, layout)(x, pack(weight, layout))
    assert torch.equal(read, reference_for(layout).linear(x, weight[0]))
    exact = weight.dequantize()[0, :, 16:64]
    assert ((read.T.float() - exact).abs() <= exact).all()
