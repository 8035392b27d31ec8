"""A tiny checkpoint in any dialect, by name."""

import json

from tests.helpers.engine import handmade
from tests.helpers.engine.checkpoints import changed, packed_by_its_tool

# Each one's number format, and the tensors of an expert's matrix.
DIALECTS = {
    "int4": ("int4", "weight_packed weight_scale weight_shape"),
    "mxfp4": ("mxfp4", "weight_packed weight_scale"),
    "nvfp4": ("nvfp4", "weight_packed weight_scale weight_global_scale"),
    "nvfp4-w4a4": ("nvfp4", "weight_packed weight_scale weight_global_scale input_global_scale"),
    "mxfp8": ("mxfp8", "weight weight_scale"),
    "modelopt-nvfp4": ("nvfp4", "weight weight_scale weight_scale_2 input_scale"),
    "modelopt-w4a16": ("nvfp4", "weight weight_scale weight_scale_2"),
    "modelopt-mixed": ("nvfp4", "weight weight_scale weight_scale_2 input_scale"),
    "modelopt-mxfp8": ("mxfp8", "weight weight_scale"),
    "quark-mxfp4": ("mxfp4", "weight weight_scale"),
    "quark-w4a8": ("int4", "weight weight_scale weight_scale_2 weight_zero_point_2"),
    "quark-w8a8": ("fp8-channel", "weight weight_scale"),
    "k3": ("mxfp4", "weight_packed weight_scale"),
    "v4": ("mxfp4", "weight scale"),
    "v4-nvfp4": ("nvfp4", "weight weight_scale weight_scale_2 input_scale"),
    "quark-nvfp4": ("nvfp4", "weight weight_scale weight_scale_2 input_scale_2"),
    "llmc-w4a16": ("int4", "weight_packed weight_scale weight_shape"),
    "llmc-w4a16-g64": ("int4", "weight_packed weight_scale weight_shape"),
    "llmc-w4afp8": ("int4", "weight weight_scale"),
    "llmc-w4afp8-packed": ("int4", "weight_packed weight_scale weight_shape"),
    "llmc-w4a16-asym": ("int4-zp-g128", "weight_packed weight_scale weight_shape weight_zero_point"),
    "gptq": ("int4-fp16-g128", "qweight scales qzeros g_idx"),
    "gptq-zp": ("int4-zp-g64", "qweight scales qzeros g_idx"),
    "gptq-v2-zp": ("int4-zp-g32", "qweight scales qzeros g_idx"),
    "awq": ("int4-zp-g128", "qweight scales qzeros"),
    "auto-round": ("int4-fp16-g128", "qweight scales qzeros"),
    "auto-round-zp": ("int4-zp-g32", "qweight scales qzeros"),
    "auto-round-awq": ("int4-zp-g64", "qweight scales qzeros"),
}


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
