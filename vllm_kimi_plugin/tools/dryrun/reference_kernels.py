"""The torch reference, shaped like the plugin's kernels."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from vllm_kimi_plugin.formats import NumberFormat
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.hidden import offer_hidden
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.reference import Reference, local_ids
from vllm_kimi_plugin.kernels.schedule import reads_fp8
from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape, Shape


@dataclass(frozen=True)
class _ReferenceKernel:
    format: NumberFormat
    layout: Layout | None
    """None where it stands in for a kernel of vLLM's, with exact arithmetic."""
    exact_tokens: int | None
    description = "dry run on the torch reference"

    def _reference(self, fp8: bool) -> Reference:
        return Reference.of(self.layout, fp8 or self.layout.is_fp8) if self.layout else Reference()

    @property
    def reference(self) -> Reference:
        return self._reference(self.exact_tokens is not None)

    def reference_for(self, tokens: int) -> Reference:
        return self._reference(reads_fp8(self.exact_tokens, tokens))

    def always_exact(self) -> Self:
        return replace(self, exact_tokens=None)

    def pack(self, weight: QuantizedWeight, gated: bool = False) -> PackedWeight:
        scales = weight.scales if weight.zero_points is None else torch.cat((weight.scales, weight.zero_points), -1)
        return PackedWeight(weight.codes, scales, weight.row_scales)

    def _unpack(self, weight: PackedWeight) -> QuantizedWeight:
        if not self.format.has_zero_points:
            return QuantizedWeight(self.format, *weight)
        scales, zero_points = weight.scales.chunk(2, -1)
        return QuantizedWeight(self.format, weight.words, scales, weight.row_scales, zero_points.byte())


class _ReferenceLinear(_ReferenceKernel):
    def __call__(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self.reference_for(x.shape[:-1].numel()).linear(x, self._unpack(weight)[0])


@dataclass(frozen=True)
class _ReferenceMoE(_ReferenceKernel):
    activation: Activation

    def __call__(
        self, out: Tensor, x: Tensor, w13: PackedWeight, w2: PackedWeight, *routes: Any, tokens: int | None = None
    ) -> None:
        topk_weights, topk_ids, expert_map = routes
        first, second = self._unpack(w13), self._unpack(w2)
        ids, reference = local_ids(topk_ids, expert_map), self.reference_for(len(x) if tokens is None else tokens)
        hidden = reference.gate_up(x, first, ids, self.activation)
        offer_hidden(len(x), lambda slots: reference.round_input(hidden.flatten(0, 1)[slots]))
        out.copy_(reference.down(hidden, second, topk_weights, ids, x.dtype))


def reference_kernel(
    number_format: NumberFormat, shape: Shape, layout: Layout | None, exact_tokens: int | None
) -> _ReferenceKernel:
    if isinstance(shape, MoEShape):
        return _ReferenceMoE(number_format, layout, exact_tokens, shape.activation)
    return _ReferenceLinear(number_format, layout, exact_tokens)
