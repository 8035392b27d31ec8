"""Have GPTQModel and AutoRound quantize a model, and say what each matrix stands for.

uv run --isolated --no-project --with gptqmodel==7.7.0 --with auto-round==0.16.1 --with torchvision \\
    python tests/formats/packed/gptq_tools.py MODEL OUT [RECIPE ...]

It writes a checkpoint of MODEL for each recipe into OUT. With KIMI_RECORD=1, it also cuts the samples that are
committed here out of them. `test_zero_points.py` runs it. The tools pin other libraries than vLLM does.
"""

import json
import os
import sys
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from make import ROWS, save
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

_OVERRIDES = {r"-:.*shared_experts\..*": {}, r"+:.*layers\.0\.mlp\..*": {"group_size": 32, "sym": False}}
_LAYER_CONFIG = {"shared_experts": {"bits": 16}, "layers.0.mlp": {"group_size": 32}}
RECIPES = {
    "gptq": {"group_size": 128, "sym": True, "dynamic": _OVERRIDES},
    "gptq-zp": {"group_size": 64, "sym": False},
    "gptq-v2-zp": {"group_size": 32, "sym": False, "format": "gptq_v2"},
    "awq": {"group_size": 128, "sym": False},
    "auto-round": {"group_size": 128, "sym": True, "layer_config": _LAYER_CONFIG},
    "auto-round-zp": {"group_size": 32, "sym": False},
    "auto-round-awq": {"group_size": 64, "sym": False},
}


def _stored(folder):
    """Each quantized module's tensors."""
    tensors, modules = load_file(folder / "model.safetensors"), defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        modules[module][name] = tensor
    return {module: parts for module, parts in modules.items() if "qweight" in parts}


def _awq_value(qweight, qzeros, scales):
    """By GPTQModel's reader of that packing. Like the others, it would round each product to its scale's dtype."""
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    return dequantize_gemm(qweight, qzeros, scales.float(), 4, len(qweight) // len(scales)).T


def _auto_round_value(reader, **parts):
    columns, (groups, rows) = 8 * len(parts["qweight"]), parts["scales"].shape
    module = import_module(f"auto_round_extension.torch.{reader}")
    layer = module.QuantLinear(4, columns // groups, columns, rows, bias=False)
    layer.load_state_dict(parts)
    return layer.float()(torch.eye(columns)).T


def with_gptqmodel(source, folder, recipe):
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization.config import GPTQConfig

    options = {"bits": 4, "desc_act": False, "device": "cpu", "offload_to_disk": False, **RECIPES[recipe]}
    model = GPTQModel.load(source, GPTQConfig(**options), trust_remote_code=True)
    tokens = torch.randint(256, (2, 128), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]} for row in tokens])
    model.save(str(folder))
    options = {"backend": BACKEND.TORCH, "device": "cpu", "dtype": torch.float16, "trust_remote_code": True}
    modules = GPTQModel.load(str(folder), **options).model.named_modules()
    return {name: one.float().dequantize_weight().T for name, one in modules if hasattr(one, "qweight")}


def with_auto_round(source, folder, recipe):
    from auto_round import AutoRound

    tool = AutoRound(source, scheme="W4A16", iters=0, disable_opt_rtn=True, device_map="cpu", **RECIPES[recipe])
    # GPTQModel's own AWQ cannot take latent attention.
    storage = {"awq": "auto_awq", "auto-round-awq": "auto_round:auto_awq"}.get(recipe, "auto_round")
    Path(tool.quantize_and_save(f"{folder}-written", format=storage)[1]).rename(folder)
    reader = "qlinear_torch" if recipe.endswith("zp") else "qlinear_torch_zp"
    value = _awq_value if recipe.endswith("awq") else partial(_auto_round_value, reader)
    return {module: value(**parts) for module, parts in _stored(folder).items()}


def _sample(folder, values):
    """The first rows of three experts' up projections."""
    stored = _stored(folder)
    for module in [name for name in sorted(values) if ".experts." in name and name.endswith("up_proj")][:3]:
        share = ROWS / len(values[module])
        cut = {name: one[:, : int(share * one.shape[1])] for name, one in stored[module].items() if one.dim() > 1}
        yield {**stored[module], **cut, "value": values[module][:ROWS]}


if __name__ == "__main__":
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # Its default on 2 cores is too few for its own loader.
    source, out, *recipes = sys.argv[1:]
    for recipe in recipes or RECIPES:
        folder, write = Path(out, recipe), with_gptqmodel if recipe.startswith("gptq") else with_auto_round
        values = {name: value.detach().contiguous() for name, value in write(source, folder, recipe).items()}
        save_file(values, f"{folder}.safetensors")
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
        if os.environ.get("KIMI_RECORD"):
            config = json.loads((folder / "config.json").read_text())["quantization_config"]
            save(recipe, _sample(folder, values), {name: one for name, one in config.items() if name != "meta"})
