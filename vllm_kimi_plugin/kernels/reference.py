"""What the kernels must compute, in plain torch, from weights that were never repacked."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.fp8 import fit_to_fp8, fp8_dtype, fp8_max, power_of_two
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.activation import activate_reference
from vllm_kimi_plugin.kernels.operand import SMALLEST_PEAK
from vllm_kimi_plugin.kernels.shapes import Activation


@dataclass(frozen=True)
class Reference:
    """Rounds where the kernels round. For exact arithmetic, give float32 inputs and leave `fp8` off."""

    fp8: bool = False
    fnuz: bool = False

    def round_weight(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        """The float32 matrix that the kernels multiply by."""
        if not self.fp8:
            # FP4 times its scale is exact in 16 bits; INT4's product rounds as it does in any W4A16 kernel.
            rounding = dtype if weight.format.scale_type is None else torch.float32
            return weight.group_values().to(rounding).float().mul_(weight.row_scales[..., None])
        weight = fit_to_fp8(weight)
        shrink = fp8_max(self.fnuz) / fp8_max(False)
        values = weight.group_values().mul_(shrink).to(fp8_dtype(self.fnuz))
        return values.float().mul_(weight.row_scales[..., None] / shrink)

    def receipt(self, weight: QuantizedWeight, dtype: torch.dtype) -> Receipt:
        """What that rounding changes in [experts, N, K]."""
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
        """The hidden values, as float32 [tokens, top_k, intermediate]. `ids` are local."""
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


def _round_hidden(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """To the model's precision. A row that float16 could not hold is first brought below 2**15."""
    if dtype != torch.float16:
        return hidden.to(dtype).float()
    powers = power_of_two((torch.frexp(hidden.abs().amax(-1, keepdim=True)).exponent - 15).clamp(min=0))
    return (hidden / powers).to(dtype) * powers


def local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Negative where no expert here takes the slot."""
    ids = topk_ids.long()
    return ids if expert_map is None else torch.where(ids >= 0, expert_map[ids], -1)


def slots_by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert in use, with the tokens that chose it and which of their choices it was."""
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        yield expert, tokens, choices


def relative_error(result: Tensor, expected: Tensor) -> float:
    """In the Frobenius norm. NaN compares as too large."""
    error = (result.double() - expected.double()).norm() / expected.double().norm()
    return error.nan_to_num(nan=float("inf"), posinf=float("inf")).item()
