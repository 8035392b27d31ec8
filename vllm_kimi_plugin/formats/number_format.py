"""What a code and a scale stand for. Needs no torch, so that planning starts quickly."""

from dataclasses import dataclass

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
E8M0_BIAS = 127


@dataclass(frozen=True)
class NumberFormat:
    """Defines what a quantized weight's codes and scales mean, whichever way a checkpoint stores them."""

    name: str
    group_size: int
    values: tuple[float, ...]
    """What each code stands for, before scaling."""
    scale_type: str | None
    """The name of a torch dtype, where "uint8" holds E8M0 exponents. None for the model's dtype."""
    has_zero_points: bool = False
    """Each group has a code that stands for zero, which is subtracted from the group's values."""

    @property
    def is_integer(self) -> bool:
        """Return whether the codes stand for integers."""
        return self.name.startswith("int")

    @property
    def codes_per_byte(self) -> int:
        return 2 if len(self.values) == 16 else 1

    @property
    def largest(self) -> float:
        return max(map(abs, self.values))

    @property
    def smallest(self) -> float:
        return min(abs(value) for value in self.values if value)

    def __repr__(self) -> str:
        return self.name
