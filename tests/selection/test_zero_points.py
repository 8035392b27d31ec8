"""GPTQ, AWQ, AutoRound and zero points: their overrides, their size, and which kernels they get."""

import re

import pytest

from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.plans import write_model
from tests.helpers.selection import DENSE, MOE, layer, raced, select
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.parts import Experts
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.tools.catalog import CATALOG

each_dialect = pytest.mark.parametrize("dialect", ["gptq", "awq", "auto-round", "auto-round-awq", "int4-zp"])


def experts_of(dialect, **changes):
    """The scheme of each of the first four layers' experts, of which layer 0 has none."""
    blocks = describe_model({**CATALOG["k2"], "quantization_config": CONFIGS[dialect] | changes}).layers[1:4]
    return [part.scheme for block in blocks for part in block if isinstance(part, Experts)]


@each_dialect
@pytest.mark.parametrize("shape", [MOE, DENSE], ids=["experts", "dense"])
def test_hopper_keeps_vllms_kernel_and_amd_takes_ours(dialect, shape):
    assert select(layer(dialect, shape), "h200").chosen.backend == "stock"
    assert {select(layer(dialect, shape), gpu, True).chosen.name for gpu in ("mi300x", "mi355x")} == {"adaptive"}


@pytest.mark.parametrize(
    ("timed", "winner"), [("int4-zp-g64", "adaptive"), ("int4-zp-g128", "humming"), ("int4", "humming")]
)
def test_only_times_on_its_own_format_change_that(timed, winner):
    assert select(layer("awq"), "h200", profile=raced(timed, adaptive=(1, 1), humming=(9, 9))).chosen.name == winner


def test_what_vllm_cannot_read_is_ours_on_hopper_too():
    assert select(layer("gptq-zp"), "h200").chosen.name == "adaptive"


@pytest.mark.parametrize(
    ("dialect", "changes", "names"),
    [
        ("gptq", {"dynamic": {r"-:.*layers\.1\.": {}, r".*layers\.2\.": {"sym": False}}}, [None, "int4-zp-g128"]),
        (
            "gptq",
            {"dynamic": {r"+:model\.layers\.1\..*": {"bits": 8}, ".*": {"group_size": 32}}},
            ["int8", "int4-fp16-g32"],
        ),
        ("awq", {"modules_to_not_convert": ["gate", "layers.2.mlp"]}, ["int4-zp-g64", None]),
        ("awq", {"zero_point": False}, ["int4-fp16-g64"] * 2),
        ("auto-round", {"extra_config": {"model.layers.2.mlp.experts": {"bits": 16}}}, ["int4-fp16-g128", None]),
        ("auto-round", {"extra_config": {r".*layers\.1\..*": {"group_size": 64}}}, ["int4-fp16-g64", "int4-fp16-g128"]),
    ],
)
def test_overrides_give_each_layer_its_own_format(dialect, changes, names):
    assert [scheme and scheme.name for scheme in experts_of(dialect, **changes)[:2]] == names


@pytest.mark.parametrize(
    ("dialect", "changes", "cause"),
    [
        ("gptq", {"desc_act": True}, "desc_act=True"),
        ("gptq", {"bits": 8}, "bits=8"),
        ("awq", {"group_size": 256}, "group_size=256"),
        ("gptq", {"dynamic": {".*down_proj": {"bits": 8}}}, "mixed widths"),
        ("auto-round", {"extra_config": {"model.layers.1.mlp.experts.77.up_proj": {"bits": 2}}}, "mixed widths"),
    ],
)
def test_the_rest_goes_to_stock_with_the_reason(dialect, changes, cause):
    chosen = select(Layer(experts_of(dialect, **changes)[0], MOE)).chosen
    assert (chosen.backend, cause in chosen.reason) == ("stock", True), chosen


@pytest.mark.parametrize(("dialect", "growth"), [("gptq", None), ("int4-zp", None), ("awq", 4)])
def test_plan_gives_any_growth_above_3_percent(cli, tmp_path, dialect, growth):
    text = cli("plan", write_model(tmp_path, "k2", dialect), "--gpu=mi300x", "--gpus=8", as_json=False)
    found = re.search(r"Weights: .*, ([\d.]+)% more than", text)
    assert (found and round(float(found[1]))) == growth, text
