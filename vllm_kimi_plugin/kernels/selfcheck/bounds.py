"""How far a right result can be from its reference.

Each error is measured against the size of the terms that made that number. Rounding is then about the same
everywhere, in a dead row as beside an outlier, so that a single row or column can be held to a limit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.fp8 import OCP_MAX, OCP_MIN_NORMAL, power_of_two
from vllm_kimi_plugin.kernels.reference import relative_error

# Tensor cores truncate as they add, so their error grows with the number of terms. Hopper keeps 13 bits of an FP8 sum.
_FP8_ERROR, _FP8_ERROR_PER_TERM, _ERROR_PER_TERM = 1e-3, 3e-7, 4e-9
_FLOAT32_ERROR = 2e-5
# Below these, an error has no effect: as a share of its row's size, and outright.
_NEGLIGIBLE_SHARE, _NEGLIGIBLE = 1e-2, 1e-12


class MismatchError(RuntimeError):
    pass


class Expected(NamedTuple):
    values: Tensor
    """float32 [rows, columns]"""
    spread: Tensor
    """The root of the summed squares of each value's terms."""

    def sizes(self, dtype: torch.dtype) -> Tensor:
        sizes = torch.hypot(self.values, self.spread)
        return sizes + _NEGLIGIBLE_SHARE * sizes.mean(1, keepdim=True) + max(_NEGLIGIBLE, torch.finfo(dtype).tiny)


class Noise(NamedTuple):
    """What right kernels may show."""

    dtype: torch.dtype
    scatter: float
    """The root mean square of the errors."""
    drift: float
    """How far the gain may be from 1."""

    @classmethod
    def of_sums(cls, dtype: torch.dtype, fp8: bool, terms: int, roundings: float = 1) -> "Noise":
        """Return the noise in sums of `terms` products, which are rounded to `dtype` that many times."""
        rounding = torch.finfo(dtype).eps / 4 + _FLOAT32_ERROR
        truncation = _FP8_ERROR + terms * _FP8_ERROR_PER_TERM if fp8 else terms * _ERROR_PER_TERM
        return cls(dtype, rounding * roundings**0.5 + truncation, 2 * (rounding + truncation))

    def limit(self, count: int) -> float:
        """Return the limit for the root mean square of `count` errors. A few stray further than many."""
        return float(self.scatter * (2 + 10 / count**0.5))


def _nearest_fp8(values: Tensor, peaks: Tensor) -> Tensor:
    """On the grid of rows with those peaks. It goes on above them, so that a peak that is too low shows."""
    unit = peaks.clamp(min=_NEGLIGIBLE) / OCP_MAX
    steps = power_of_two(torch.frexp((values / unit).abs().clamp(min=OCP_MIN_NORMAL)).exponent - 4) * unit
    return (values / steps).round() * steps


def _shares(errors: Tensor, values: Tensor, noise: Noise, excess: Tensor) -> list[tuple[float, str]]:
    """Each measure as a share of its limit, and in words. All tensors are in units of the values' sizes."""
    shares = []
    for name, dim in (("row", 1), ("column", 0)):
        worst, index = excess.square().mean(dim).sqrt().max(0)
        limit = noise.limit(excess.shape[dim])
        shares.append((float(worst) / limit, f"{name} {int(index)} is {worst:.2%} off ({limit:.2%} is allowed)"))
    if energy := float(values.square().sum()):
        products = errors * values
        gain = float(products.sum()) / energy
        limit = noise.drift + 6 * float(products.norm()) / energy
        shares.append((abs(gain) / limit, f"the gain is {gain:+.2%} off ({limit:.2%} is allowed)"))
    return shares


def compare(what: str, result: Tensor, expected: Expected, noise: Noise, rounded_to_fp8: bool = False) -> float:
    """Raise unless each row, each column and the gain are within `noise`. Returns the relative error."""
    result, values = result.float(), expected.values
    if not result.isfinite().all():
        row, column = divmod(int(result.isfinite().byte().argmin()), result.shape[1])
        raise MismatchError(f"in {what}, row {row} is not finite at column {column}")
    ideal = _nearest_fp8(values, result.abs().amax(1, keepdim=True)) if rounded_to_fp8 else values
    # A value halfway between two FP8 numbers may go to either. Only the distance beyond the nearest one counts.
    excess = (result - values).abs() - (ideal - values).abs()
    sizes = expected.sizes(noise.dtype)
    for share, words in _shares((result - ideal) / sizes, values / sizes, noise, excess / sizes):
        if not share <= 1:
            raise MismatchError(f"in {what}, {words}")
    return relative_error(result, ideal) if ideal.any() else 0.0
