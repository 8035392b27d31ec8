"""One call of a layer's kernel, with every row of its result held to the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.moe.activation import activate_reference
from vllm_kimi_plugin.kernels.moe.hidden import Reader, record_hidden
from vllm_kimi_plugin.kernels.reference import Reference, slots_by_expert
from vllm_kimi_plugin.kernels.selfcheck.bounds import Expected, MismatchError, Noise, compare
from vllm_kimi_plugin.kernels.shapes import Activation

_TOKENS_AT_ONCE = 1024
"""Bounds the reference's memory."""
_NUDGE = 0.02
# Gate and up then spread well past V4's limit of 10 and into SiTU's bend at 25.
_CLAMPED_SPREAD = 12.0


def random_tokens(tokens: int, columns: int, generator: torch.Generator) -> Tensor:
    """Return random tokens of different sizes, so that a token with another's scale shows."""
    x = torch.randn(tokens, columns, dtype=torch.float32, device=generator.device, generator=generator)
    return x.mul_(x.new_empty(tokens, 1).uniform_(0.5, 1.5, generator=generator))


def _pieces(tokens: int) -> list[slice]:
    return [slice(start, min(start + _TOKENS_AT_ONCE, tokens)) for start in range(0, tokens, _TOKENS_AT_ONCE)]


def _product(reference: Reference, x: Expected, weight: QuantizedWeight, dtype: torch.dtype) -> Expected:
    """x @ weight.T, where `x` is already rounded, and its spread is the size of each input."""
    values, squares = [], []
    for _, rows in weight[None].chunks(1):
        matrix = reference.round_weight(weight[rows], dtype)
        # In float64, because the process may have allowed TF32.
        values.append((x.values.double() @ matrix.double().T).float())
        squares.append(x.spread.square() @ matrix.square_().T)
    return Expected(torch.cat(values, 1), torch.cat(squares, 1).sqrt_())


def _input_product(reference: Reference, x: Tensor, weight: QuantizedWeight) -> Expected:
    rounded = reference.round_input(x)
    return _product(reference, Expected(rounded, rounded), weight, x.dtype)


def try_linear(run: Callable[[Tensor], Tensor], reference: Reference, x: Tensor, weight: QuantizedWeight) -> float:
    """Return the largest error, or raise."""
    out, noise = run(x), Noise.of_sums(x.dtype, reference.fp8, weight.columns)
    return max(
        compare(_place("output", piece, x), out[piece], _input_product(reference, x[piece], weight), noise)
        for piece in _pieces(len(x))
    )


def _place(stage: str, piece: slice, x: Tensor) -> str:
    return f"the {stage} for {len(x)} tokens" + (f" (rows counted from token {piece.start})" if piece.start else "")


