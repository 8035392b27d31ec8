"""A tiny checkpoint in each dialect, against transformers on the values that its own tool reads from it."""

import pytest

from tests.helpers.engine.checkpoints import changed, packed_by_its_tool, wrap_as_k25
from tests.helpers.engine.engines import EXACT, backends, engine
from vllm_kimi_plugin.errors import PluginError

TEXT_ONLY = {"language_model_only": True}


def assert_exact(folder, model, number_format, options=None, **settings):
    with engine(folder, options, backend="w4a16", **{"kernels": "reference", **settings}) as running:
        assert running.ask().gaps(model).max() < EXACT
        assert ("MoE experts", number_format, "w4a16") in backends(running.choices())
        return running.choices()


@pytest.mark.parametrize(
    ("dialect", "number_format", "gpu"),
    [
        ("modelopt-nvfp4", "nvfp4", "mi355x"),
        pytest.param("quark-mxfp4", "mxfp4", "h100", marks=pytest.mark.slow),
        ("quark-w4a8", "int4", "mi300x"),
        pytest.param("llmc-w4afp8", "int4", "mi355x", marks=pytest.mark.slow),
        pytest.param("llmc-w4a16-g64", "int4", "h100", marks=pytest.mark.slow),
        pytest.param("quark-nvfp4", "nvfp4", "mi300x", marks=pytest.mark.slow),
    ],
)
def test_on_the_kernels(tmp_path, dialect, number_format, gpu):
    checkpoint = packed_by_its_tool(tmp_path, dialect)
    assert_exact(checkpoint.folder, checkpoint.model, number_format, gpu=gpu, kernels="interpreter")


def test_k25(tiny, tmp_path):
    checkpoint = tiny("int4")
    assert_exact(
        changed(checkpoint.folder, tmp_path, wrap_as_k25), checkpoint.model, "int4", TEXT_ONLY, kernels="interpreter"
    )


@pytest.mark.parametrize("prefix", ["language_model.layers", "language_model.model.layers"])
def test_k25_attention_stays_unquantized_under_either_prefix(tmp_path, prefix):
    ignore = [
        "language_model.lm_head",
        f"{prefix}.0.self_attn*",
        f"{prefix}.1.self_attn*",
        "mm_projector*",
        "vision_tower*",
    ]
    checkpoint = packed_by_its_tool(tmp_path, "modelopt-nvfp4", ignore=ignore)

    def wrap(config, tensors):
        wrap_as_k25(config, tensors)
        config["quantization_config"] = config["text_config"].pop("quantization_config")

    assert_exact(
        changed(tmp_path, tmp_path.with_name(f"{tmp_path.name}-2"), wrap), checkpoint.model, "nvfp4", TEXT_ONLY
    )


def test_half_of_a_fused_module_is_an_error_that_names_both(tiny, tmp_path):
    def ignore_half(config, _tensors):
        config["quantization_config"]["ignore"] = ["lm_head", "re:.*q_a_proj"]

    with (
        pytest.raises(PluginError, match=r"q_a_proj is not quantized.*kv_a_proj_with_mqa is int4"),
        engine(changed(tiny("int4").folder, tmp_path, ignore_half)),
    ):
        pass
