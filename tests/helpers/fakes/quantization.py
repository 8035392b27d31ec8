"""A `quantization_config` in each dialect, shaped as the published ones are."""

DENSE = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*", "re:.*lm_head"]


def compressed(storage, weights, inputs=None, ignore=("lm_head",)):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage,
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def _numbers(kind, bits, strategy, group_size=None, **others):
    return {"type": kind, "num_bits": bits, "strategy": strategy, "group_size": group_size, **others}


def modelopt(algorithm, ignore=("lm_head",), **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": list(ignore), **others}


def quark(weight, inputs, exclude=("lm_head",)):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": list(exclude),
        "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    }


def _spec(dtype, qscheme, dynamic=False, **others):
    return {"dtype": dtype, "qscheme": qscheme, "is_dynamic": dynamic, "symmetric": True, **others}


_NVFP4 = _numbers("float", 4, "tensor_group", 16)
_MX = {"group_size": 32, "scale_format": "e8m0", "ch_axis": -1}
_FP8_SCALES = _spec("fp8_e4m3", "per_tensor", is_scale_quant=True)
_E8M0 = {"scale_dtype": "torch.uint8"}
_V4 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_AUTO_ROUND = {
    "quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True, "data_type": "int",
    "packing_format": "auto_round:auto_gptq",
}  # fmt: skip

CONFIGS = {
    "int4": compressed("pack-quantized", _numbers("int", 4, "group", 32)),
    "int4-g64": compressed("pack-quantized", _numbers("int", 4, "group", 64)),
    "int4-g128": compressed("pack-quantized", _numbers("int", 4, "group", 128)),
    "int4-zp": compressed("pack-quantized", _numbers("int", 4, "group", 128, symmetric=False)),
    "gptq": _GPTQ,
    "gptq-zp": {**_GPTQ, "sym": False, "group_size": 64},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
    "auto-round": _AUTO_ROUND,
    "auto-round-awq": {**_AUTO_ROUND, "sym": False, "packing_format": "auto_round:auto_awq"},
    "w4afp8": compressed(
        "pack-quantized", _numbers("int", 4, "group", 128), _numbers("float", 8, "token", dynamic=True)
    ),
    "mxfp4": compressed("mxfp4-pack-quantized", _numbers("float", 4, "group", 32, **_E8M0)),
    "nvfp4-a16": compressed("nvfp4-pack-quantized", _NVFP4),
    "nvfp4": compressed("nvfp4-pack-quantized", _NVFP4, {**_NVFP4, "dynamic": "local"}),
    "mxfp8": compressed(
        "mxfp8-quantized",
        _numbers("float", 8, "group", 32, **_E8M0),
        _numbers("float", 8, "group", 32, dynamic=True, **_E8M0),
    ),
    "fp8-block": compressed(
        "float-quantized",
        _numbers("float", 8, "block", block_structure=[128, 128]),
        _numbers("float", 8, "group", 128, dynamic=True),
    ),
    "fp8-channel": compressed(
        "float-quantized", _numbers("float", 8, "channel"), _numbers("float", 8, "token", dynamic=True)
    ),
    "modelopt-nvfp4": modelopt("NVFP4"),
    "modelopt-nvfp4-a16": modelopt("W4A16_NVFP4"),
    "modelopt-mxfp8": modelopt("MXFP8"),
    "quark-mxfp4": quark(_spec("fp4", "per_group", **_MX), _spec("fp4", "per_group", True, **_MX)),
    "quark-nvfp4": quark(
        [_spec("fp4", "per_group", group_size=16, ch_axis=-1), _FP8_SCALES],
        [_spec("fp4", "per_group", True, group_size=16, ch_axis=-1), _FP8_SCALES],
    ),
    "quark-w4a8": quark(
        [_spec("fp8_e4m3", "per_tensor"), _spec("int4", "per_channel", ch_axis=0)],
        _spec("fp8_e4m3", "per_tensor", True),
    ),
    "quark-w8a8": quark(_spec("fp8_e4m3", "per_channel", ch_axis=0), _spec("fp8_e4m3", "per_channel", True, ch_axis=1)),
    "fp8": _V4,
    "v4-nvfp4": {
        **_V4,
        "moe_quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "mtp.*"],
    },
}
