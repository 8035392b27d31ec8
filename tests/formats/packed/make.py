"""Have ModelOpt and Quark pack a few small matrices, and say what each stands for.

uv run --group packers python tests/formats/packed/make.py

The results are committed, because these tools take a minute to import and change what vLLM does.
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).with_name("samples")
ROWS, COLUMNS, GAINS = 16, 256, (0.04, 0.06, 0.08)


def matrices():
    generator = torch.Generator().manual_seed(0)
    return [(gain * torch.randn(ROWS, COLUMNS, generator=generator)).bfloat16() for gain in GAINS]


def save(name, packed, config=None):
    tensors = {f"{i}.{key}": tensor.contiguous().clone() for i, one in enumerate(packed) for key, tensor in one.items()}
    save_file(tensors, FOLDER / f"{name}.safetensors", config and {"quantization_config": json.dumps(config)})


def modelopt():
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    def nvfp4(matrix):
        packed, scale, scale_2 = NVFP4QTensor.quantize(matrix, 16)
        tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2}
        value = packed.dequantize(dtype=torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: 16})
        return {**tensors, "input_scale": torch.tensor(1.0), "value": value}

    def mxfp8(matrix):
        packed, scale = MXFP8QTensor.quantize(matrix)
        value = packed.dequantize(dtype=torch.float32, scale=scale)
        return {"weight": packed._quantized_data, "weight_scale": scale, "value": value}

    save("modelopt-nvfp4", [nvfp4(matrix.float()) for matrix in matrices()])
    save("modelopt-mxfp8", [mxfp8(matrix.float()) for matrix in matrices()])


@torch.no_grad()
def llama():
    """The matrices are its up projections."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": COLUMNS, "intermediate_size": ROWS, "num_hidden_layers": len(GAINS), "vocab_size": 8}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)).eval()
    for layer, matrix in zip(model.model.layers, matrices(), strict=True):
        layer.mlp.up_proj.weight.copy_(matrix)
    return model


def stored_matrices(stored, values):
    return [
        {"value": value, **{key.rpartition(".")[2]: one for key, one in stored.items() if f".{i}.mlp.up_proj." in key}}
        for i, value in enumerate(values)
    ]


@torch.no_grad()
def quark(name, scheme):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    config = LLMTemplate.get("llama").get_config(scheme, exclude_layers=["lm_head", "*self_attn*", "*down_proj"])
    quantizer = ModelQuantizer(config)
    model = quantizer.quantize_model(llama(), torch.utils.data.DataLoader([torch.arange(8)]))
    modules = [layer.mlp.up_proj for layer in model.model.layers]
    values = [module.get_quant_weight(module.weight).clone() for module in modules]
    with tempfile.TemporaryDirectory() as folder:
        export_safetensors(quantizer.freeze(model), folder)
        stored = load_file(Path(folder, "model.safetensors"))
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    save(name, stored_matrices(stored, values), config)


if __name__ == "__main__":
    modelopt()
    quark("quark-mxfp4", "mxfp4")
    quark("quark-nvfp4", "nvfp4")
    quark("quark-w4a8", "int4_fp8")
    quark("quark-w8a8", "ptpc_fp8")
