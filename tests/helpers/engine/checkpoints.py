"""Tiny checkpoints in the other dialects, and changed copies of any."""

import json
import re
import shutil

import torch
from safetensors.torch import load, load_file, save_file
from tokenizers import Tokenizer
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.formats import packed
from vllm_kimi_plugin.tools.demo.checkpoint import (
    MLP_WEIGHTS,
    TinyCheckpoint,
    random_tensors,
    reference_model,
    save_byte_tokenizer,
)
from vllm_kimi_plugin.tools.demo.quantize import compress, decompress, save_packed, scheme_for

TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
# K3's config class reads these with the prefix, and K2.5's without.
VISION = {prefix + name: size for prefix in ("vt_", "") for name, size in TOWER.items()}
PREPROCESSOR = {
    "merge_kernel_size": 2, "temporal_merge_kernel_size": 4, "patch_size": 14, "fixed_output_tokens": None,
    "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "in_patch_limit": 64, "patch_limit_on_one_side": 8,
    "in_patch_limit_each_frame": 64, "in_patch_limit_video": None,
}  # fmt: skip


def save(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": PREPROCESSOR}))
    return folder


def changed(source, folder, change):
    """`change` alters the config and the tensors in place."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    change(config, tensors)
    return save(folder, config, tensors)


def packed_by_its_tool(folder, dialect, dialect_of=None, **quantization):
    """`dialect_of` may give a module another dialect."""
    tensors, generator = random_tensors(folder), torch.Generator().manual_seed(0)
    values, modules = dict(tensors), {}
    for index, name in enumerate(sorted(filter(re.compile(MLP_WEIGHTS).search, tensors))):
        module = name.removesuffix(".weight")
        matrix = packed.load(dialect_of(module) if dialect_of else dialect)[1][index % 3]
        modules[module] = parts = packed.sized(matrix, *tensors.pop(name).shape, generator)
        values[name] = parts.pop("value")
        tensors.update({f"{module}.{part}": tensor for part, tensor in parts.items()})
    attention = "*self_attn*" if "modelopt" in dialect else "re:.*self_attn.*"
    ignore = {"exclude" if "quark" in dialect else "ignore": ["lm_head", attention]}
    if dialect in packed.QWEIGHT:
        ignore = {"dynamic": {"-:.*self_attn.*": {}}, "extra_config": {".*self_attn.*": {"bits": 16}}}
        ignore |= {"modules_to_not_convert": ["self_attn"]} if dialect == "awq" else {}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {**packed.load(dialect)[0], **ignore, **quantization}
    return TinyCheckpoint(save(folder, config, tensors), reference_model(values), modules)


def tiny_qwen3_moe(folder):
    """Write one with INT4 experts, and return it as transformers runs it on their values."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config = Qwen3MoeConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.06, **sizes, **heads)
    torch.manual_seed(0)
    Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    save_byte_tokenizer(folder)
    tensors, scheme = load((folder / "model.safetensors").read_bytes()), scheme_for("int4")
    experts = [name.removesuffix(".weight") for name in tensors if ".experts." in name]
    modules = {module: compress(tensors[f"{module}.weight"], scheme) for module in experts}
    save_packed(folder, tensors, modules, scheme, ["lm_head", r"re:.*mlp\.gate$", "re:.*self_attn.*"])
    tensors |= {f"{module}.weight": decompress(parts, scheme) for module, parts in modules.items()}
    return Qwen3MoeForCausalLM.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def add_mtp_layer(config, tensors):
    """A copy of the last layer, as DeepSeek-V3's checkpoints have one more."""
    config["num_nextn_predict_layers"], hidden, draft = 1, config["hidden_size"], "model.layers.2"
    for name in [name for name in tensors if name.startswith("model.layers.1.")]:
        tensors[name.replace("model.layers.1", draft)] = tensors[name].clone()
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"{draft}.{name}.weight"] = torch.ones(hidden).bfloat16()
    # With embeddings of about this size the target goes mostly by its last token, so the draft is often right.
    tensors["model.embed_tokens.weight"] *= 32
    tensors[f"{draft}.eh_proj.weight"] = 2 * torch.eye(hidden, 2 * hidden).bfloat16()
    tensors[f"{draft}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    config["quantization_config"]["ignore"] += ["re:.*shared_head.*"]


def wrap_as_k25(config, tensors):
    text = dict(config)
    config.clear()
    config.update(
        architectures=["KimiK25ForConditionalGeneration"], model_type="kimi_k25", dtype="bfloat16", text_config=text,
        tie_word_embeddings=False, media_placeholder_token_id=255, vision_config={**VISION, "text_hidden_size": 256,
        "mm_hidden_size": 64},
    )  # fmt: skip
    for name in list(tensors):
        tensors[f"language_model.{name}"] = tensors.pop(name)


def with_media_token(folder):
    """K2.5's vision tower does not start without it."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["<|media_pad|>"] = vocabulary.pop(max(vocabulary, key=vocabulary.get))
    special = Tokenizer.from_str(json.dumps(tokenizer))
    special.add_special_tokens(["<|media_pad|>"])
    special.save(str(folder / "tokenizer.json"))
    return folder
