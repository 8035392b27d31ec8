"""Weight updates as reinforcement learning sends them, through vLLM's own calls. Only the transport is a stand-in."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.engine import handmade
from tests.helpers.engine.checkpoints import changed, tiny_qwen3_moe
from tests.helpers.engine.engines import PROMPT, backends, engine
from tests.helpers.engine.updates import EXTENSION, check_update_over_http, chunks, served_for_rl, train
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.demo.checkpoint import random_tensors

FOR_RL = {"weight_transfer_config": {"backend": "ipc"}, "worker_extension_cls": EXTENSION, "enable_sleep_mode": True}
EXPERT = "model.layers.1.mlp.experts.5.up_proj"


def send(running, updates):
    rpc = running.llm.collective_rpc
    rpc("start_weight_update")
    for update in updates:
        rpc("update_weights", kwargs={"update_info": update})
    rpc("finish_weight_update")
    running.llm.reset_prefix_cache()


def fresh_answer(folder, **settings):
    with engine(folder, **settings) as running:
        return running.ask()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number_format", "gpu", "backend", "arguments"),
    [
        *(
            (*case, arguments)
            for case in (("int4", "mi325x", ""), ("nvfp4", "mi300x", ""), ("mxfp4", "h100", "w4a16"))
            for arguments in ([], ["-tp=2"])
        ),
        ("int4", "mi300x", "", ["-tp=2", "-ep"]),
    ],
    ids="".join,
)
def test_serve_sleep_update_and_wake_over_http(tiny, tmp_path, number_format, gpu, backend, arguments):
    """test_serve.py does the same by default, on w4a16."""
    folder = tiny(number_format).folder
    with served_for_rl(folder, *arguments, gpu=gpu, backend=backend) as server:
        check_update_over_http(server, folder, tmp_path, gpu, backend)


@pytest.mark.parametrize(
    ("dialect", "backend"),
    [
        ("int4", "fp8-compute"),
        ("modelopt-nvfp4", "fp8-compute"),
        ("nvfp4-w4a4", "w4a8"),
        ("mxfp4", "adaptive"),
        ("awq", "adaptive"),
        ("gptq", "w4a16"),
    ],
)
def test_an_update_after_dummy_weights_and_deep_sleep_keeps_the_addresses(checkpoints, tmp_path, dialect, backend):
    folder, settings = checkpoints(dialect)[0], {"backend": backend, "kernels": "reference"}
    trained = changed(folder, tmp_path, train)
    expected = fresh_answer(trained, **settings)
    with engine(folder, {**FOR_RL, "load_format": "dummy"}, **settings) as running:
        addresses = {name: one.data_ptr() for name, one in running.model.named_parameters()}
        with pytest.raises(PluginError, match=r"lacks weights for .*e_score_correction_bias\."):
            send(running, chunks(folder, lambda name: "correction_bias" in name))
        send(running, chunks(folder))
        assert running.ask() != expected
        running.llm.sleep(level=2)
        running.llm.wake_up()
        assert running.model.lm_head.weight.isnan().all()
        send(running, chunks(trained))
        assert running.ask() == expected
        assert {name: one.data_ptr() for name, one in running.model.named_parameters()} == addresses
        # Once for each update.
        assert running.log().count("experts matches its checkpoint") == 3
        assert running.log().count("receipt for MoE experts") == 4


def test_a_bad_update_is_named_and_nothing_is_answered_until_a_whole_one(tiny, tmp_path):
    from vllm_kimi_plugin.integration.state import state

    def spoil(_config, tensors):
        tensors[f"{EXPERT}.weight_scale"][0, 0] = torch.nan

    def misshape(_config, tensors):
        tensors[f"{EXPERT}.weight_packed"] = tensors[f"{EXPERT}.weight_packed"][1:].clone()

    def without(text):
        return chunks(folder, lambda name: text in name)

    folder = tiny("int4").folder
    trained, spoiled, misshapen = (changed(folder, tmp_path / one.__name__, one) for one in (train, spoil, misshape))
    cases = {
        r"layers.1.mlp.experts: weight_scale of expert 5's up .* is missing": without(f"{EXPERT}.weight_scale"),
        r"layers.1.mlp.experts: weight_scale of expert 5's up .* not finite": chunks(spoiled),
        r"layers.1.mlp.experts: weight_packed of expert 5's up .* has shape": chunks(misshapen),
        "lacks weights for model.layers.1.mlp.experts": without(".experts."),
        r"lacks weights for model.layers.0.mlp.down_proj[.)]": without("layers.0.mlp.down_proj"),
        r"lacks weights for model.norm.weight[.)]": without("model.norm"),
        r"lacks weights for model.layers.0.self_attn.fused_qkv_a_proj[.)]": without("layers.0.self_attn.q_a_proj"),
        r"lacks weights for .* and \d+ more": [],
        "does not contain tensor": [*chunks(folder)[:9], {**chunks(folder)[0], "names": ["lost on the way"]}],
    }  # fmt: skip
    expected = fresh_answer(trained, kernels="reference")
    with engine(folder, FOR_RL, kernels="reference") as running:
        [updates] = state.updates
        for message, sent in cases.items():
            with pytest.raises(Exception, match=message):
                send(running, sent)
            # Finishing once more mends nothing. Before 0.35, vLLM needs it before it starts another update.
            with suppress(RuntimeError):
                running.llm.collective_rpc("finish_weight_update")
            with pytest.raises(PluginError, match=f"after a weight update had failed .*{message}"):
                updates.refuse_a_mix()
            # Nothing that vLLM held back from the bad one gets into it.
            send(running, chunks(trained))
            assert running.ask() == expected, message
        with pytest.raises(PluginError, match="lacks weights"):
            send(running, without("model.norm"))
        with pytest.raises(PluginError, match="had failed"):
            running.llm.collective_rpc("execute_dummy_batch")
        with pytest.raises(PluginError, match="holds a mix of old and new weights"):
            running.ask()


def test_unquantized_experts_must_be_whole_too(tiny, tmp_path):
    def with_plain_experts(config, tensors):
        config["quantization_config"]["ignore"].append(r"re:.*\.experts\..*")
        plain = {name: one for name, one in random_tensors(tmp_path / "plain").items() if ".experts." in name}
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors.update(plain)

    (tmp_path / "plain").mkdir()
    folder = changed(tiny("int4").folder, tmp_path / "model", with_plain_experts)
    with engine(folder, FOR_RL, kernels="reference") as running:
        send(running, chunks(folder))
        with pytest.raises(PluginError, match=r"lacks weights for model.layers.1.mlp.experts"):
            send(running, chunks(folder, lambda name: EXPERT in name))


def test_kimi_k3_takes_an_update_after_dummy_weights(checkpoints):
    folder = checkpoints("k3")[0]
    options = {**FOR_RL, "language_model_only": True, "enable_prefix_caching": False}
    with engine(folder, options, kernels="reference") as running:
        expected = running.ask()
    with engine(folder, {**options, "load_format": "dummy"}, kernels="reference") as running:
        send(running, chunks(folder, size=50))
        assert running.ask() == expected


@pytest.mark.parametrize("experts", ["*.experts.*", "*.experts.*weight*"])
def test_frozen_weights_need_not_be_sent(tiny, experts):
    folder, frozen = tiny("int4").folder, {"sleep_preserve_parameter_names": [experts, "model.norm.*"]}
    with engine(folder, {**FOR_RL, **frozen}, kernels="reference") as running:
        expected = running.ask()
        running.llm.sleep(level=2)
        running.llm.wake_up()
        send(running, chunks(folder, lambda name: ".experts." in name or name.startswith("model.norm")))
        assert running.ask() == expected


def test_a_frozen_parameter_must_be_sent_with_the_rest_of_its_module_if_vllm_would_zero_it(tmp_path):
    handmade.kimi_k3(tmp_path, width=128)
    options = {**FOR_RL, "language_model_only": True, "enable_prefix_caching": False}
    options["sleep_preserve_parameter_names"] = ["*.A_log", "*_correction_bias"]
    with engine(tmp_path, options, kernels="reference") as running:
        expected = running.ask("4 b", new_tokens=1)
        with pytest.raises(PluginError, match=r"lacks weights for .*\.A_log"):
            send(running, chunks(tmp_path, lambda name: name.endswith("A_log"), size=500))
        send(running, chunks(tmp_path, lambda name: name.endswith("_correction_bias"), size=500))
        assert running.ask("4 b", new_tokens=1) == expected


def test_a_trainers_own_updates_are_each_checked_with_no_request_between_them(tiny):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    from vllm_kimi_plugin.integration.state import state

    folder = tiny("int4").folder
    whole = load_file(folder / "model.safetensors")
    with engine(folder, kernels="reference") as running:
        expected, model, config = running.ask(), running.model, running.llm.llm_engine.vllm_config

        def update(tensors):
            with set_current_vllm_config(config):
                initialize_layerwise_reload(model)
                model.load_weights(tensors.items())
                finalize_layerwise_reload(model, config.model_config)

        update(whole)
        update({name: tensor for name, tensor in whole.items() if ".experts." not in name})
        with pytest.raises(PluginError, match=r"lacks weights for model.layers.1.mlp.experts"):
            state.updates[0].refuse_a_mix()
        update(whole)
        with pytest.raises(PluginError, match="was converted after it loaded"):
            model.load_weights(whole.items())
        update({"model.norm.weight": whole["model.norm.weight"]})
        update(whole)
        running.llm.reset_prefix_cache()
        assert running.ask() == expected


def test_a_layer_is_not_frozen_unless_sleep_keeps_all_that_it_has_once_converted(tiny):
    of_checkpoint = ["*.experts.*_packed", "*.experts.*_scale", "*.experts.*_shape"]
    folder, options = tiny("int4").folder, {**FOR_RL, "sleep_preserve_parameter_names": of_checkpoint}
    with (
        engine(folder, options, kernels="reference") as running,
        pytest.raises(PluginError, match=r"lacks weights for model.layers.1.mlp.experts"),
    ):
        send(running, chunks(folder, lambda name: ".experts." in name))


def test_ways_that_write_into_a_converted_layer_are_refused_and_say_why(tiny):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    from vllm_kimi_plugin.integration.state import state

    folder = tiny("nvfp4").folder
    tensors = load_file(folder / "model.safetensors")
    with engine(folder, kernels="reference") as running:
        expected, model, config = running.ask(), running.model, running.llm.llm_engine.vllm_config
        raw = {"weights_iterator": list(model.named_parameters()), "is_checkpoint_format": False}
        with pytest.raises(PluginError, match=r"own layout.*Nothing was written"):
            running.llm.collective_rpc("reload_weights", kwargs=raw)
        model.load_weights([("model.norm.weight", tensors["model.norm.weight"])])
        assert running.ask(PROMPT) == expected
        for layer in ("model.layers.0.mlp.down_proj", "model.layers.1.mlp.experts"):
            with pytest.raises(
                PluginError, match=f"{layer}.* was converted after it loaded.*initialize_layerwise_reload"
            ):
                model.load_weights(item for item in tensors.items() if item[0].startswith(layer))
        with pytest.raises(PluginError, match="had failed"):
            state.updates[0].refuse_a_mix()

        # What that error advises, as a trainer's own worker extension does it.
        with set_current_vllm_config(config):
            initialize_layerwise_reload(model)
            with pytest.raises(PluginError, match="in the middle of a weight update"):
                state.updates[0].refuse_a_mix()
            model.load_weights(tensors.items())
            finalize_layerwise_reload(model, config.model_config)
        running.llm.reset_prefix_cache()
        assert running.ask() == expected

        # Where a kernel rules updates out, the same calls leave the model whole.
        state.update_refusal = "Not on this kernel."
        initialize_layerwise_reload(model)
        with pytest.raises(PluginError, match=r"Not on this kernel\. Nothing was written"):
            model.load_weights(tensors.items())
        assert running.ask() == expected


def test_vllm_captures_the_routes_of_our_experts(tiny):
    """By the call that --enable-return-routed-experts makes. That flag needs prefix caching, which CPU MLA lacks."""
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import bind_routed_experts_capturer

    captured = []
    with engine(tiny("int4").folder, kernels="reference") as running:
        expected = running.ask("4 b", new_tokens=1)
        bind_routed_experts_capturer(running.model, SimpleNamespace(capture=lambda *call: captured.append(call)))
        assert running.ask("4 b", new_tokens=1) == expected
    [(layer, routes)] = captured
    assert (layer, len(routes)) == (1, len(expected.tokens) - 1)
    assert (routes[:, 0] != routes[:, 1]).all()


def test_an_engine_returns_the_routed_experts(tmp_path):
    """On a model with grouped-query attention, for which a CPU has prefix caching."""
    from vllm import SamplingParams

    model = tiny_qwen3_moe(tmp_path)
    with engine(tmp_path, {"enable_return_routed_experts": True}, backend="w4a16") as running:
        [result] = running.llm.generate("4 b", SamplingParams(temperature=0, max_tokens=2, ignore_eos=True))
        assert backends(running.choices()) == {("MoE experts", "int4", "w4a16")}
    tokens = torch.tensor([[*result.prompt_token_ids, result.outputs[0].token_ids[0]]])
    expected = torch.stack(model(tokens, output_router_logits=True).router_logits, 1).topk(2).indices
    assert torch.tensor(result.outputs[0].routed_experts).sort().values.tolist() == expected.sort().values.tolist()
