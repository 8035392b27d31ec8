from dataclasses import replace

import pytest

from vllm_kimi_plugin.models.describe import describe_model, is_known
from vllm_kimi_plugin.models.parts import Family
from vllm_kimi_plugin.tools.aiter_tables.shapes import fp8_shapes
from vllm_kimi_plugin.tools.catalog import CATALOG
from vllm_kimi_plugin.tuning.aiter_tables.merge import COVERED_MODELS
from vllm_kimi_plugin.tuning.aiter_tables.table import PRESHUFFLED

NAMES = {"k2": "Kimi K2", "k3": "Kimi K3", "v3.2": "DeepSeek V3.2", "v4": "DeepSeek V4"}


@pytest.mark.parametrize(("key", "name"), NAMES.items())
def test_a_family_is_equal_to_its_name(key, name):
    model = describe_model(CATALOG[key])
    assert model.family is Family(name)
    assert model.family == model.name == f"{model.family}" == name
    assert name in COVERED_MODELS


def test_aiters_shapes_do_not_follow_the_display_name():
    model = describe_model(CATALOG["v4"])
    assert fp8_shapes(replace(model, name="Flash"), PRESHUFFLED) == fp8_shapes(model, PRESHUFFLED) != []


def test_new_versions_of_kimi_and_deepseek_are_known():
    assert [is_known(name) for name in ("kimi_k31", "deepseek_v41", "mixtral", None)] == [True, True, False, False]
