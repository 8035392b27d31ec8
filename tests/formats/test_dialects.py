import copy

import pytest
import torch

from tests.formats import packed
from tests.helpers.fakes.quantization import CONFIGS, modelopt
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Uncovered
from vllm_kimi_plugin.formats.dialects.lookup import scheme_of
from vllm_kimi_plugin.formats.dialects.read import read_weight

EXPERT = "model.layers.1.mlp.experts.0.up_proj"


def scheme(quantization, name=EXPERT):
    return scheme_of({"quantization_config": quantization}, [name], is_expert=True)


@pytest.mark.parametrize(
    "name",
    [
        "modelopt-nvfp4",
        "modelopt-mxfp8",
        "quark-mxfp4",
        "quark-nvfp4",
        "quark-w4a8",
        *packed.LLM_COMPRESSOR,
        *packed.QWEIGHT,
    ],
)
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
        ("quark-nvfp4", ["global_quant_config", "weight", 0, "group_size"], 32),
        ("quark-nvfp4", ["global_quant_config", "weight", 1, "is_scale_quant"], False),
        ("gptq", ["desc_act"], True),
        ("gptq", ["group_size"], -1),
        ("gptq", ["checkpoint_format"], "marlin"),
        ("gptq", ["pack_dtype"], "int16"),
        ("awq", ["version"], "gemv"),
        ("auto-round", ["packing_format"], "auto_round:llm_compressor"),
        ("auto-round", ["data_type"], "mx_fp"),
        ("int4-g128", ["config_groups", "group_0", "weights", "actorder"], "group"),
        ("int4-g128", ["format"], "marlin-24"),
        ("w4afp8", ["config_groups", "group_0", "input_activations"], {"type": "int", "num_bits": 8, "dynamic": True}),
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


def test_ordering_by_activations_during_calibration_alone_changes_nothing():
    ordered = changed("int4-g128", ["config_groups", "group_0", "weights", "actorder"], "static")
    assert scheme(ordered) == scheme(CONFIGS["int4-g128"])


@pytest.mark.parametrize("value", [-128, -9, 8, 127])
def test_unpacked_codes_that_outgrow_4_bits_are_an_error(value):
    config, [tensors, *_] = packed.load("llmc-w4afp8")
    tensors["weight"][-1, -1] = value
    with pytest.raises(PluginError, match=f"4 bits, but .* {value}"):
        read_weight(scheme(config), tensors, [len(tensors["weight"])])


def test_layer_1_is_not_layer_10():
    config = modelopt("NVFP4", ["model.layers.1.*"])
    assert scheme(config) is None
    assert scheme(config, EXPERT.replace(".1.", ".10.")).name == "nvfp4"
