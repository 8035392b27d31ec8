"""The launch arguments that all GEMM kernels share."""

from typing import Any, NamedTuple

import triton

from vllm_kimi_plugin.kernels.config import Tile
from vllm_kimi_plugin.kernels.gemm.operand import Operand
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight

# Triton 3.6 compiles a record's field only if it is a constexpr itself. The interpreter takes plain values.
_as_field: Any = (lambda value: value) if triton.knobs.runtime.interpret else triton.language.constexpr


class GemmConstants(NamedTuple):
    """The compile-time arguments of a GEMM over a padded N x K matrix. Kernels take this record as `C`.

    `Tile` explains the fields from BLOCK_M to STREAM, and `Layout` explains the rest.
    """

    N: int
    K: int
    BLOCK_M: int
    BLOCK_N: int
    SPLIT_K: int
    UNROLL: int
    RING: int
    STREAM: bool
    PDL: bool
    FORMAT: str
    SCALE_LANES: int
    AMD: bool
    PORTABLE: bool
    NATIVE: bool
    LANE_RUN: int


def gemm_arguments(inputs: Operand, weight: PackedWeight, layout: Layout, tile: Tile) -> dict[str, Any]:
    """Return, by name, the pointers to both operands, the compile-time record and Triton's launch options."""
    options = tile.arguments(layout, *weight.size)
    constants = GemmConstants(*(_as_field(options.pop(name)) for name in GemmConstants._fields))
    return {
        "inputs_ptr": inputs.values, "input_scales_ptr": inputs.scales, "words_ptr": weight.words,
        "scales_ptr": weight.scales, "row_scales_ptr": weight.row_scales, "C": constants, **options,
    }  # fmt: skip
