"""A 4-bit matrix, independent of the checkpoint it came from and the GPU it goes to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class NumberFormat:
    name: str
    group_size: int
    values: tuple[float, ...]
    """What each of the 16 codes stands for, before scaling."""
    scale_dtype: torch.dtype | None
    """None where scales are stored in the model's dtype."""
    decode_scales: Callable[[Tensor], Tensor]
    """Stored group scales to float32."""

    @property
    def largest(self) -> float:
        return max(map(abs, self.values))

    @property
    def smallest(self) -> float:
        return min(abs(value) for value in self.values if value)

    def decode(self, codes: Tensor) -> Tensor:
        """[..., n] bytes to [..., 2n] unscaled float32 values."""
        values = torch.tensor(self.values, dtype=torch.float32, device=codes.device)
        pairs = torch.cartesian_prod(values, values).flip(1)
        return torch.nn.functional.embedding(codes.int(), pairs).flatten(-2)


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[..., n, k] = value of the code * scale of its group * scale of its row."""

    format: NumberFormat
    codes: Tensor
    """uint8 [..., N, K / 2]; the even column is the low nibble."""
    scales: Tensor
    """[..., N, K / group_size], as the format stores them."""
    row_scales: Tensor
    """float32 [..., N]. Per-tensor scales go here, so fused matrices keep their own."""

    def __post_init__(self) -> None:
        rows, groups = self.codes.shape[:-1], self.columns / self.format.group_size
        if self.scales.shape != (*rows, groups) or self.row_scales.shape != rows:
            raise ValueError(
                f"{self.format.name} codes of shape {tuple(self.codes.shape)} need one scale per "
                f"{self.format.group_size} weights and one per row, but the scales have shapes "
                f"{tuple(self.scales.shape)} and {tuple(self.row_scales.shape)}"
            )

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def columns(self) -> int:
        return 2 * self.codes.shape[-1]

    def __getitem__(self, index: int | slice | tuple[slice, slice] | None) -> "QuantizedWeight":
        """Index the dimensions before K."""
        return QuantizedWeight(self.format, self.codes[index], self.scales[index], self.row_scales[index])

    def group_values(self) -> Tensor:
        """float32 [..., N, K]: the weights before their row scales."""
        values = self.format.decode(self.codes).unflatten(-1, (-1, self.format.group_size))
        return values.mul_(self.format.decode_scales(self.scales)[..., None]).flatten(-2)

    def dequantize(self) -> Tensor:
        return self.group_values().mul_(self.row_scales[..., None])
