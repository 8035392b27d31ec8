"""Configs of the models that the plugin is for, written from its catalog, and a way to shorten any config."""

import copy
import json

from tests.helpers.data import real_configs
from tests.helpers.fakes.quantization import CONFIGS, DENSE
from vllm_kimi_plugin.tools.catalog import CATALOG

_TOWER = ["re:.*vision_tower.*", "re:.*mm_projector.*"]
_NOT_EXPERTS = ["*lm_head", "*self_attn*", "*shared_experts*", "*vision_tower*", "*mm_projector*"]
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
_DEEPSEEK = {
    "dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "norm_topk_prob": True, "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "n_group": 1, "topk_group": 1, "rope_theta": 10000,
    "max_position_embeddings": 2**18, "rope_scaling": {**_YARN, "factor": 64, "original_max_position_embeddings": 4096},
}  # fmt: skip


def _k2(quantization):
    text = {**_DEEPSEEK, **CATALOG["k2"]["text_config"], "num_key_value_heads": 64, "num_nextn_predict_layers": 0}
    text |= {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "quantization_config": quantization}
    wrapper = {"architectures": ["KimiK25ForConditionalGeneration"], "dtype": "bfloat16", "vision_config": {}}
    return {**CATALOG["k2"], **wrapper, "text_config": text}


def _k3(quantization):
    text = copy.deepcopy(CATALOG["k3"]["text_config"])
    attention = text["linear_attn_config"]
    attention["full_attn_layers"] = [layer for layer in range(1, 94) if layer not in attention["kda_layers"]]
    attention["gate_lower_bound"] = -5.0
    text |= {"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"], "dtype": "bfloat16"}
    text |= {"mla_use_nope": True, "latent_moe_use_norm": True, "max_position_embeddings": 2**20}
    wrapper = {"architectures": ["KimiK3ForConditionalGeneration"], "dtype": "bfloat16", "vision_config": {}}
    return {**CATALOG["k3"], **wrapper, "text_config": {**text, "quantization_config": quantization}}


def _v4(quantization):
    return {
        **_DEEPSEEK, **CATALOG["v4"], "architectures": ["DeepseekV4ForCausalLM"], "expert_dtype": "fp4",
        "scoring_func": "sqrtsoftplus", "num_key_value_heads": 1, "qk_rope_head_dim": 64,
        "sliding_window": 128, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "compress_rope_theta": 160000,
        "max_position_embeddings": 2**20, "quantization_config": quantization,
        "rope_scaling": {**_YARN, "factor": 16, "original_max_position_embeddings": 2**16},
    }  # fmt: skip


def _community(name, **changes):
    """With the dense and shared MLPs quantized too."""
    config, plain = CONFIGS[name] | changes, ["self_attn", "vision_tower", "mm_projector", "routed_expert_", "_res_"]
    pattern = f".*({'|'.join(plain)}).*"
    return (
        config
        | {
            "compressed-tensors": {"ignore": [f"re:{pattern}", "re:.*lm_head"]},
            "gptq": {"dynamic": {f"-:{pattern}": {}}},
            "awq": {"modules_to_not_convert": plain},
            "auto-round": {"extra_config": {pattern: {"bits": 16}}},
        }[config["quant_method"]]
    )


OWN = {
    "k2-int4": _k2({**CONFIGS["int4"], "ignore": DENSE + _TOWER}),
    # Its first layer's MLP is quantized too.
    "k2-nvfp4": _k2({**CONFIGS["modelopt-nvfp4"], "group_size": 16, "ignore": _NOT_EXPERTS}),
    "k2-quark-mxfp4": _k2({**CONFIGS["quark-mxfp4"], "exclude": DENSE + _TOWER}),
    "k2-awq": _k2(_community("awq")),
    "k3-mxfp4": _k3({**CONFIGS["mxfp4"], "ignore": DENSE + _TOWER}),
    "v4-mxfp4": _v4(CONFIGS["fp8"]),
    "v4-nvfp4": _v4(CONFIGS["v4-nvfp4"]),
}
COMMUNITY = {
    **{f"k2-{name}": _k2(_community(name)) for name in ("gptq", "gptq-zp", "auto-round", "auto-round-awq", "int4-zp")},
    "k2-gptq-g32": _k2(_community("gptq", group_size=32)),
    "k2-awq-g32": _k2(_community("awq", group_size=32)),
    "k2-auto-round-zp": _k2(_community("auto-round", sym=False, packing_format="auto_round")),
    "k2-auto-round-gptq-zp": _k2(_community("auto-round", sym=False)),
    "k3-awq": _k3(_community("awq")),
    "k3-auto-round": _k3(_community("auto-round")),
}
"""The default run of the matrix has only one of this kind."""
EAGLE3 = {
    "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "dtype": "bfloat16", "hidden_size": 7168,
    "intermediate_size": 12288, "num_hidden_layers": 1, "num_attention_heads": 64, "num_key_value_heads": 16,
    "head_dim": 128, "vocab_size": 163840, "draft_vocab_size": 163840, "max_position_embeddings": 2**20,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
}  # fmt: skip


def files_of(model):
    """By name, for one of OWN or COMMUNITY, or a real config."""
    if config := (OWN | COMMUNITY).get(model):
        return {"config.json": copy.deepcopy(config)}
    return {name: json.loads(path.read_text()) for name, path in real_configs()[model].items()}


def shorten(config):
    """Keep the fewest first layers among which is every kind, and the drafts'."""
    text = config.get("text_config", config)
    count, linear = text["num_hidden_layers"], text.get("linear_attn_config", {})
    lists = [
        value
        for part in (text, text.get("sparse_attention_config", {}))
        for value in part.values()
        if isinstance(value, list) and len(value) >= count
    ]
    firsts = (text.get("first_k_dense_replace") or 0, text.get("num_hash_layers") or 0)
    kinds = [
        (*(str(values[layer]) for values in lists), *(layer < first for first in firsts)) for layer in range(count)
    ]
    # Each of two pipeline stages needs both of K3's kinds of attention.
    kept = min(count, max(8 if linear else 4, *(kinds.index(kind) + 1 for kind in kinds)))
    text["num_hidden_layers"] = kept
    for values in lists:
        del values[kept:count]
    for key in linear.keys() & {"kda_layers", "full_attn_layers"}:
        linear[key] = [layer for layer in linear[key] if layer <= kept]
    if targets := text.get("dspark_target_layer_ids"):
        text["dspark_target_layer_ids"] = [layer - count + kept for layer in targets]
    if config["model_type"].startswith("kimi") and "vision_config" in config:
        config["vision_config"] |= {"vt_num_hidden_layers": 1, "num_hidden_layers": 1}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def checkpoint(model, parent, short=True):
    """A folder with that model's configs."""
    files = files_of(model)
    if short:
        shorten(files["config.json"])
    return write(parent / model, files)
