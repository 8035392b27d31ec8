"""The kernels without vLLM: pack a weight, run a linear or MoE layer, and get the reference. See docs/api.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats import FORMATS, INT4, KERNEL_FORMATS, MXFP4, NVFP4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight, scale_dtype
from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu, detect_gpu
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.scales import raised_groups
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import MAX_COLUMNS, MAX_EXPERTS, Activation, LinearShape, MoEShape, Shape
from vllm_kimi_plugin.settings import DRY_RUN, TRITON_BACKENDS, Backend, read_variable
from vllm_kimi_plugin.tuning.defaults import default_schedule

__all__ = [
    "INT4",
    "MXFP4",
    "NVFP4",
    "Activation",
    "Linear",
    "MismatchError",
    "MoE",
    "PluginError",
    "QuantizedWeight",
    "load_linear",
    "load_moe",
    "random_weight",
    "relative_error",
]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SWIGLU = Activation()


def _require(condition: object, message: str) -> None:
    if not condition:
        raise PluginError(message)


def _gpu_for(device: torch.device) -> Gpu:
    if device.type == "cpu":
        is_interpreted = not isinstance(triton.language.sum, triton.JITFunction)
        _require(is_interpreted, "weights on the CPU need TRITON_INTERPRET=1, set before Triton is imported")
        from vllm_kimi_plugin.tools.dryrun.interpreter import fix_interpreter

        fix_interpreter()
        return NAMED_GPUS[read_variable(DRY_RUN) or "mi300x"]
    if device.type == "cuda":
        with torch.cuda.device(device):
            if gpu := detect_gpu():
                return gpu
    raise PluginError(f"{device} is no sm90, gfx942 or gfx950 GPU")


def _check_weight(name: str, weight: QuantizedWeight, dimensions: int, like: QuantizedWeight) -> None:
    """The kernels read raw bytes, so another dtype would give wrong numbers and no error."""
    _require(isinstance(weight, QuantizedWeight), f"{name} must be a QuantizedWeight, and is a {type(weight).__name__}")
    is_taken = weight.format in KERNEL_FORMATS.values()
    _require(is_taken, f"{name} is {weight.format}; the kernels take {', '.join(FORMATS)}")
    _require(weight.codes.ndim == dimensions, f"{name} must have {dimensions} dimensions, and has {weight.codes.ndim}")
    _require(weight.codes.numel(), f"{name} is empty")
    _require(weight.columns <= MAX_COLUMNS, f"{name} has {weight.columns} columns, and the limit is {MAX_COLUMNS}")
    number_format, device = INT4 if weight.format.has_zero_points else weight.format, like.codes.device
    scale_dtypes = dict.fromkeys(scale_dtype(number_format, dtype) for dtype in _DTYPES)
    as_bytes = [torch.uint8]
    parts = {"codes": as_bytes, "scales": scale_dtypes, "row_scales": [torch.float32], "zero_points": as_bytes}
    for (part, dtypes), tensor in zip(parts.items(), weight.tensors, strict=False):
        allowed = " or ".join(map(str, dtypes))
        _require(tensor.dtype in dtypes, f"{name}.{part} must be {allowed}, and is {tensor.dtype}")
        _require(tensor.device == device, f"{name}.{part} is on {tensor.device}, and the rest on {device}")
    _require(weight.zero_points is None or weight.zero_points.max() <= 15, f"{name}.zero_points must be from 0 to 15")


@dataclass(frozen=True)
class _Setup:
    """What a layer's kernels were chosen for."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    layout: Layout
    schedule: tuple[Any, ...]

    @classmethod
    def of(cls, shape: Shape, weight: QuantizedWeight, backend: str, dtype: torch.dtype, repeatable: bool) -> "_Setup":
        _require(backend in TRITON_BACKENDS, f"backend must be {' or '.join(TRITON_BACKENDS)}, and is {backend!r}")
        _require(dtype in _DTYPES, f"dtype must be {' or '.join(map(str, _DTYPES))}, and is {dtype}")
        gpu = _gpu_for(weight.codes.device)
        layout = Layout(weight.format, backend, gpu.arch)
        return cls(shape, dtype, weight.codes.device, layout, default_schedule(gpu, layout, dtype, shape, repeatable))

    def check_input(self, x: Tensor, columns: int) -> None:
        if (x.shape[-1:], x.dtype, x.device) != ((columns,), self.dtype, self.device):
            raise PluginError(
                f"x must be [..., {columns}], {self.dtype}, on {self.device}, "
                f"and is {list(x.shape)}, {x.dtype}, on {x.device}"
            )


class _Layer:
    _setup: _Setup
    _kernel: LinearKernel | MoEKernel

    @property
    def fp8_from_tokens(self) -> int | None:
        """Return the smallest batch that is multiplied in FP8, or None if none is."""
        switch = self._kernel.exact_tokens
        return 1 if self._setup.layout.is_fp8 else switch and switch + 1

    def _keep_exact_if_distorted(self, *weights: QuantizedWeight) -> None:
        kernel = self._kernel
        if kernel.exact_tokens and (groups := sum(raised_groups(weight, kernel.layout) for weight in weights)):
            logger.warning("vllm-kimi: this layer stays exact, since FP8 would distort %d of its groups", groups)
            self._kernel = kernel.always_exact()

    def check(self) -> float:
        """Run the kernels for every batch size against the reference. The largest error, or a `MismatchError`."""
        setup = self._setup
        with torch.cuda.device(setup.device.index if setup.device.type == "cuda" else -1):
            return check_layer(setup.layout, setup.shape, self._kernel.schedule, setup.dtype, setup.device)


