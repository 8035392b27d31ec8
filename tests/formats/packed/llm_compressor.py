"""Have llm-compressor quantize with its own presets, and say what each matrix stands for.

uv run --isolated --no-project --with llmcompressor==0.14.0.1 python tests/formats/packed/llm_compressor.py [MODEL OUT]

Without arguments it packs the matrices that are committed here. With them it writes checkpoints of MODEL into OUT.
It has an environment of its own, because it pins other versions of transformers and compressed-tensors than vLLM.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from make import llama, save, stored_matrices
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

# The preset, the size of its groups, and the format to save in if it is not the tool's own choice.
RECIPES = {
    "w4a16": ("W4A16", 128, None),
    "w4a16-g64": ("W4A16", 64, None),
    "w4a16-asym": ("W4A16_ASYM", 128, None),
    "w4afp8": ("W4AFP8", 128, None),
    "w4afp8-packed": ("W4AFP8", 128, "pack-quantized"),
}


@torch.no_grad()
def write(source, folder, recipe, ignore):
    """Returns each quantized module's weight, in float32."""
    preset, group_size, storage = RECIPES[recipe]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = group_size
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=ignore))
    values = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            # The tool would round each product to bfloat16. Dividing by the scale again gives its codes back.
            zeros = None if scheme.weights.symmetric else module.weight_zero_point
            rounded = fake_quantize(module.weight, module.weight_scale, zeros, scheme.weights)
            values[name] = fake_quantize(rounded.float(), module.weight_scale.float(), zeros, scheme.weights)
    model.save_pretrained(folder, quantization_format=storage)
    return values


def pack_matrices(recipe):
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as folder:
        llama().bfloat16().save_pretrained(source)
        values = write(source, folder, recipe, ["lm_head", "re:.*self_attn.*", "re:.*down_proj"])
        stored = load_file(Path(folder, "model.safetensors"))
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    values = [value for name, value in values.items() if name.endswith("up_proj")]
    save(f"llmc-{recipe}", stored_matrices(stored, values), config)


if __name__ == "__main__":
    for recipe in RECIPES:
        if len(sys.argv) == 1:
            pack_matrices(recipe)
        else:
            folder = Path(sys.argv[2], recipe)
            save_file(write(sys.argv[1], folder, recipe, ["lm_head", r"re:.*mlp\.gate$"]), f"{folder}.safetensors")
            AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(folder)
