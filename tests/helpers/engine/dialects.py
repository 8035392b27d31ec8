"""A tiny checkpoint in any dialect, by name."""

import json

from tests.helpers.engine import handmade
from tests.helpers.engine.checkpoints import changed, packed_by_its_tool


def modelopt_mixed(folder):
    """NVFP4 experts and MXFP8 dense layers, described in the second file only."""
    checkpoint = packed_by_its_tool(
        folder, "modelopt-nvfp4", lambda name: "modelopt-nvfp4" if ".experts." in name else "modelopt-mxfp8"
    )
    layers = {name: {"quant_algo": "MXFP8"} for name in checkpoint.packed if ".experts." not in name}
    layers["model.layers.1.mlp.experts"] = {"quant_algo": "NVFP4", "group_size": 16}
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": quantization})
    )
    return changed(folder, folder / "mixed", lambda config, _: config.pop("quantization_config")), checkpoint.model


def modelopt_w4a16(folder):
    def drop_input_scales(_config, tensors):
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]

    checkpoint = packed_by_its_tool(folder, "modelopt-nvfp4", quant_algo="W4A16_NVFP4")
    return changed(folder, folder / "w4a16", drop_input_scales), checkpoint.model


def make(tiny, folder, dialect):
    if dialect == "k3":
        handmade.kimi_k3(folder, width=128)
    elif dialect.startswith("v4"):
        handmade.deepseek_v4(folder, "fp8" if dialect == "v4" else dialect)
    elif dialect in ("modelopt-mixed", "modelopt-w4a16"):
        return (modelopt_mixed if dialect == "modelopt-mixed" else modelopt_w4a16)(folder)
    else:
        has_a_tool = dialect.startswith(("modelopt", "quark", "llmc", "gptq", "awq", "auto-round"))
        made = packed_by_its_tool(folder, dialect) if has_a_tool else tiny(dialect)
        return made.folder, made.model
    return folder, None
