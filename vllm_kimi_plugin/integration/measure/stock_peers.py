"""vLLM's kernels as contenders for `bench`, `tune` and a first start."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.dialects import compressed_tensors, deepseek_v4, gptq
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.weight import QuantizedWeight, decode_codes
from vllm_kimi_plugin.integration.asking import read_back
from vllm_kimi_plugin.integration.deployment import vllm_switches
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.lone_layer import lone_layer, run_experts
from vllm_kimi_plugin.integration.methods.build import fp8_method, stock_method
from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.models.parts import Family, family_of
from vllm_kimi_plugin.selection.aiter import precision_variables
from vllm_kimi_plugin.selection.backend import Candidate, contenders
from vllm_kimi_plugin.selection.request import AITER, Deployment, Layer
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel, is_same_library
from vllm_kimi_plugin.settings import FP8, TRITON_BACKENDS, Backend, Settings
from vllm_kimi_plugin.tuning.timing.problem import DTYPE, Problem
from vllm_kimi_plugin.tuning.timing.race import Contender, Run

_WEIGHTS: dict[Any, tuple[str, dict[str, Any]]] = {
    INT4: ("pack-quantized", {"type": "int", "strategy": "group"}),
    MXFP4: ("mxfp4-pack-quantized", {"type": "float", "strategy": "group", "scale_dtype": "torch.uint8"}),
    NVFP4: ("nvfp4-pack-quantized", {"type": "float", "strategy": "tensor_group"}),
}


def _group(problem: Problem) -> dict[str, Any]:
    """Published NVFP4 checkpoints are mostly W4A4."""
    storage, weights = _WEIGHTS[INT4 if problem.format.is_integer else problem.format]
    weights = {**weights, "num_bits": 4, "group_size": problem.format.group_size, "symmetric": True}
    inputs = {**weights, "dynamic": "local"} if problem.format == NVFP4 else None
    return {"targets": ["Linear"], "format": storage, "weights": weights, "input_activations": inputs}


def _awq_config(problem: Problem) -> dict[str, Any]:
    return {"quant_method": gptq.AWQ, "bits": 4, "group_size": problem.format.group_size, "zero_point": True}


def usual_layer(problem: Problem) -> Layer:
    """Return the layer in the dialect that its format and shape are published in, or else in compressed-tensors'."""
    if problem.format.has_zero_points:  # vLLM lets Humming take AWQ's, and not those of compressed-tensors.
        return Layer(gptq.classify(gptq.AWQ, _awq_config(problem)), problem.shape)  # type: ignore[arg-type]
    if problem.format == MXFP4 and isinstance(problem.shape, MoEShape):
        is_v4 = family_of(problem.shape) == Family.DEEPSEEK_V4
        return Layer(deepseek_v4.NATIVE if is_v4 else compressed_tensors.KIMI_K3, problem.shape)
    return Layer(compressed_tensors.classify(_group(problem)), problem.shape)


def _stock_config(problem: Problem, layer: Layer) -> Any:
    name, config = "compressed-tensors", {"format": _group(problem)["format"], "config_groups": {"0": _group(problem)}}
    if layer.source == "kimi-k3":
        name = "mxfp4"
    elif layer.source == gptq.AWQ:
        name, config = "auto_awq", _awq_config(problem)
    elif layer.source == "deepseek-v4":
        name = "deepseek_v4_fp8"
        config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    # The plugin's subclass may be the one that is registered.
    stock = next(cls for cls in get_quantization_config(name).__mro__ if cls.__module__.startswith("vllm."))
    return stock.from_config(config)


def _awq_words(numbers: Tensor) -> Tensor:
    """Pack 4-bit numbers [N, columns] into words [columns, N / 8], whose nibbles hold rows 0 2 4 6 1 3 5 7."""
    ordered = numbers.byte().T.unflatten(1, (-1, 4, 2)).mT.flatten(1)
    return (ordered[:, 0::2] | ordered[:, 1::2] << 4).contiguous().view(torch.int32)


def _tensors(weight: QuantizedWeight, dialect: Dialect) -> dict[str, Tensor]:
    if weight.zero_points is not None:
        words = _awq_words(decode_codes(weight.format, weight.codes))
        return {"qweight": words, "qzeros": _awq_words(weight.zero_points), "scales": weight.scales.T}
    codes = weight.codes.view(getattr(torch, dialect.codes_type))
    scalars = {"weight_global_scale": 1 / weight.row_scales[:1], "input_global_scale": weight.row_scales.new_ones(1)}
    return {dialect.codes: codes, "weight_scale": weight.scales, **(scalars if weight.format == NVFP4 else {})}