class Linear(_Layer):
    """`x @ weight.T`, for a weight of [outputs, inputs]. It keeps only a packed copy, on the weight's device."""

    _kernel: LinearKernel

    def __init__(
        self,
        weight: QuantizedWeight,
        *,
        backend: str = Backend.W4A8,
        dtype: torch.dtype = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> None:
        _check_weight("weight", weight, 2, weight)
        self._shape = LinearShape(weight.rows, weight.columns)
        self._setup = _Setup.of(self._shape, weight, backend, dtype, batch_invariant)
        self._kernel = LinearKernel(self._setup.layout, weight.rows, self._setup.schedule)
        self._keep_exact_if_distorted(weight[None])
        self._weight = self._kernel.pack(weight[None])

    def __call__(self, x: Tensor) -> Tensor:
        self._setup.check_input(x, self._shape.inputs)
        with torch.cuda.device_of(x):
            return self._kernel(x, self._weight)

    def reference(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        """Compute the same in plain torch, rounding where the kernels round."""
        return self._kernel.reference_for(x.shape[:-1].numel()).linear(x, weight)


class MoE(_Layer):
    """`w13` is [experts, 2 * intermediate, hidden], gate rows first, and `w2` is [experts, hidden, intermediate]."""

    _kernel: MoEKernel

    def __init__(
        self,
        w13: QuantizedWeight,
        w2: QuantizedWeight,
        top_k: int,
        *,
        activation: Activation = _SWIGLU,
        backend: str = Backend.W4A8,
        dtype: torch.dtype = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> None:
        _check_weight("w13", w13, 3, w13)
        _check_weight("w2", w2, 3, w13)
        experts, given = len(w13.codes), [len(w2.codes), w2.rows, w2.columns]
        _require(w2.format == w13.format, f"w13 is {w13.format}, and w2 is {w2.format}")
        _require(
            [experts, w13.columns, w13.rows / 2] == given,
            f"w2 of {given} does not follow w13 of {[experts, w13.rows, w13.columns]}",
        )
        _require(experts <= MAX_EXPERTS, f"there are {experts} experts, and the limit is {MAX_EXPERTS}")
        _require(1 <= top_k <= experts, f"top_k must be from 1 to the {experts} experts, and is {top_k}")
        self._shape = MoEShape(experts, top_k, w2.rows, w2.columns, activation)
        self._setup = _Setup.of(self._shape, w13, backend, dtype, batch_invariant)
        self._kernel = MoEKernel(self._setup.layout, activation, self._setup.schedule)
        self._keep_exact_if_distorted(w13, w2)
        self._weights = self._kernel.pack(w13, gated=True), self._kernel.pack(w2)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """For each of [tokens, hidden], the weighted sum of its experts' outputs. An id of -1 adds nothing."""
        self._setup.check_input(x, self._shape.hidden)
        _require(x.ndim == 2, "x must be [tokens, hidden]")
        _require(not topk_ids.is_floating_point(), "topk_ids must be integers; they come after topk_weights")
        for routes in (topk_weights, topk_ids):
            if (routes.shape, routes.device) != ((len(x), self._shape.top_k), x.device):
                raise PluginError(f"topk_weights and topk_ids must be {[len(x), self._shape.top_k]}, on {x.device}")
        out = x.new_empty(x.shape)
        with torch.cuda.device_of(x):
            self._kernel(out, x, *self._weights, topk_weights, topk_ids)
        return out

    def reference(
        self, x: Tensor, w13: QuantizedWeight, w2: QuantizedWeight, topk_weights: Tensor, topk_ids: Tensor
    ) -> Tensor:
        """Compute the same in plain torch, rounding where the kernels round."""
        reference = self._kernel.reference_for(len(x))
        return reference.moe(x, w13, w2, topk_weights, topk_ids, None, self._shape.activation)


def _moved(weight: QuantizedWeight, device: torch.device | str | None) -> QuantizedWeight:
    target = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return weight.map(lambda tensor: tensor.to(target))


def load_linear(folder: str | Path, name: str, *, device: torch.device | str | None = None, **options: Any) -> Linear:
    """Return the checkpoint's module of that name, such as "model.layers.0.mlp.down_proj". See `Linear` for options."""
    from vllm_kimi_plugin.tools.checkpoints import Checkpoint

    return Linear(_moved(Checkpoint(folder).matrix(name), device), **options)


def load_moe(folder: str | Path, layer: int, *, device: torch.device | str | None = None, **options: Any) -> MoE:
    """Return the routed experts of the checkpoint's layer with that number. See `MoE` for options."""
    from vllm_kimi_plugin.tools.checkpoints import Checkpoint

    w13, w2, shape = Checkpoint(folder).experts(layer)
    return MoE(_moved(w13, device), _moved(w2, device), shape.top_k, **{"activation": shape.activation, **options})
