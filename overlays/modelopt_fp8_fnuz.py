"""Convert ModelOpt's FP8 experts to FNUZ, as vLLM's other FP8 methods do."""

from types import ModuleType
from typing import Any

import torch

from vllm_kimi_plugin.overlays.overlay import Overlay, UnrecognizedError, before_processing, source_of


def _probe(module: ModuleType) -> bool:
    source = source_of(module.ModelOptFp8MoEMethod)
    if "fnuz" in source.lower():
        return False
    if "process_fp8_weight_tensor_strategy_moe" not in source or "w13_input_scale" not in source:
        raise UnrecognizedError("ModelOptFp8MoEMethod processes its weights in another way")
    return True


def _fix(module: ModuleType) -> None:
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import normalize_e4m3fn_to_e4m3fnuz
    from vllm.model_executor.utils import replace_parameter

    def to_fnuz(_method: Any, layer: Any) -> None:
        for prefix in ("w13", "w2"):
            names = [f"{prefix}_{name}" for name in ("weight", "weight_scale", "input_scale")]
            tensors = [getattr(layer, name).data for name in names]
            if tensors[0].dtype == torch.float8_e4m3fn:
                for name, tensor in zip(names, normalize_e4m3fn_to_e4m3fnuz(*tensors), strict=True):
                    replace_parameter(layer, name, tensor)

    before_processing(module.ModelOptFp8MoEMethod, to_fnuz)


OVERLAY = Overlay(
    name="modelopt-fp8-fnuz",
    targets=("vllm.model_executor.layers.quantization.modelopt",),
    fault="ModelOpt's FP8 experts keep OCP weights and scales on an FNUZ GPU, which clips their largest values",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/layers/quantization/modelopt.py",
    delete_when="the oldest supported vLLM converts in ModelOptFp8MoEMethod",
    probe=_probe,
    fix=_fix,
    fnuz_only=True,
)
