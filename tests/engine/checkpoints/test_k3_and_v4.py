"""vLLM's real model classes, against experts written out here."""

import pytest
import torch

from tests.helpers.engine import handmade
from tests.helpers.engine.engines import EXACT, backends, engine
from vllm_kimi_plugin.kernels.reference import relative_error


def situ(gate, up):
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25)


def clamped(gate, up):
    return torch.nn.functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)


def plain_experts(values, layer, activate, x, weights, ids):
    out = torch.zeros_like(x)
    for token, choice in torch.ones_like(ids).nonzero().tolist():
        w1, w3, w2 = (values[layer, int(ids[token, choice]), name] for name in ("w1", "w3", "w2"))
        out[token] += weights[token, choice] * (w2 @ activate(w1 @ x[token], w3 @ x[token]))
    return out


def test_k3(tmp_path):
    values = handmade.kimi_k3(tmp_path)
    options = {"language_model_only": True, "enable_prefix_caching": False}
    with engine(tmp_path, options, backend="w4a16") as running:
        answer = running.ask()
        assert backends(running.choices()) == {("MoE experts", "mxfp4", "w4a16")}
        experts = running.model.language_model.model.layers[1].block_sparse_moe.experts.routed_experts
        calls = []

        def forward(x, topk_weights, topk_ids, **_shared):
            calls.append(x)
            return plain_experts(values, 1, situ, x, topk_weights, topk_ids)

        experts.forward_modular = forward
        expected = running.ask()
    assert calls
    assert answer.tokens == expected.tokens
    assert answer.logprobs == [pytest.approx(top, abs=EXACT) for top in expected.logprobs]


@pytest.mark.parametrize(("quantization", "number_format"), [("fp8", "mxfp4"), ("v4-nvfp4", "nvfp4")])
@torch.no_grad()
def test_v4_moe_layers(tmp_path, quantization, number_format):
    from vllm.forward_context import set_forward_context

    tensors = handmade.deepseek_v4(tmp_path, quantization)
    x, tokens = 6 * torch.randn(5, handmade.HIDDEN, generator=tensors.generator), torch.arange(5)
    with engine(tmp_path, backend="w4a16") as running:
        assert ("MoE experts", number_format, "w4a16") in backends(running.choices())
        assert [line.split()[2] for line in running.log().splitlines() if "matches its checkpoint" in line] == [
            "model.layers.0.ffn.experts",
            "model.layers.2.ffn.experts",
        ]
        for index, layer in enumerate(running.model.model.layers):
            scores = torch.nn.functional.softplus(x @ tensors[f"layers.{index}.ffn.gate.weight"].float().T).sqrt()
            ids = scores.topk(3).indices if index else tensors["layers.0.ffn.gate.tid2eid"][tokens]
            weights = 1.5 * torch.nn.functional.normalize(scores.gather(1, ids), p=1)
            with set_forward_context(None, running.llm.llm_engine.vllm_config):
                result = layer.ffn(x.clone(), tokens)
            assert relative_error(result, plain_experts(tensors.values, index, clamped, x, weights, ids)) < EXACT
