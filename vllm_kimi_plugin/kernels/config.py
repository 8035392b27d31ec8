"""What a launch can be tuned by. The values come from `tuning`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from vllm_kimi_plugin.kernels.shapes import STEP

if TYPE_CHECKING:
    from vllm_kimi_plugin.kernels.layout import Layout

TOKEN_BUCKETS = tuple(2**power for power in range(15))
"""A schedule holds one config for each. Larger batches run in pieces."""

_Config = TypeVar("_Config")


def config_for(schedule: Sequence[_Config], tokens: int) -> _Config:
    return schedule[(tokens - 1).bit_length()]


def token_chunks(tokens: int, bytes_per_token: int) -> list[slice]:
    """Pieces within the last bucket whose buffers 32-bit offsets can address."""
    size = min(TOKEN_BUCKETS[-1], (2**31 - 1) // bytes_per_token)
    return [slice(start, start + size) for start in range(0, tokens, size)]


class Tile(NamedTuple):
    block_m: int
    """Tokens."""
    block_n: int
    """Weight rows."""
    num_warps: int
    num_stages: int
    unroll: int = 1
    """Steps of 128 columns in one turn of the loop."""
    split_k: int = 1
    """Programs that share K; a later kernel adds their parts."""
    repeat: int = 1
    """Tiles along N that one program of the down GEMM walks through."""

    max_registers: int | None = None
    """Per thread, on NVIDIA. A cap lets more programs share a multiprocessor."""

    def is_valid(self) -> bool:
        *sizes, max_registers = self
        if not all(type(size) is int and size > 0 for size in (*sizes, max_registers or 1)):
            return False
        blocks = self.block_m, self.block_n
        return min(blocks) >= 16 and all(size.bit_count() == 1 for size in (*blocks, self.num_warps))

    def fits(self, rows: int, columns: int) -> bool:
        """Whether it covers a padded matrix exactly."""
        return rows % (self.block_n * self.repeat) == 0 and columns % (STEP * self.unroll * self.split_k) == 0

    def arguments(self, layout: "Layout", rows: int, columns: int) -> dict[str, Any]:
        """The launch arguments of a GEMM over a padded matrix."""
        if not self.fits(rows, columns):
            raise ValueError(f"{self} does not divide a {rows} x {columns} matrix")
        # The stored order is that of the 16 x 16 matrix instruction.
        options = {"matrix_instr_nonkdim": 16} if layout.arch.is_amd else {"maxnreg": self.max_registers}
        return {
            "N": rows,
            "K": columns,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "SPLIT_K": self.split_k,
            "UNROLL": self.unroll,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            **layout.constants(),
            **options,
        }


class MoEConfig(NamedTuple):
    gate_up: Tile
    """Its `block_m` is the size of the routing's blocks."""
    down: Tile
    fused_sum: bool = False
    """Add each expert's output atomically, in whatever order they finish."""


Config = MoEConfig | Tile


def parse_config(values: Sequence[Any]) -> Config:
    """From the nested lists that JSON makes of one."""
    if isinstance(values[0], Sequence):
        return MoEConfig(Tile(*values[0]), Tile(*values[1]), *values[2:])
    return Tile(*values)
