"""What a conversion changed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Receipt:
    values: int = 0
    underflows: int = 0
    """Values that were not zero and now are."""
    squared_error: float = 0.0
    squared_norm: float = 0.0

    @classmethod
    def compare(cls, converted: Tensor, exact: Tensor) -> "Receipt":
        def squares(tensor: Tensor) -> float:
            return float(torch.linalg.vector_norm(tensor, dim=-1).double().square().sum())

        underflows = int(((converted == 0) & (exact != 0)).sum())
        return cls(exact.numel(), underflows, squares(converted - exact), squares(exact))

    def __add__(self, other: "Receipt") -> "Receipt":
        return Receipt(
            self.values + other.values,
            self.underflows + other.underflows,
            self.squared_error + other.squared_error,
            self.squared_norm + other.squared_norm,
        )

    @property
    def exact(self) -> bool:
        return not self.squared_error and not self.underflows

    @property
    def relative_error(self) -> float:
        """In the Frobenius norm."""
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0
