"""INT4 in groups of 64 and 128, which vLLM's kernels for groups of 32 say nothing about."""

import re
from dataclasses import replace

import pytest

from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.plans import write_model
from tests.helpers.selection import MOE, deployment, layer, raced, select
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.compressed_tensors import classify
from vllm_kimi_plugin.selection.backend import unmeasured_choice
from vllm_kimi_plugin.selection.request import Layer


@pytest.mark.parametrize(("dialect", "winner"), [("int4", "adaptive"), ("int4-g64", "humming-fp8")])
def test_times_on_groups_of_32_decide_only_for_those(dialect, winner):
    profile = raced("int4", adaptive=(1, 1), humming_fp8=(9, 9))
    assert select(layer(dialect), "h200", profile=profile).chosen.name == winner
    assert bool(unmeasured_choice(layer(dialect), deployment("h200"))) == (dialect == "int4")


def test_flydsl_is_never_given_them():
    with pytest.raises(PluginError, match="groups of 32 only"):
        select(layer("int4-g128", user_choice="--moe-backend=flydsl", user_kernel="flydsl"), "mi300x", True)


def test_unpacked_weights_are_ours_though_vllm_builds_a_layer_for_them():
    group = CONFIGS["w4afp8"]["config_groups"]["group_0"]
    asked = Layer(classify({**group, "format": "int-quantized"}), MOE, stock="cutlass")
    assert select(asked, "h200").chosen.name == "adaptive"
    assert select(replace(asked, scheme=layer("w4afp8").scheme), "h200").chosen.name == "cutlass"


@pytest.mark.parametrize(("dialect", "growth"), [("int4", None), ("int4-g64", 6), ("int4-g128", 9), ("w4afp8", 9)])
def test_plan_gives_their_growth(cli, tmp_path, dialect, growth):
    text = cli("plan", write_model(tmp_path, "k2", dialect), "--gpu=mi300x", "--gpus=8", as_json=False)
    found = re.search(r"Weights: .*, ([\d.]+)% more than", text)
    assert (found and round(float(found[1]))) == growth
