"""Read back what was built."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PtpcOnlineLinearMethod

from vllm_kimi_plugin.integration.patches.versions import layer_kernels
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.models.parts import Experts, Matrix, Parallelism
from vllm_kimi_plugin.selection.memory import weight_bytes
from vllm_kimi_plugin.settings import Backend


def _backend(method: Any) -> str:
    if not type(method).__module__.startswith("vllm_kimi_plugin.integration.methods."):
        return Backend.STOCK
    return str(method.kernel.layout.backend) if hasattr(method, "kernel") else Backend.FP8_COMPUTE


def _described(model: torch.nn.Module) -> Iterator[tuple[tuple[str, ...], str]]:
    modules = dict(model.named_modules())
    for name, kind, kernel in layer_kernels(model):
        module = modules[name]
        method = module if kind == "attention" else getattr(module, "scheme", None) or module.quant_method
        backend = _backend(method)
        is_vllms = backend in (Backend.STOCK, Backend.FP8_COMPUTE)
        yield (kind, type(method).__name__, backend, kernel if is_vllms else "plugin"), name


def describe_layers(models: Iterable[tuple[str, torch.nn.Module]]) -> list[dict[str, Any]]:
    """One row for each model, kind of layer, class and kernel."""
    names = defaultdict(list)
    for role, model in models:
        for key, name in _described(model):
            names[role, *key].append(name)
    columns = ("model", "kind", "class", "backend", "kernel")
    return [
        {**dict(zip(columns, key, strict=True)), "count": len(found), "example": found[0]}
        for key, found in names.items()
    ]


def _converted_bytes(module: Any, backend: str) -> int:
    method = module.quant_method
    part: Experts | Matrix
    if hasattr(module, "moe_config"):
        moe = module.moe_config
        # Only fp8-compute's weights grow with a hidden size that dispatch rounds up.
        hidden = getattr(method, "hidden", moe.hidden_dim)
        part = Experts(method.dialect, MoEShape(moe.num_local_experts, 1, hidden, method.width))
    else:
        part = Matrix("", method.dialect, tuple(method.part_rows), module.input_size_per_partition, None)
    return weight_bytes(part, Parallelism(), lambda *_: backend, module.params_dtype.itemsize)


def resident_bytes(models: Iterable[torch.nn.Module]) -> int:
    """Once they are loaded, when the plugin's layers have been converted. A draft shares some of its target's."""
    sizes = {}
    for module in (module for model in models for module in model.modules()):
        tensors = list(module.buffers(recurse=False))
        method = getattr(module, "quant_method", None)
        if isinstance(method, Fp8PtpcOnlineLinearMethod):
            # It is built in 16 bits, and rounded as it loads.
            weight = module.get_parameter("weight")
            sizes[id(module)] = weight.numel() + 4 * len(weight)
        elif (backend := _backend(method)) == Backend.STOCK:
            # V4.1's n-gram tables are in the host's memory.
            if not getattr(module, "cpu_offload", False):
                tensors += module.parameters(recurse=False)
        else:
            sizes[id(module)] = _converted_bytes(module, backend)
        sizes.update({id(tensor): tensor.nbytes for tensor in tensors if tensor.is_meta})
    return sum(sizes.values())
