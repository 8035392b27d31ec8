"""The draft models that vLLM's recipes name for Kimi, whose checkpoints have none of their own."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_kimi_plugin.models.builder import Builder
from vllm_kimi_plugin.models.deepseek_v3 import latent_attention
from vllm_kimi_plugin.models.parts import Cache, Draft, Matrix, Plain
from vllm_kimi_plugin.tools.catalog import CATALOG
from vllm_kimi_plugin.tools.configs import text_size

_K2 = CATALOG["k2"]["text_config"]
_HIDDEN = _K2["hidden_size"]
_EAGLE3 = {
    "5": "lightseekorg/kimi-k2.5-eagle3-mla",
    "6": "lightseekorg/kimi-k2.6-eagle3-mla",
    "7": "lightseekorg/kimi-k2.7-coder-eagle3.1-mla",
}


def _eagle3(location: str) -> Draft:
    """One dense layer of K2's, which reads three of the target's. K2.5 to K2.7 differ in nothing but their names."""
    b = Builder(_K2)
    inputs = Plain(_HIDDEN * (3 * _HIDDEN + _K2["q_lora_rank"] + _K2["kv_lora_rank"] + _K2["qk_rope_head_dim"]))
    layer = (inputs, *latent_attention(b, "draft"), *b.mlp("draft", _K2["intermediate_size"]))
    versions = re.findall(r"(?i)k2[._-]?([567])(?!\d)", location) or ["5"]
    return Draft(_EAGLE3[versions[-1]], "eagle3", 3, (layer,))


def _dspark() -> Draft:
    """Five layers of windowed grouped-query attention, which read five of the target's."""
    queries, keys, layers = 96 * 64, 16 * 64, 5
    layer = (
        Matrix("qkv_proj", None, (queries, keys, keys), _HIDDEN, "rows", 16),
        Matrix("o_proj", None, (_HIDDEN,), queries, "columns"),
        *Builder(_K2).mlp("draft", 14336),
        Cache(values=2 * 64, heads=16, window=2048, ends_only=True),
    )
    # The projection of the target's states, the Markov head, and the rotary table.
    ends = (Plain(layers * _HIDDEN**2 + 2 * 256 * _K2["vocab_size"]), Plain(2**20 * 64))
    options = ("draft_sample_method", "probabilistic"), ("rejection_sample_method", "block")
    return Draft("RedHatAI/Kimi-K3-speculator.dspark", "dspark", 8, (*[layer] * layers, ends), options)


def published_draft(config: Mapping[str, Any], location: str) -> Draft | None:
    """`location` is the model's hub id or path."""
    if text_size(config, "hidden_size") != _HIDDEN:
        return None
    model_type = config.get("model_type")
    return _eagle3(location) if model_type == "kimi_k25" else _dspark() if model_type == "kimi_k3" else None
