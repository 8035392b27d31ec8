"""The tensors that one quantized matrix has in a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.weight import NumberFormat, QuantizedWeight


@dataclass(frozen=True)
class Dialect:
    format: NumberFormat
    codes: str
    codes_dtype: torch.dtype = torch.uint8
    scales: str = "weight_scale"
    tensor_scale: str | None = None
    tensor_scale_divides: bool = False
    unused_scalars: tuple[str, ...] = ()
    """Stored beside the weights, such as the input scale that FP4 activations would need."""
    stores_shape: bool = False
    """Has a `weight_shape` tensor."""
    weight_only: bool = True
    """The checkpoint asks for no rounding of activations."""

    @property
    def codes_per_element(self) -> int:
        return 2 * self.codes_dtype.itemsize

    def to_weight(self, tensors: Mapping[str, Tensor], part_rows: Sequence[int]) -> QuantizedWeight:
        """From matrices fused along their rows. The tensor scale has one entry for each part."""
        codes = tensors[self.codes].view(torch.uint8)
        if self.tensor_scale is None:
            row_scales = codes.new_ones(codes.shape[:-1], dtype=torch.float32)
        else:
            parts = tensors[self.tensor_scale].view(*codes.shape[:-2], len(part_rows))
            parts = parts.reciprocal() if self.tensor_scale_divides else parts
            row_scales = parts.repeat_interleave(torch.tensor(part_rows, device=codes.device), dim=-1)
        return QuantizedWeight(self.format, codes, tensors[self.scales], row_scales)


@dataclass(frozen=True)
class Uncovered:
    """A quantization scheme that maps onto none of the number formats."""

    format: str
    reason: str
    four_bit: bool
