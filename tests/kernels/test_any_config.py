"""Any config that a profile may hold gives the right result in every row."""

import random

import pytest
import torch

from tests.helpers.kernels import float64
from tests.helpers.kernels.cases import MoECase
from vllm_kimi_plugin.formats import FORMATS, INT4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.hardware import ARCHITECTURES, GFX942
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.kernels.layout import BACKENDS, Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.moe.layer import moe
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.tuning.profile import suits

FIELDS = {
    "block_m": (16, 16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 128, 256, 512),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 5),
    "unroll": (1, 1, 2, 3, 4, 5),
    "split_k": (1, 1, 2, 3, 4, 5),
    "repeat": (1, 1, 2, 3),
    "max_registers": (None, 128),
    "ring": (0, 0, 1, 2, 3, 6),
    "heights": (1, 2, 3, 4),
    "stream": (False, True),
}
WIDTHS = (96, 128, 256, 384, 512, 640)


QUICK_EXPERTS = 16


def seeds(quick, in_all):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(in_all)]


def any_layout(pick):
    number_format, arch = pick.choice([*FORMATS.values()]), pick.choice([*ARCHITECTURES.values()])
    return Layout(number_format, pick.choice(BACKENDS), arch, portable=pick.random() < 0.2)


def any_tile(pick, matrix):
    while not suits(tile := Tile(**{name: pick.choice(values) for name, values in FIELDS.items()}), matrix, 1):
        pass
    return tile


def any_config(pick, shape, tokens):
    unsorted = tokens <= 4 and pick.random() < 0.7
    while True:
        config = MoEConfig(any_tile(pick, shape.gate_up), any_tile(pick, shape.down), pick.random() < 0.5, unsorted)
        if suits(config, shape, tokens):
            return config


def with_signs(weight):
    if weight.format == INT4:
        weight.scales.view(-1)[::3] *= -1
    return weight


def assert_moe_is_right(case, config):
    out, routes = torch.full_like(case.x, torch.nan), (case.weights, case.ids, case.expert_map)
    moe(out, case.x, *case.packed(), *routes, case.activation, case.layout, config)
    expected = float64.moe(case, case.layout.is_fp8)
    used = expected.any(1)
    assert not out[~used].any(), config
    # A hidden value near a tie may round to the other FP8 number.
    assert max(map(relative_error, out[used], expected[used])) < (0.03 if case.layout.is_fp8 else 0.01), config


def test_the_draws_cover_every_field():
    assert tuple(FIELDS) == Tile._fields
    assert MoEConfig._fields == ("gate_up", "down", "fused_sum", "unsorted")


@pytest.mark.parametrize("seed", seeds(QUICK_EXPERTS, 300))
def test_experts(seed):
    pick = random.Random(seed)
    ranks, tokens = pick.choice([1, 1, 2]), pick.choice([1, 3, 17, 40, 70])
    shape = MoEShape(2 * ranks, pick.randint(1, 2), pick.choice(WIDTHS[:4]), pick.choice(WIDTHS), expert_parallel=ranks)
    dtype = pick.choice([torch.bfloat16, torch.float16, torch.float32])
    layout = any_layout(pick)
    # The interpreter takes ten times as long over the portable variant, which differs only in how it reads a step.
    if layout.portable:
        shape = shape._replace(hidden=min(shape.hidden, 128 if seed < QUICK_EXPERTS else 256))
    case = MoECase.random(layout, shape, tokens, "cpu", dtype, seed)
    case.w13, case.w2 = with_signs(case.w13), with_signs(case.w2)
    assert_moe_is_right(case, any_config(pick, shape, tokens))


@pytest.mark.parametrize("seed", seeds(12, 150))
def test_a_dense_layer(seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    layout, shape = any_layout(pick), LinearShape(pick.choice(WIDTHS), pick.choice(WIDTHS))
    dtype, tile = pick.choice([torch.bfloat16, torch.float16, torch.float32]), any_tile(pick, shape)
    weight = with_signs(random_weight(layout.format, shape, dtype, generator))
    x = torch.randn(pick.choice([1, 17, 70]), shape.inputs, generator=generator).to(dtype)
    out = x.new_full((len(x), shape.outputs), torch.nan)
    linear(out, x, pack(weight[None], layout), layout, tile)
    assert max(map(relative_error, out, float64.linear(x, weight, layout.is_fp8))) < 0.005, tile


@pytest.mark.parametrize("intermediate", [128, 640], ids=["short-k", "long-k"])
def test_a_down_tile_that_is_taller_than_the_routings_block_adds_each_row_once(intermediate):
    case = MoECase.random(Layout(INT4, "w4a8", GFX942), MoEShape(1, 1, 128, intermediate), 40, "cpu")
    assert_moe_is_right(case, MoEConfig(Tile(16, 256, 4, 1), Tile(64, 128, 4, 1, heights=2), fused_sum=True))
