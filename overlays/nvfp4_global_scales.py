"""Give an NVFP4 expert's gate and up one global scale, since vLLM's kernels take the gate's for both."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.overlays.overlay import Overlay, UnrecognizedError, before_processing, source_of

_QUANTIZATION = "vllm.model_executor.layers.quantization"
_CLASSES = {
    f"{_QUANTIZATION}.modelopt": "ModelOptNvFp4FusedMoE",
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4": (
        "CompressedTensorsW4A4Nvfp4MoEMethod"
    ),
    f"{_QUANTIZATION}.quark.quark_moe": "QuarkNvfp4MoEMethod",
}


def _probe(module: ModuleType) -> bool:
    source = source_of(getattr(module, _CLASSES[module.__name__]))
    takes_the_gates = any(
        f"w13_{name}[:, 0].contiguous()" in source for name in ("weight_scale_2", "weight_global_scale")
    )
    if takes_the_gates != ("must match w3_weight" in source):
        raise UnrecognizedError("the global scales are handled in another way")
    return takes_the_gates


def _merge_scales(method: Any, layer: Any) -> None:
    # Humming reads both scales.
    if not method.moe.is_act_and_mul or method.nvfp4_backend.name == "HUMMING":
        return
    divides = hasattr(layer, "w13_weight_global_scale")
    input_name = "input_scale_2" if hasattr(layer, "w2_input_scale_2") else "input_scale"
    names = ("weight_global_scale", "input_global_scale") if divides else ("weight_scale_2", input_name)
    stored: Tensor = getattr(layer, f"w13_{names[0]}").data
    if stored.dim() != 2 or torch.equal(stored[:, 0], stored[:, 1]):
        return
    multipliers = stored.reciprocal() if divides else stored.clone()

    is_linear_in_up = method.moe.activation.value == "silu" and not (layer.swiglu_limit or method.moe.swiglu_limit)
    if is_linear_in_up:
        # Exact: what up loses, the down projection makes good.
        common, ratio = multipliers[:, :1], stored[:, 1] / stored[:, 0]
        getattr(layer, f"w2_{names[0]}").data.mul_(ratio)
        input_scale = getattr(layer, f"w2_{names[1]}").data
        if input_scale.shape == ratio.shape:
            input_scale.div_(ratio)
    else:
        # Folded into the block scales of the half with the smaller multiplier, which rounds them again.
        common, blocks = multipliers.amax(1, keepdim=True), layer.w13_weight_scale.data
        for expert_blocks, factors in zip(blocks, multipliers / common, strict=True):
            expert_blocks.copy_((expert_blocks.float().unflatten(0, (2, -1)) * factors[:, None, None]).flatten(0, 1))
    stored.copy_(common.reciprocal() if divides else common)


OVERLAY = Overlay(
    name="nvfp4-global-scales",
    targets=tuple(_CLASSES),
    fault="NVFP4 experts use the gate's global scale for up too, with only a warning",
    upstream="https://github.com/vllm-project/vllm/issues/54974",
    delete_when="the oldest supported vLLM keeps both scales",
    probe=_probe,
    fix=lambda module: before_processing(getattr(module, _CLASSES[module.__name__]), _merge_scales),
)
