"""Every layer is classified as the published checkpoints store it. With their configs, ours are held to them."""

import copy
import dataclasses
import gzip
import json
import re

import pytest

from tests.helpers.data import CONFIGS, needs_data
from tests.helpers.models.published import SECOND_FILES, STAND_INS
from vllm_kimi_plugin.formats.dialects.lookup import scheme_of
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.files import read_json
from vllm_kimi_plugin.models.parts import Experts, Matrix, Parallelism
from vllm_kimi_plugin.selection.memory import Sizer, as_stored
from vllm_kimi_plugin.tools.catalog import CATALOG
from vllm_kimi_plugin.tools.configs import read_config

REAP = "0xSero__DeepSeek-V4-Flash-0731-REAP"


def published(name):
    return read_config(CONFIGS / f"{name}.json")


def config_of(name):
    return copy.deepcopy(STAND_INS[name]) if name in STAND_INS else published(name)


@needs_data
@pytest.mark.parametrize("name", STAND_INS)
def test_our_config_describes_the_published_model(name):
    ours, theirs = describe_model(STAND_INS[name]), describe_model(published(name))
    assert (ours.family, ours.layers, ours.drafts, ours.last) == (
        theirs.family,
        theirs.layers,
        theirs.drafts,
        theirs.last,
    )


def quantized(block):
    return {
        getattr(part, "name", "experts"): part.scheme.name
        for part in block
        if isinstance(part, Matrix | Experts) and part.scheme
    }


MLP = ("gate_up_proj", "down_proj")
V4_FP8 = dict.fromkeys(("fused_wqa_wkv", "wq_b", "wo_a", "wo_b", *MLP), "fp8-block")
V32_FP8 = dict.fromkeys(("fused_qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj", "wq_b", *MLP), "fp8-block")


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("moonshotai__Kimi-K2.5", {}, {"experts": "int4"}),
        ("moonshotai__Kimi-K3", {}, {"experts": "mxfp4"}),
        ("nvidia__Kimi-K2.5-NVFP4", dict.fromkeys(MLP, "nvfp4"), dict.fromkeys((*MLP, "experts"), "nvfp4")),
        ("nvidia__Kimi-K2.6-NVFP4", {}, {"experts": "nvfp4"}),
        ("deepseek-ai__DeepSeek-V3.2", V32_FP8, {**V32_FP8, "experts": "fp8-block"}),
        ("deepseek-ai__DeepSeek-V4-Flash", None, {**V4_FP8, "experts": "mxfp4"}),
        pytest.param(REAP, None, {**V4_FP8, "experts": "mxfp4"}, marks=needs_data),
        ("nvidia__DeepSeek-V4-Flash-NVFP4", None, {**V4_FP8, "experts": "nvfp4"}),
        ("RedHatAI__DeepSeek-V4-Flash-NVFP4-FP8", None, {**V4_FP8, **dict.fromkeys((*MLP, "experts"), "nvfp4")}),
        ("meta-llama__Meta-Llama-3.1-405B", {}, {}),
        ("Qwen__Qwen3-VL-235B-A22B-Instruct", {}, {}),
    ],
)
def test_quantized_layers(name, first, last):
    layers = describe_model(config_of(name)).layers
    assert quantized(layers[0]) == (last if first is None else first)
    assert all(quantized(layer) == last for layer in layers[3:])


def test_nvidias_v4_leaves_the_draft_in_the_source_format():
    assert quantized(describe_model(config_of("nvidia__DeepSeek-V4-Flash-NVFP4")).drafts[0])["experts"] == "mxfp4"


@pytest.mark.parametrize("is_ours", [True, pytest.param(False, marks=needs_data)])
@pytest.mark.parametrize("name", SECOND_FILES)
def test_modelopts_second_file_gives_the_same_experts(tmp_path, name, is_ours):
    config = config_of(name)
    config.get("text_config", config).pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    second = SECOND_FILES[name] if is_ours else read_json(CONFIGS / f"{name}.hf_quant_config.json")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(second))
    layers = describe_model(read_config(tmp_path / "config.json")).layers
    assert all(quantized(layer) == {"experts": "nvfp4"} for layer in layers[1:])


@needs_data
def test_every_tensor_of_k3():
    names = json.loads(gzip.decompress((CONFIGS / "moonshotai__Kimi-K3.model.safetensors.index.json.gz").read_bytes()))
    config, modules = published("moonshotai__Kimi-K3"), {}
    for name in names["weight_map"]:
        module, _, tensor = name.rpartition(".")
        modules.setdefault(module, set()).add(tensor)
    for module, tensors in modules.items():
        scheme = scheme_of(config, [module], is_expert=".experts." in module)
        assert (tensors == {"weight_packed", "weight_scale"}) == (scheme is not None and scheme.name == "mxfp4"), module


def test_k3_has_the_size_that_its_index_gives():
    size = Sizer(describe_model(config_of("moonshotai__Kimi-K3"))).fullest(Parallelism(), as_stored)
    assert size == pytest.approx(1_560_860_324_864, rel=1e-4)


@needs_data
def test_every_tensor_of_a_v4_shard():
    header = json.loads((CONFIGS / f"{REAP}.layer3.safetensors_header.json").read_text())
    header.pop("__metadata__", None)
    model = describe_model(config_of(REAP))
    schemes, fused = (
        quantized(model.layers[3]),
        {"wq_a": "fused_wqa_wkv", "wkv": "fused_wqa_wkv", "w1": MLP[0], "w3": MLP[0], "w2": MLP[1]},
    )
    for name, tensor in header.items():
        module = re.fullmatch(
            r"layers\.3\.(?:attn\.|ffn\.shared_experts\.|ffn\.(?=experts))(\w+)(?:\.\d+\.w\d)?\.(weight|scale)", name
        )
        scheme = module and schemes.get(fused.get(module[1], module[1]))
        dtypes = {"mxfp4": ("I8", "F8_E8M0"), "fp8-block": ("F8_E4M3", "F8_E8M0"), None: ("BF16", "F32")}
        assert tensor["dtype"] in dtypes[scheme], name
    one_layer = Sizer(dataclasses.replace(model, first=(), last=(), layers=model.layers[3:4])).fullest(
        Parallelism(), as_stored
    )
    assert one_layer == pytest.approx(
        sum(end - start for start, end in (one["data_offsets"] for one in header.values())), rel=1e-3
    )


@needs_data
@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("k2", "moonshotai__Kimi-K2.5"),
        ("k3", "moonshotai__Kimi-K3"),
        ("v3.2", "deepseek-ai__DeepSeek-V3.2"),
        ("v4", "deepseek-ai__DeepSeek-V4-Flash"),
    ],
)
def test_the_catalog_has_the_real_sizes(key, name):
    config = published(name)
    config.get("text_config", config).pop("quantization_config")
    assert describe_model(CATALOG[key]).layers == describe_model(config).layers
