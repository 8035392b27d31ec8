import copy

import pytest
import torch

from tests.fakes.quantization import CONFIGS, modelopt
from tests.formats import packed
from vllm_kimi_plugin.formats.dialects.dialect import Uncovered
from vllm_kimi_plugin.formats.dialects.lookup import scheme_of
from vllm_kimi_plugin.formats.dialects.read import read_weight

EXPERT = "model.layers.1.mlp.experts.0.up_proj"


def scheme(quantization, name=EXPERT):
    return scheme_of({"quantization_config": quantization}, [name], is_expert=True)


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-mxfp8", "quark-mxfp4", "quark-w4a8"])
def test_reads_what_the_tool_packed(name):
    config, matrices = packed.load(name)
    dialect = scheme(config)
    for tensors in matrices:
        value = tensors.pop("value")
        assert set(dialect.needed) <= set(tensors) <= {*dialect.needed, *dialect.unused}
        torch.testing.assert_close(read_weight(dialect, tensors, [len(value)]).dequantize(), value, rtol=1e-6, atol=0)


def changed(name, path, value):
    config = within = copy.deepcopy(CONFIGS[name])
    *parents, key = path
    for parent in parents:
        within = within[parent]
    within[key] = value
    return config


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("modelopt-nvfp4", ["group_size"], 32),
        ("modelopt-nvfp4", ["weight_scale_encoding"], "csf"),
        ("modelopt-nvfp4", ["quant_algo"], "W4A8_AWQ"),
        ("quark-mxfp4", ["global_quant_config", "weight", "group_size"], 16),
        ("quark-mxfp4", ["algo_config"], [{"name": "rotation"}]),
        ("quark-w4a8", ["global_quant_config", "weight", 1, "symmetric"], False),
        ("quark-w4a8", ["export", "pack_method"], "order"),
        ("int4", ["transform_config"], {"config_groups": {}}),
    ],
)
def test_other_variants_name_their_field(name, path, value):
    found = scheme(changed(name, path, value))
    assert isinstance(found, Uncovered)
    assert found.four_bit
    assert path[-1] in found.reason


def test_layer_1_is_not_layer_10():
    config = modelopt("NVFP4", ["model.layers.1.*"])
    assert scheme(config) is None
    assert scheme(config, EXPERT.replace(".1.", ".10.")).name == "nvfp4"
