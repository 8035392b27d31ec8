"""What a conversion changed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LOST = 0.25
"""A group that is off by this share of its size is lost. Rounding to a normal FP8 number costs at most 1/16."""


def _group_sizes(tensor: Tensor, group_size: int) -> Tensor:
    """Sums of magnitudes, since the squares of a small group's values could underflow."""
    if missing := -tensor.shape[-1] % group_size:
        tensor = torch.nn.functional.pad(tensor, (0, missing))
    return tensor.abs().unflatten(-1, (-1, group_size)).sum(-1)


@dataclass(frozen=True)
class Receipt:
    values: int = 0
    underflows: int = 0
    """Values that were not zero and now are."""
    squared_error: float = 0.0
    squared_norm: float = 0.0
    lost_groups: int = 0
    """Scale groups that are over 25% off. They are too small to show in the relative error."""

    @classmethod
    def compare(cls, converted: Tensor, exact: Tensor, group_size: int = 16) -> "Receipt":
        def squares(tensor: Tensor) -> float:
            return float(torch.linalg.vector_norm(tensor, dim=-1).double().square().sum())

        errors = converted - exact
        error_sizes = _group_sizes(errors, group_size)
        if not error_sizes.any():
            return cls(exact.numel(), squared_norm=squares(exact))
        underflows = int(torch.count_nonzero(converted.logical_not() & exact.bool()))
        lost_groups = int((error_sizes > _LOST * _group_sizes(exact, group_size)).sum())
        return cls(exact.numel(), underflows, squares(errors), squares(exact), lost_groups)

    def __add__(self, other: "Receipt") -> "Receipt":
        return Receipt(
            self.values + other.values,
            self.underflows + other.underflows,
            self.squared_error + other.squared_error,
            self.squared_norm + other.squared_norm,
            self.lost_groups + other.lost_groups,
        )

    @property
    def exact(self) -> bool:
        return not (self.squared_error or self.underflows or self.lost_groups)

    @property
    def relative_error(self) -> float:
        """Return the relative error in the Frobenius norm."""
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0
