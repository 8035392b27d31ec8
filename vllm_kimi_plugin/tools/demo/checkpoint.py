"""A random checkpoint with Kimi K2's architecture, small enough for Triton's interpreter."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, PreTrainedTokenizerFast

from vllm_kimi_plugin.tools.demo.quantize import compress, decompress, save_packed, scheme_for

MLP_WEIGHTS = r"mlp\..*_proj\.weight$"

_CONFIG: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.827,
    # The GPUs' MLA kernels need the real head sizes, which are the defaults.
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "max_position_embeddings": 256,
    "initializer_range": 0.06,
}


@dataclass(frozen=True)
class TinyCheckpoint:
    folder: Path
    model: Any
    """In transformers, in float32, with the dequantized weights."""
    packed: dict[str, dict[str, torch.Tensor]]


def save_byte_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE(dict(zip(alphabet, range(256), strict=True)), merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def random_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """In bfloat16. Writes the config and the tokenizer that go with them."""
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as unquantized:
        torch.manual_seed(0)
        model = DeepseekV3ForCausalLM(DeepseekV3Config(**_CONFIG)).to(torch.bfloat16)
        for layer in model.model.layers:
            # Sixteen random heads would drown out the experts, and their faults with them.
            layer.self_attn.o_proj.weight.data /= 8
        # Saving splits the fused experts into the checkpoint's tensors.
        model.save_pretrained(unquantized)
        model.config.save_pretrained(folder)
        save_byte_tokenizer(folder)
        return load_file(Path(unquantized, "model.safetensors"))


def reference_model(tensors: dict[str, torch.Tensor]) -> Any:
    config = DeepseekV3Config(**_CONFIG)
    return DeepseekV3ForCausalLM.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def make_checkpoint(folder: Path, scheme_name: str, quantized: str = MLP_WEIGHTS) -> TinyCheckpoint:
    """`quantized` matches the names of the weights to pack."""
    tensors, scheme = random_tensors(folder), scheme_for(scheme_name)
    ignore = ["lm_head", r"re:.*mlp\.gate$", *(["re:.*self_attn.*"] if quantized == MLP_WEIGHTS else [])]
    names = filter(re.compile(quantized).search, tensors)
    packed = {name.removesuffix(".weight"): compress(tensors[name], scheme) for name in names}
    save_packed(folder, tensors, packed, scheme, ignore)
    tensors.update({f"{module}.weight": decompress(parts, scheme) for module, parts in packed.items()})
    return TinyCheckpoint(folder, reference_model(tensors), packed)
