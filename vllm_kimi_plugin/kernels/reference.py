"""What the kernels must compute, in plain torch, from weights that were never repacked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_kimi_plugin.formats import MXFP4, NVFP4
from vllm_kimi_plugin.formats.fp8 import fit_to_fp8, fp8_dtype, fp8_max, power_of_two, smallest_scale
from vllm_kimi_plugin.formats.number_format import E8M0_BIAS
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.gemm.operand import SMALLEST_PEAK, SMALLEST_POWER
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.activation import activate_reference
from vllm_kimi_plugin.kernels.scales import (
    HALF_FLOOR,
    INT4_FACTORS,
    INT4_UNIT,
    ZERO_POINT_UNIT,
    ZERO_STEP,
    fit_scales,
    store_scales,
    stored_dtype,
)
from vllm_kimi_plugin.kernels.shapes import Activation


@dataclass(frozen=True)
class Reference:
    """Rounds where the kernels round. For exact arithmetic, give float32 inputs and leave `fp8` off."""

    fp8: bool = False
    fnuz: bool = False
    layout: Layout | None = None
    """What the weights were packed for. With it, the ends of each reader's range are modelled too."""

    @classmethod
    def of(cls, layout: Layout, fp8: bool) -> "Reference":
        return cls(fp8, layout.arch.fnuz, layout)

    def round_weight(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """Return the float32 matrix that the kernels multiply by."""
        layout = self.layout
        if self.fp8 and layout and layout.is_adaptive:
            return weight.dequantize() if layout.keeps_fp4 else self._as_fp8(_raised(fit_scales(weight, layout)))
        if self.fp8:
            return self._as_fp8(fit_to_fp8(weight))
        if layout and weight.format != NVFP4:
            operand = layout.operand_dtype(dtype)
            if weight.format.has_zero_points:
                return _with_zero_points(weight, layout, operand)
            if torch.float16 in (operand, stored_dtype(layout, weight.scales.dtype)):
                return _by_way_of_float16(weight, layout, operand)
        # FP4 times its scale is exact in 16 bits; INT4's product rounds as it does in any W4A16 kernel.
        rounding = dtype if weight.format.is_integer else torch.float32
        return weight.group_values().to(rounding).float().mul_(weight.row_scales[..., None])

    def _as_fp8(self, fitted: QuantizedWeight) -> Tensor:
        shrink = fp8_max(self.fnuz) / fp8_max(False)
        values = fitted.group_values().mul_(shrink).to(fp8_dtype(self.fnuz))
        return values.float().mul_(fitted.row_scales[..., None] / shrink)

    def receipt(self, weight: QuantizedWeight, dtype: torch.dtype) -> Receipt:
        """Return what that rounding changes in a weight of [experts, N, K]."""
        chunks = (weight[chunk] for chunk in weight.chunks(1))
        pairs = ((self.round_weight(one, dtype), one.dequantize()) for one in chunks)
        return sum((Receipt.compare(*pair, weight.format.group_size) for pair in pairs), Receipt())

    def round_input(self, x: Tensor) -> Tensor:
        x = x.float()
        if not self.fp8:
            return x
        limit = x.new_tensor(fp8_max(self.fnuz))
        peaks = x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK.value)
        return (x * (limit / peaks)).to(fp8_dtype(self.fnuz)).float() * (peaks / limit)

    def _multiply(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        return self.round_input(x) @ self.round_weight(weight, x.dtype).T

    def linear(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        return self._multiply(x, weight).to(x.dtype)

    def moe(
        self,
        x: Tensor,
        w13: QuantizedWeight,
        w2: QuantizedWeight,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        activation: Activation,
    ) -> Tensor:
        ids = local_ids(topk_ids, expert_map)
        return self.down(self.gate_up(x, w13, ids, activation), w2, topk_weights, ids, x.dtype)

    def gate_up(self, x: Tensor, w13: QuantizedWeight, ids: Tensor, activation: Activation) -> Tensor:
        """Return the hidden values, as float32 [tokens, top_k, intermediate]. `ids` are local."""
        hidden = x.new_zeros(*ids.shape, w13.rows // 2, dtype=torch.float32)
        for expert, tokens, choices in slots_by_expert(ids):
            gate, up = self._multiply(x[tokens], w13[expert]).chunk(2, -1)
            hidden[tokens, choices] = _round_hidden(activate_reference(gate, up, activation), x.dtype)
        return hidden

    def down(
        self, hidden: Tensor, w2: QuantizedWeight, topk_weights: Tensor, ids: Tensor, dtype: torch.dtype
    ) -> Tensor:
        out = hidden.new_zeros(len(hidden), w2.rows)
        for expert, tokens, choices in slots_by_expert(ids):
            product = self.round_input(hidden[tokens, choices]) @ self.round_weight(w2[expert], dtype).T
            out.index_add_(0, tokens, product * topk_weights[tokens, choices, None])
        return out.to(dtype)


def _raised(fitted: QuantizedWeight) -> QuantizedWeight:
    scales = fitted.scales.abs().clamp(min=smallest_scale(fitted.format)).copysign(fitted.scales)
    return replace(fitted, scales=scales)


def _by_way_of_float16(weight: QuantizedWeight, layout: Layout, operand: torch.dtype) -> Tensor:
    """INT4 or MXFP4 where scales or operands are float16, so that groups far below their row's largest lose bits."""
    fitted = fit_scales(weight, layout)
    if weight.format == MXFP4:
        return replace(fitted, scales=fitted.scales.clamp(min=2.0 ** (HALF_FLOOR.value - E8M0_BIAS))).dequantize()
    stored = store_scales(fitted.scales, layout, weight.scales.dtype)
    steps = stored.float() / INT4_FACTORS[stored.dtype] * INT4_UNIT.value
    values = replace(fitted, scales=steps).group_values()
    if stored.dtype == operand and not layout.portable:
        # The FMA subtracts eight steps from the code's product, and those were rounded first.
        values += (8 * steps - (8 * steps).half()).repeat_interleave(weight.format.group_size, -1)
    return values.to(operand).float().mul_(fitted.row_scales[..., None] / INT4_UNIT.value)


def _with_zero_points(weight: QuantizedWeight, layout: Layout, operand: torch.dtype) -> Tensor:
    """The difference is exact, and its product with the stored scale is rounded once."""
    fitted = fit_scales(weight, layout)
    steps = (fitted.scales * INT4_FACTORS[torch.float16]).half().float() * ZERO_STEP.value
    values = replace(fitted, scales=steps).group_values()
    return values.to(operand).float().mul_(fitted.row_scales[..., None] / ZERO_POINT_UNIT.value)


def _round_hidden(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """To the model's precision. For float16, a power of two first brings each row's peak below 2**15."""
    if dtype != torch.float16:
        return hidden.to(dtype).float()
    exponents = torch.frexp(hidden.abs().amax(-1, keepdim=True)).exponent
    powers = power_of_two((exponents - 15).clamp(min=SMALLEST_POWER.value))
    return (hidden / powers).to(dtype) * powers


def local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Negative where no expert here takes the slot."""
    ids = topk_ids.long()
    return ids if expert_map is None else torch.where(ids >= 0, expert_map[ids], -1)


def slots_by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each expert in use, with the tokens that chose it and which of their choices it was."""
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        yield expert, tokens, choices


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Return the relative error in the Frobenius norm. NaN compares as too large."""
    error = (result.double() - expected.double()).norm() / expected.double().norm()
    return error.nan_to_num(nan=float("inf"), posinf=float("inf")).item()
