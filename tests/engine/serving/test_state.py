"""What the plugin remembers about an engine, and for how long."""

import copy
import gc
import json
import weakref

import pytest
import torch

from tests.helpers.engine.engines import engine
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.state import EngineState, state
from vllm_kimi_plugin.kernels.shapes import LinearShape


@pytest.mark.parametrize("backend", ["adaptive", "fp8-compute", "stock"])
def test_shutdown_releases_every_layer(tiny, backend):
    with engine(tiny("int4").folder, backend=backend, kernels="reference") as running:
        layers = [weakref.ref(module) for module in running.model.modules() if hasattr(module, "quant_method")]
        assert running.choices()
    assert state == EngineState()
    del running
    gc.collect()
    assert [type(layer()) for layer in layers if layer()] == []


def test_the_compile_caches_key_holds_choices_and_not_their_reasons():
    def key(kernel, reason):
        state.release()
        decisions.announce("MoE experts", "int4", "stock", kernel, reason)
        return decisions.fingerprint()

    assert key("humming", "1.05 times as fast") == key("humming", "1.06 times as fast") != key("marlin", "")
    state.release()


def test_a_layer_that_stays_exact_keys_the_compile_cache():
    state.release()
    before = decisions.fingerprint()
    decisions.announce_exact_layer("linear layers", "int4", "adaptive", "model.layers.0.mlp.down_proj", 1)
    assert decisions.fingerprint() != before
    state.release()


def test_a_draft_with_a_config_of_its_own_keeps_the_targets_receipt(tiny, tmp_path):
    from vllm.config import set_current_vllm_config

    from vllm_kimi_plugin.integration.lone_layer import lone_layer

    receipt = tmp_path / "receipt.json"
    with engine(tiny("int4").folder, backend="w4a8", kernels="reference", VLLM_KIMI_RECEIPT=str(receipt)) as running:
        before, config = json.loads(receipt.read_text()), copy.copy(running.llm.llm_engine.vllm_config)
        config.model_config = copy.copy(config.model_config)
        with set_current_vllm_config(config):
            lone_layer(LinearShape(128, 128), config.quant_config, "draft.layers.0.mlp.down_proj", torch.float32)
        assert state.takeovers.model_config is config.model_config
    assert before["conversions"]
    assert json.loads(receipt.read_text()) == before


def test_an_engine_that_failed_to_start_leaves_nothing_to_the_next(tiny):
    decisions.announce("MoE experts", "left over", "stock", "triton", "")
    with engine(tiny("int4").folder, kernels="reference") as running:
        assert {choice["format"] for choice in running.choices()} == {"int4"}
