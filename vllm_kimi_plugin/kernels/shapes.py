"""What a layer on one rank computes. Needs no torch, so that planning starts quickly."""

from typing import NamedTuple

STEP = 128
"""Columns per matrix step. Rows and columns are both padded to a multiple of it."""
MAX_COLUMNS = 2**16
"""One program quantizes a whole row of activations."""
MAX_EXPERTS = 2**15
"""On one rank. Routing looks rows up in a table with an entry for each, in shared memory."""


def padded(size: int) -> int:
    return -(-size // STEP) * STEP


class Activation(NamedTuple):
    """SwiGLU, or with `limit` DeepSeek-V4's clamped SwiGLU, or with `beta` Kimi K3's SiTU."""

    limit: float | None = None
    beta: float | None = None
    linear_beta: float | None = None


class LinearShape(NamedTuple):
    """Holds the sizes of a linear layer's weight on one rank."""

    outputs: int
    inputs: int

    @property
    def padded(self) -> tuple[int, int]:
        return padded(self.outputs), padded(self.inputs)

    @property
    def widths(self) -> tuple[int, ...]:
        """Return the columns of each matrix, along which its groups lie."""
        return (self.inputs,)


class MoEShape(NamedTuple):
    """Holds the sizes and the activation of a layer of experts."""

    experts: int
    """In the whole model."""
    top_k: int
    hidden: int
    intermediate: int
    """On this rank."""
    activation: Activation = Activation()
    expert_parallel: int = 1

    @property
    def local_experts(self) -> int:
        return -(-self.experts // self.expert_parallel)

    @property
    def widths(self) -> tuple[int, ...]:
        """Return the lengths that the two GEMMs sum over."""
        return self.hidden, self.intermediate

    @property
    def gate_up(self) -> LinearShape:
        return LinearShape(2 * padded(self.intermediate), self.hidden)

    @property
    def down(self) -> LinearShape:
        return LinearShape(self.hidden, self.intermediate)


Shape = MoEShape | LinearShape
