"""Layers and configs that vLLM loads, though Kimi K2's checkpoints have none like them."""

import copy
import json
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from transformers import Llama4Config

from tests.formats import packed
from tests.helpers.engine import handmade
from tests.helpers.engine.checkpoints import changed, packed_by_its_tool
from tests.helpers.engine.engines import EXACT, engine
from tests.helpers.fakes.quantization import CONFIGS, modelopt
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.lookup import scheme_of
from vllm_kimi_plugin.tools.demo.checkpoint import make_checkpoint


def modelopt_head(folder):
    checkpoint = packed_by_its_tool(folder, "modelopt-nvfp4", ignore=["*self_attn*"])
    parts = packed.sized(packed.load("modelopt-nvfp4")[1][0], 256, 256, torch.Generator().manual_seed(0))
    checkpoint.model.lm_head.weight.data = parts.pop("value")
    head = {f"lm_head.{name}": tensor for name, tensor in parts.items()}
    return changed(folder, folder / "head", lambda _config, tensors: tensors.update(head)), checkpoint.model


def compressed_head(folder):
    def target_the_head(config, _tensors):
        config["quantization_config"]["ignore"] = [r"re:.*mlp\.gate$", "re:.*self_attn.*"]
        config["quantization_config"]["config_groups"]["group_0"]["targets"].append("re:.*lm_head")

    checkpoint = make_checkpoint(folder, "nvfp4", r"(mlp\..*_proj|lm_head)\.weight$")
    return changed(folder, folder / "head", target_the_head), checkpoint.model


@pytest.mark.parametrize("make", [modelopt_head, compressed_head])
def test_a_4_bit_head(tmp_path, make):
    folder, model = make(tmp_path)
    for backend, method in (("auto", "KimiLinear"), ("w4a16", "KimiLinear"), ("fp8-compute", "KimiFp8Linear")):
        with engine(folder, backend=backend, kernels="reference") as running:
            assert type(running.model.lm_head.quant_method).__name__ == f"{method}Method"
            gaps = running.ask().gaps(model)
        assert gaps.max() < EXACT if backend == "w4a16" else gaps.median() < 0.15