@dataclass(frozen=True)
class ExpertSample:
    """A sample of a layer's experts, as they were before repacking."""

    ids: list[int]
    """As the router names them."""
    w13: QuantizedWeight
    w2: QuantizedWeight
    activation: Activation
    reference: Reference

    def inputs(self, tokens: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
        """Sized so that the liveliest expert reaches the activation's clamps, and none overflows float16."""
        gain = max(float(self.w13[i].dequantize().norm()) for i in range(len(self.ids))) / self.w13.rows**0.5
        spread = 1.0 if self.activation == Activation() else _CLAMPED_SPREAD
        return random_tokens(tokens, self.w13.columns, generator).mul_(spread / max(gain, 1e-2)).to(dtype)

    def places(self, topk_ids: Tensor) -> Tensor:
        """Return each chosen expert's index in the sample, or -1 if it is not in the sample."""
        places = torch.full_like(topk_ids, -1, dtype=torch.int64)
        for place, expert in enumerate(self.ids):
            places.masked_fill_(topk_ids == expert, place)
        return places

    def _hidden(self, x: Tensor, place: int) -> Expected:
        """Its spread is what the spreads of gate and up become through the activation."""
        product = _input_product(self.reference, x, self.w13[place])
        (gate, up), (gate_spread, up_spread) = product.values.chunk(2, 1), product.spread.chunk(2, 1)
        values, change = activate_reference(gate, up, self.activation), torch.zeros_like(gate)
        for gate_step, up_step in ((_NUDGE, _NUDGE), (_NUDGE, -_NUDGE), (-_NUDGE, _NUDGE), (-_NUDGE, -_NUDGE)):
            nudged = activate_reference(gate + gate_step * gate_spread, up + up_step * up_spread, self.activation)
            change = torch.maximum(change, (nudged - values).abs())
        return Expected(values, change / _NUDGE)

    def _stages(
        self, x: Tensor, weights: Tensor, topk_ids: Tensor, read: Reader | None = None, first_token: int = 0
    ) -> tuple[list[tuple[Tensor, Expected]], Expected]:
        """Each expert's hidden values with what they should be, and what the output should be."""
        hiddens, (total, squares) = [], x.new_zeros(2, len(x), self.w2.rows, dtype=torch.float32)
        for place, tokens, choices in slots_by_expert(self.places(topk_ids)):
            hidden = self._hidden(x[tokens], place)
            if read is None:
                operand = Expected(hidden.values, torch.hypot(*hidden))
            else:
                found = read((first_token + tokens) * topk_ids.shape[1] + choices)[:, : self.w2.columns]
                hiddens.append((found, hidden))
                operand = Expected(found, found)
            product = _product(self.reference, operand, self.w2[place], x.dtype)
            factors = weights[tokens, choices, None]
            total.index_add_(0, tokens, product.values * factors)
            # Parts that cancel were each rounded first.
            squares.index_add_(0, tokens, (torch.hypot(*product) * factors).square() / 2)
        return hiddens, Expected(total, squares.sqrt())

    def expected(self, x: Tensor, weights: Tensor, topk_ids: Tensor) -> Expected:
        """Return the expected output, with bounds for a kernel whose hidden values cannot be seen."""
        values, spread = self._stages(x, weights, topk_ids)[1]
        # Where weights resemble each other, their errors add up as the values do, and not as independent terms.
        return Expected(values, torch.hypot(spread, values.square().mean(0).sqrt()))

    def _compare(self, out: Tensor, x: Tensor, weights: Tensor, ids: Tensor, read: Reader) -> float:
        fp8, top_k, errors = self.reference.fp8, ids.shape[1], []
        first = Noise.of_sums(x.dtype, fp8, self.w13.columns)
        # The fused sum rounds a growing total once for each expert.
        second = Noise.of_sums(x.dtype, fp8, self.w2.columns, roundings=1 + top_k / 2)
        for piece in _pieces(len(x)):
            hiddens, total = self._stages(x[piece], weights[piece], ids[piece], read, piece.start)
            for found, hidden in hiddens:
                compare(_place("hidden values", slice(0), x), found, hidden, first, rounded_to_fp8=fp8)
            errors.append(compare(_place("output", piece, x), out[piece], total, second))
        return max(errors)

    def try_kernel(
        self, run: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, weights: Tensor, topk_ids: Tensor
    ) -> float:
        """Return the output's largest error, or raise. Only experts of the sample may be chosen on this rank.

        A tiny error tips a hidden value to the next FP8 number, and the output moves by percents. So the
        hidden values are checked first, and the output is held to what follows from the kernel's own.
        """
        with record_hidden() as pieces:
            out = run(x, weights, topk_ids)
        sizes = [tokens for tokens, _ in pieces]
        if sum(sizes) != len(x):
            raise MismatchError(f"of {len(x)} tokens, the kernels ran {sum(sizes)}")
        splits = (tensor.split(sizes) for tensor in (out, x, weights, topk_ids))
        return max(map(self._compare, *splits, [read for _, read in pieces]))