def _fill(module: Any, problem: Problem, dialect: Dialect) -> None:
    if not isinstance(problem.shape, MoEShape):
        for name, tensor in _tensors(problem.weights[0], dialect).items():
            getattr(module, name).weight_loader(getattr(module, name), tensor)
        return
    (w13, w2), width = problem.weights, problem.shape.intermediate
    for expert in range(problem.shape.local_experts):
        for shard, weight in (("w1", w13[expert, :width]), ("w3", w13[expert, width:]), ("w2", w2[expert])):
            for name, tensor in _tensors(weight, dialect).items():
                full_name = ("w2_" if shard == "w2" else "w13_") + name
                parameter = getattr(module, full_name)
                parameter.weight_loader(parameter, tensor, full_name, shard, expert)


def _load(problem: Problem, candidate: Candidate) -> Run:
    layer = usual_layer(problem)
    stock = _stock_config(problem, layer)
    build_stock = stock.get_quant_method

    def get_quant_method(module: Any, prefix: str) -> Any:
        if candidate.backend == Backend.STOCK:
            return stock_method(layer, module, candidate, partial(build_stock, module, prefix))
        return fp8_method(layer, module, candidate.kernel, lambda _name: lambda _receipt: None)[0]

    stock.get_quant_method = get_quant_method
    with torch.device(problem.device), set_default_torch_dtype(DTYPE):
        module = lone_layer(problem.shape, stock, "layer.experts" if layer.is_moe else "layer", DTYPE)
    built = read_back(module).kernel
    if candidate.backend == Backend.STOCK and not is_same_library(built, candidate.kernel):
        raise PluginError(f"vLLM built {built} in its place")
    assert isinstance(layer.scheme, Dialect)
    _fill(module, problem, layer.scheme)
    with set_default_torch_dtype(DTYPE):
        module.quant_method.process_weights_after_loading(module)
    return (lambda batch: run_experts(module, *batch)) if layer.is_moe else (lambda batch: module(batch.x)[0])


def _fresh_workspace(device: str) -> None:
    reset_workspace_manager()
    init_workspace_manager(torch.device(device))


def stock_peers(
    problem: Problem, others: Sequence[str] = (), default: str | None = None, precision: str = FP8
) -> list[Contender]:
    """Return vLLM's kernels as contenders, with its own choice first. Use them within `lone_engine`."""
    layer, device = usual_layer(problem), Device.current
    # Whether the whole model's expanded weights fit is for the selector to say, later.
    deployment = Deployment.of(
        device.gpu(), Settings(precision=precision), device.has_aiter(), vllm_switches(),
        deep_gemm=device.has_deep_gemm(), expanded_bytes=0,
    )  # fmt: skip
    # As in an engine, or AITER would be timed with 4-bit activations and then serve with FP8 ones.
    if variables := precision_variables([layer], deployment, os.environ):
        os.environ.update(variables)
        compat.refresh_aiter_flags()
    ours = TRITON_BACKENDS
    candidates = {one.name: one for one in contenders(layer, deployment) if one.accepted and one.backend not in ours}
    for kernel in others:
        candidates.setdefault(kernel, Candidate(Backend.STOCK, kernel, True, "", steered=True))
    # A checkpoint in another dialect than the usual one may get another kernel.
    if default and default not in ours:
        kernel = VllmKernel.FLASHINFER_CUTLASS if default == VllmKernel.FLASHINFER else default
        candidates.setdefault(default, Candidate(Backend.STOCK, kernel, True, "", steered=True))
    free_scratch = partial(_fresh_workspace, problem.device)
    return [
        Contender(name, partial(_load, problem, one), free_scratch=free_scratch) for name, one in candidates.items()
    ]


def _model_config(folder: Path) -> ModelConfig:
    """vLLM's layers read the dtype and the options of a model. This one is never built."""
    model = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    (folder / "config.json").write_text(json.dumps(model))
    return ModelConfig(str(folder), dtype=DTYPE, skip_tokenizer_init=True)


@contextmanager
def lone_engine(device: str) -> Iterator[None]:
    """Set up as much of an engine as a layer needs, for the length of the block."""
    if Device.current.has_aiter():
        os.environ.setdefault(AITER, "1")
        compat.refresh_aiter_flags()
    config = VllmConfig()
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            distributed.initialize_model_parallel(backend="gloo")
            config.model_config = _model_config(Path(folder))
            _fresh_workspace(device)
            with set_forward_context(None, config):
                yield
        finally:
            reset_workspace_manager()
            distributed.cleanup_dist_env_and_memory()
