"""The torch reference, shaped like the plugin's kernels."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_kimi_plugin.formats import NumberFormat
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.hidden import offer_hidden
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.reference import Reference, local_ids
from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape, Shape


@dataclass(frozen=True)
class _ReferenceKernel:
    format: NumberFormat
    reference: Reference
    description = "dry run on the torch reference"

    def pack(self, weight: QuantizedWeight, gated: bool = False) -> PackedWeight:
        return PackedWeight(weight.codes, weight.scales, weight.row_scales)


class _ReferenceLinear(_ReferenceKernel):
    def __call__(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self.reference.linear(x, QuantizedWeight(self.format, *weight)[0])


@dataclass(frozen=True)
class _ReferenceMoE(_ReferenceKernel):
    activation: Activation

    def __call__(self, out: Tensor, x: Tensor, w13: PackedWeight, w2: PackedWeight, *routes: Any) -> None:
        topk_weights, topk_ids, expert_map = routes
        first, second = QuantizedWeight(self.format, *w13), QuantizedWeight(self.format, *w2)
        ids = local_ids(topk_ids, expert_map)
        hidden = self.reference.gate_up(x, first, ids, self.activation)
        offer_hidden(len(x), lambda slots: self.reference.round_input(hidden.flatten(0, 1)[slots]))
        out.copy_(self.reference.down(hidden, second, topk_weights, ids, x.dtype))


def reference_kernel(number_format: NumberFormat, shape: Shape, fp8: bool, fnuz: bool) -> _ReferenceKernel:
    if isinstance(shape, MoEShape):
        return _ReferenceMoE(number_format, Reference(fp8, fnuz), shape.activation)
    return _ReferenceLinear(number_format, Reference(fp8, fnuz))