def test_a_head_of_padded_size_on_the_kernels(layers):
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    head = ParallelLMHead(70, 256, quant_config=layers(modelopt("NVFP4", ignore=[]), kernels=""), prefix="lm_head")
    parts = packed.sized(packed.load("modelopt-nvfp4")[1][0], 70, 256, torch.Generator().manual_seed(0))
    value, x = parts.pop("value"), torch.randn(2, 256, generator=torch.Generator().manual_seed(0))
    for name, tensor in parts.items():
        getattr(head, name).weight_loader(getattr(head, name), tensor)
    head.quant_method.process_weights_after_loading(head)
    expected = torch.nn.functional.pad(x @ value.T, (0, 128 - 70))
    torch.testing.assert_close(head.quant_method.apply(head, x), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def layers(dry_run, monkeypatch, tmp_path):
    """Makes a model's config current, and returns its quantization config. The model need not be built."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config

    def enter(quantization, /, backend="w4a16", kernels="reference", model=None, **options):
        monkeypatch.setenv("VLLM_KIMI_DRY_RUN", "mi300x")
        monkeypatch.setenv("VLLM_KIMI_BACKEND", backend)
        monkeypatch.setenv("VLLM_KIMI_DRY_RUN_KERNELS", kernels)
        llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
        (tmp_path / "config.json").write_text(json.dumps({**(model or llama), "quantization_config": quantization}))
        arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True, dtype="float32", max_model_len=64, **options)
        config = arguments.create_engine_config()
        stack.enter_context(set_current_vllm_config(config))
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        stack.callback(distributed.cleanup_dist_env_and_memory)
        distributed.initialize_model_parallel(backend="gloo")
        return config.quant_config

    monkeypatch.setattr("gc.collect", lambda *_generation: 0)
    with mock.patch.dict("os.environ"), ExitStack() as stack:
        yield enter


@pytest.mark.parametrize("backend", ["stock", "w4a16"])
def test_a_fused_module_that_lacks_a_part(layers, backend):
    """Gemma 4 reuses K as V, so a mixed config lists no v_proj."""
    from vllm.model_executor.layers.linear import QKVParallelLinear

    listed = {f"attn.{part}_proj": {"quant_algo": "NVFP4", "group_size": 16} for part in "qk"}
    config = layers(modelopt("MIXED_PRECISION", quantized_layers=listed), backend)
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    layer = QKVParallelLinear(128, 64, 2, bias=False, quant_config=config, prefix="attn.qkv_proj")
    assert layer.weight_scale_2.shape == (3,)


@pytest.mark.parametrize("backend", ["w4a16", "fp8-compute"])
@pytest.mark.parametrize(("kind", "ranks", "padding"), [("kda", 1, 14), ("kda", 2, 0), ("kda", 2, 15), ("mla", 2, 0)])
def test_k3s_fused_attention_projections(layers, backend, kind, ranks, padding):
    """They have rows of padding, and parts that every rank holds whole. Part i is all 2**i."""
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import _KimiGDNMergedColumnParallelLinear

    common = {"bias": False, "quant_config": layers(CONFIGS["quark-mxfp4"], backend), "prefix": "attn.in_proj"}
    parts, whole = ([256, 256, 256, 256, 128, 2], {4}) if kind == "kda" else ([128, 576, 256], {0, 1})
    with mock.patch.object(linear, "get_tensor_model_parallel_world_size", return_value=ranks):
        if kind == "kda":
            layer = _KimiGDNMergedColumnParallelLinear(128, parts, 4, ranks, padding_size=padding, **common)
        else:
            layer = linear.KimiK3MergedQKVGateLinear(128, 128, 512, 64, 2, 128, **common)
    expected = []
    for index, rows in enumerate(parts):
        for parameter, columns, byte in ((layer.weight, 64, 0x22), (layer.weight_scale, 4, 127 + index)):
            parameter.weight_loader(parameter, torch.full((rows, columns), byte, dtype=torch.uint8), index)
        expected += [128 * 2.0**index] * (rows if index in whole else rows // ranks)
    with pytest.raises(PluginError, match=r"part 0 has shape \(24, 64\)"):
        layer.weight.weight_loader(layer.weight, torch.ones(24, 64, dtype=torch.uint8), loaded_shard_id=0)
    layer.quant_method.process_weights_after_loading(layer)
    assert layer(torch.ones(1, 128))[0][0].tolist() == pytest.approx(expected + [0.0] * padding)


LLAMA_4 = {**Llama4Config().to_dict(), "architectures": ["Llama4ForConditionalGeneration"]}
NVFP4_EXPERTS = {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16}


@pytest.mark.parametrize(
    ("quantization", "options", "reason"),
    [
        (modelopt("NVFP4"), {"model": LLAMA_4, "language_model_only": True}, "stacked experts"),
        ({"quant_method": "mxfp4"}, {}, "a loader of their own"),
        ({"quant_method": "modelopt_mxfp8", **NVFP4_EXPERTS}, {}, "moe_quant_algo"),
        (CONFIGS["fp8"], {"quantization": "deepseek_v4_fp8"}, "as DeepSeek-V4's"),
    ],
    ids=["llama-4", "mxfp4", "mxfp8-with-nvfp4", "v4s-config"],
)
def test_a_named_backend_is_refused_for_experts_that_are_left_to_vllm(layers, quantization, options, reason):
    from vllm_kimi_plugin.integration.lone_layer import lone_layer
    from vllm_kimi_plugin.kernels.shapes import MoEShape

    config = layers(quantization, **options)
    with pytest.raises(PluginError, match=f"w4a16 cannot be met.*{reason}"):
        lone_layer(MoEShape(4, 1, 256, 128), config, "model.layers.0.feed_forward.experts", torch.float32)


@pytest.mark.parametrize("block", [128, 32])
def test_v4s_dense_layers_say_that_they_pass_a_named_backend_over(layers, block):
    """V4.1 has blocks of 32."""
    from vllm.model_executor.layers.linear import ReplicatedLinear

    from vllm_kimi_plugin.integration import decisions

    config = layers({**CONFIGS["fp8"], "weight_block_size": [block, block]}, quantization="deepseek_v4_fp8")
    with mock.patch.object(decisions, "announce") as announce:
        ReplicatedLinear(128, 128, bias=False, quant_config=config, prefix="wq_a")
    assert "VLLM_KIMI_BACKEND=w4a16" in announce.call_args.args[4]


@pytest.mark.parametrize(
    ("model_type", "ignored", "is_quantized"),
    [("deepseek_v4", [], True), ("deepseek_v4", [r"re:.*\.w\d$"], False), ("mixtral", [], False)],
)
def test_v4s_experts_are_found_by_transformers_names(layers, model_type, ignored, is_quantized):
    from vllm.config import get_current_vllm_config

    quantization = {**copy.deepcopy(CONFIGS["nvfp4"]), "ignore": ignored}
    quantization["config_groups"]["group_0"]["targets"] = ["re:.*ffn.*(gate|up|down)_proj$"]
    config, experts = layers(quantization), torch.nn.Module()
    get_current_vllm_config().model_config.hf_config.model_type = model_type
    vars(experts).update(ckpt_gate_proj_name="w1", ckpt_up_proj_name="w3", ckpt_down_proj_name="w2")
    assert bool(config.experts_scheme(experts, "model.layers.0.ffn.experts")) == is_quantized


ROTATION = {"config_groups": {"r": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda config: config.update(transform_config=ROTATION), "a transform_config"),
        (lambda config: config["config_groups"]["group_0"]["weights"].update(actorder="group"), "actorder=group"),
    ],
    ids=["rotation", "order"],
)
def test_what_vllm_drops_from_k3s_config_is_named(tmp_path, change, field):
    from vllm_kimi_plugin.integration.decisions import logger

    handmade.kimi_k3(tmp_path)
    folder = changed(tmp_path, tmp_path / "k3", lambda config, _: change(config["text_config"]["quantization_config"]))
    assert field in scheme_of(json.loads((folder / "config.json").read_text()), ["experts"], True).reason
    options = {"language_model_only": True, "enable_prefix_caching": False}
    with (
        mock.patch.object(logger, "warning") as warning,
        pytest.raises(PluginError, match=f"w4a8 cannot be met.*{field}"),
        engine(folder, options, backend="w4a8"),
    ):
        pass
    warnings = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert any("RESULTS MAY BE WRONG" in line and field in line for line in warnings)
