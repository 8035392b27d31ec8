"""The start-up self-check on the machine code, with the tiles that real layers get."""

from itertools import cycle, product

import pytest
import torch

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.kernels.config import config_for
from vllm_kimi_plugin.kernels.layout import BACKENDS, Layout
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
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


def in_turns():
    """Every model, reader and kind of tile. The formats and the architectures take turns."""
    models, tokens = ("k2-tp8", "k3-tp8", "v4-tp8", "k2-mlp-down-tp8"), (1, 16, 512, 1024, 8192)
    turns = enumerate(zip(cycle(FORMATS), product(models, BACKENDS, tokens)))
    # Each model starts with the other architecture, so that both get every reader and token count.
    return [
        (("gfx942", "gfx950")[(turn + models.index(model)) % 2], model, name, *rest)
        for turn, (name, (model, *rest)) in turns
    ]


@pytest.mark.slow
@each(in_turns())
def test_every_kind_of_tile(gpu, model, name, backend, tokens):
    check(gpu, model, name, backend, tokens)


@pytest.mark.slow
@each([("gfx942", "k2-tp8", "int4", *case) for case in (("w4a16", 1), ("w4a16", 64), ("w4a8", 8192))])
def test_at_the_real_size(gpu, model, name, backend, tokens):
    check(gpu, model, name, backend, tokens, is_real=True)
