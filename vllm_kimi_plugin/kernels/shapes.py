"""The size of a layer on one rank."""

from typing import NamedTuple

from vllm_kimi_plugin.kernels.activation import Activation
from vllm_kimi_plugin.kernels.layout import padded


class LinearShape(NamedTuple):
    outputs: int
    inputs: int

    @property
    def padded(self) -> tuple[int, int]:
        return padded(self.outputs), padded(self.inputs)


class MoEShape(NamedTuple):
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
    def gate_up(self) -> LinearShape:
        return LinearShape(2 * padded(self.intermediate), self.hidden)

    @property
    def down(self) -> LinearShape:
        return LinearShape(self.hidden, self.intermediate)
