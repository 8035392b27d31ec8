"""A transformers model that rounds where w4a8 does."""

import copy

import torch

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.reference import Reference


def as_weight(parts, number_format):
    codes = parts["weight_packed"].view(torch.uint8)
    row_scales = torch.ones(len(codes)) / parts.get("weight_global_scale", 1)
    return QuantizedWeight(FORMATS[number_format], codes, parts["weight_scale"], row_scales)


def with_w4a8_rounding(checkpoint, number_format, fnuz):
    model, reference = copy.deepcopy(checkpoint.model), Reference(fp8=True, fnuz=fnuz)

    def project(name, x):
        return reference.linear(x, as_weight(checkpoint.packed[name], number_format))

    def mlp(name, x):
        gate, up = project(f"{name}.gate_proj", x), project(f"{name}.up_proj", x)
        return project(f"{name}.down_proj", torch.nn.functional.silu(gate) * up)

    def experts(name, x, ids, weights):
        out = torch.zeros_like(x)
        for token, choice in torch.ones_like(ids).nonzero().tolist():
            out[token] += weights[token, choice] * mlp(f"{name}.{ids[token, choice]}", x[token])
        return out

    for name, module in model.named_modules():
        if name in checkpoint.packed:
            module.forward = lambda x, name=name: project(name, x)
        elif name.endswith(".experts"):
            module.forward = lambda *inputs, name=name: experts(name, *inputs)
    return model
