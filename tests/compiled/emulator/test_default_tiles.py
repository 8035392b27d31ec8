"""The start-up self-check on the machine code, with the tiles that real layers get."""

from itertools import product

import pytest
import torch

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES, usual_gpu
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, config_for
from vllm_kimi_plugin.kernels.layout import BACKENDS, Layout
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS, formats_of
from vllm_kimi_plugin.tuning.defaults import default_schedule

pytestmark = pytest.mark.usefixtures("emulator")
DTYPE, LARGEST_ERROR = torch.bfloat16, 0.006


def each(cases):
    return pytest.mark.parametrize(("gpu", "model", "name", "backend", "tokens"), cases, indirect=["gpu"])


def check(gpu, model, name, backend, tokens, is_real=False):
    layout, shape = Layout(FORMATS[name], backend, gpu.arch), WORKLOADS[model]
    config = config_for(default_schedule(gpu, layout, DTYPE, shape), tokens)
    # A tile splits K by that K's own factors, and so needs all of it.
    if isinstance(shape, MoEShape):
        shape = shape._replace(experts=16, hidden=shape.hidden if is_real or config.gate_up.split_k > 1 else 1024)
        # Without a split of K, the unsorted down GEMM is compiled for its number of experts.
        keeps_top_k = is_real or (config.unsorted and config.down.split_k == 1)
        shape = shape if keeps_top_k else shape._replace(top_k=3)
    elif not is_real:
        shape = LinearShape(512, shape.inputs if config.split_k > 1 else 1024)
    assert check_layer(layout, shape, [config], DTYPE, "cpu") < LARGEST_ERROR


@each(
    [
        ("gfx942", "v4-tp8", "nvfp4", "w4a8", 1),
        ("gfx942", "k2-tp8", "int4", "w4a8", 8192),
        ("gfx950", "v4-tp8", "mxfp4", "w4a8", 8192),
        ("gfx942", "k2-mlp-gate-up-tp8", "nvfp4", "w4a16", 1),
    ]
)
def test_at_a_smaller_size(gpu, model, name, backend, tokens):
    check(gpu, model, name, backend, tokens)


def kinds_of_tile(config, shape):
    """What picks a GEMM's kernel and its layout in registers, for each GEMM of a layer."""
    if isinstance(shape, LinearShape):
        tiles = {"dense": config}
    else:
        down = config.fused_sum, config.down.holds(shape.down.padded[1])
        tiles = {("gate/up", config.unsorted): config.gate_up, ("down", config.unsorted, *down): config.down}
    return {(gemm, tile.block_m, tile.block_n, tile.num_warps) for gemm, tile in tiles.items()}


def every_kind_of_tile():
    """Layers that between them have every kind of default tile, for each architecture, format and reader."""
    seen = set()
    for arch, name, backend in product(("gfx942", "gfx950"), FORMATS, BACKENDS):
        gpu = usual_gpu(ARCHITECTURES[arch])
        # A tile that several models share runs on one that is published in the format.
        for model in sorted(WORKLOADS, key=lambda model: name not in formats_of(model)):
            schedule = default_schedule(gpu, Layout(FORMATS[name], backend, gpu.arch), DTYPE, WORKLOADS[model])
            for tokens, config in zip(TOKEN_BUCKETS, schedule, strict=True):
                kinds = {(arch, name, backend, *kind) for kind in kinds_of_tile(config, WORKLOADS[model])}
                if kinds - seen:
                    seen |= kinds
                    yield arch, model, name, backend, tokens


@pytest.mark.slow
@each(list(every_kind_of_tile()))
def test_every_kind_of_tile(gpu, model, name, backend, tokens):
    check(gpu, model, name, backend, tokens)


@pytest.mark.slow
@each([("gfx942", "k2-tp8", "int4", *case) for case in (("w4a16", 1), ("w4a16", 64), ("w4a8", 8192))])
def test_at_the_real_size(gpu, model, name, backend, tokens):
    check(gpu, model, name, backend, tokens, is_real=True)
