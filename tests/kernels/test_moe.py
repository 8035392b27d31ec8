import random

import pytest
import torch

from tests.helpers.kernels.cases import (
    FUSED,
    PLAIN,
    SITU,
    TILE,
    MoECase,
    each_activation,
    each_backend,
    each_format,
)
from vllm_kimi_plugin.formats import FORMATS, INT4, NVFP4
from vllm_kimi_plugin.hardware import ARCHITECTURES, SM90
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import BACKENDS, Layout
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape

SHAPE = MoEShape(experts=2, top_k=2, hidden=256, intermediate=128)
# Each expert's output is rounded to bfloat16 before the sum, and in the reference only after it.
BFLOAT16 = 4e-3


@each_format
@each_activation
def test_w4a8_equals_the_reference_and_is_near_exact_arithmetic(gpu, number_format, activation):
    case = MoECase.random(Layout(number_format, "w4a8", gpu.arch), SHAPE._replace(activation=activation), 13, "cpu")
    result = case.run()
    assert relative_error(result, case.expected()) < BFLOAT16
    assert 0.02 < relative_error(result, case.expected(exact=True)) < 0.075


@each_format
def test_w4a16_is_exact_in_float32(gpu, number_format):
    layout = Layout(number_format, "w4a16", gpu.arch)
    case = MoECase.random(layout, SHAPE._replace(activation=SITU), 5, "cpu", torch.float32)
    assert relative_error(case.run(), case.expected(exact=True)) < 2e-6


@each_format
@each_backend
def test_portable_variant_gives_the_same_result(gpu, number_format, backend):
    shape = MoEShape(1, 1, 128, 128)
    fast, portable = (
        MoECase.random(Layout(number_format, backend, gpu.arch, portable), shape, 3, "cpu", torch.float16).run()
        for portable in (False, True)
    )
    assert relative_error(portable, fast) < 1e-4


@pytest.mark.parametrize(
    "config",
    [
        FUSED,
        MoEConfig(TILE._replace(split_k=2), TILE._replace(split_k=2, block_n=64)),
        MoEConfig(Tile(64, 256, 4, 2, unroll=2), Tile(16, 128, 4, 2, unroll=2, repeat=2), fused_sum=True),
        MoEConfig(Tile(32, 128, 4, 2), Tile(128, 128, 8, 2, repeat=2)),
    ],
    ids=["fused", "split", "short-k", "tall"],
)
def test_every_kind_of_config(gpu, config):
    case = MoECase.random(Layout(NVFP4, "w4a8", gpu.arch), MoEShape(2, 1, 256, 256, SITU), 37, "cpu")
    assert relative_error(case.run(config), case.expected()) < BFLOAT16


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(seed):
    pick = random.Random(seed)
    layout = Layout(pick.choice([*FORMATS.values()]), pick.choice(BACKENDS), pick.choice([*ARCHITECTURES.values()]))
    width, hidden = (layout.format.group_size * pick.randint(1, 9) for _ in range(2))
    shape = MoEShape(4, pick.randint(1, 3), hidden, width, expert_parallel=pick.choice([1, 2]))
    case = MoECase.random(layout, shape, pick.randint(1, 20), "cpu", seed=seed)
    assert relative_error(case.run(pick.choice([PLAIN, FUSED])), case.expected()) < BFLOAT16


def test_mismatched_weights_are_refused():
    case = MoECase.random(Layout(INT4, "w4a8", SM90), SHAPE, 1, "cpu")
    case.x = case.x[:, :128]
    with pytest.raises(ValueError, match="do not take 128 columns"):
        case.run()


def test_a_tile_that_does_not_divide_is_refused():
    case = MoECase.random(Layout(INT4, "w4a8", SM90), SHAPE, 1, "cpu")
    with pytest.raises(ValueError, match="does not divide"):
        case.run(MoEConfig(TILE._replace(split_k=3), TILE))
