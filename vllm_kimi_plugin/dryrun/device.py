"""A named GPU's choices, computed on the CPU."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from vllm_kimi_plugin.dryrun.interpreter import fix_interpreter
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import NumberFormat, QuantizedWeight
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.kernels.activation import Activation
from vllm_kimi_plugin.kernels.pack import PackedWeight, Packing
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.settings import read_settings


@dataclass(frozen=True)
class _ReferenceKernel:
    format: NumberFormat
    reference: Reference
    description = "dry run on the torch reference"

    def pack(self, weight: QuantizedWeight, gated: bool) -> Packing:
        return Packing(PackedWeight(weight.codes, weight.scales, weight.row_scales), underflows=0)


class _ReferenceLinear(_ReferenceKernel):
    def __call__(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self.reference.linear(x, QuantizedWeight(self.format, *weight)[0])


@dataclass(frozen=True)
class _ReferenceMoE(_ReferenceKernel):
    activation: Activation

    def __call__(self, out: Tensor, x: Tensor, w13: PackedWeight, w2: PackedWeight, *routes: Any) -> None:
        topk_weights, topk_ids, expert_map = routes
        first, second = QuantizedWeight(self.format, *w13), QuantizedWeight(self.format, *w2)
        out.copy_(self.reference.moe(x, first, second, topk_weights, topk_ids, expert_map, self.activation))


class DryRunDevice(Device):
    torch_device = "cpu"

    def gpu(self) -> Gpu:
        return NAMED_GPUS[str(read_settings().dry_run)]

    def stand_in(self, layer: Layer, backend: str) -> _ReferenceKernel | None:
        if backend != "stock" and read_settings().dry_run_kernels == "interpreter":
            return None
        if not isinstance(layer.scheme, Dialect) or layer.uncovered_feature:
            return None  # The reference could not compute it either; vLLM's CPU kernels may.
        reference = Reference(fp8=backend == "w4a8", fnuz=self.gpu().arch.fnuz)
        if isinstance(layer.shape, MoEShape):
            return _ReferenceMoE(layer.scheme.format, reference, layer.shape.activation)
        return _ReferenceLinear(layer.scheme.format, reference)

    def configs_to_check(self, schedule: tuple[Any, ...]) -> tuple[Any, ...]:
        # The interpreter is slow, and has nothing to compile.
        return schedule[-1:]

    def checked_kernel(self, layer: Layer, selection: Any, dtype: torch.dtype, spans_data_parallel: bool) -> Any:
        if isinstance(triton.language.sum, triton.JITFunction):
            raise PluginError("Triton was imported before the dry run began. Set TRITON_INTERPRET=1 as well.")
        fix_interpreter()
        return super().checked_kernel(layer, selection, dtype, spans_data_parallel)
