"""What a launch can be tuned by. The values come from `tuning`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from vllm_kimi_plugin.kernels.shapes import STEP

if TYPE_CHECKING:
    from vllm_kimi_plugin.kernels.layout import Layout

TOKEN_BUCKETS = tuple(2**power for power in range(15))
"""A schedule holds one config for each. Larger batches run in pieces."""
MOST_DECODE_TOKENS = 256
"""The largest batch that is taken for decode. A larger one is taken for prefill."""

SHORT_K = 4 * STEP
XCDS = 8
"""CDNA3 and CDNA4 deal programs out to this many dies in turn, and each die has its own L2 cache."""

_INTRINSICS = Path(__file__).with_name("gemm") / "intrinsics.ll"
_Config = TypeVar("_Config")


def config_for(schedule: Sequence[_Config], tokens: int) -> _Config:
    return schedule[(tokens - 1).bit_length()]


def recorded_tokens(tokens: int, piece: int) -> int:
    """Return the batch size whose recording serves this one: the largest of its bucket, or the largest piece."""
    return min(1 << (tokens - 1).bit_length(), piece)


def token_chunks(tokens: int, bytes_per_token: int) -> list[slice]:
    """Pieces within the last bucket whose buffers 32-bit offsets can address."""
    size = min(TOKEN_BUCKETS[-1], (2**31 - 1) // bytes_per_token)
    return [slice(start, start + size) for start in range(0, tokens, size)]


def overlap_arguments(pdl: bool) -> dict[str, Any]:
    """Return the launch arguments of a kernel that calls `wait_for_previous`. Triton has the option only for NVIDIA."""
    return {"PDL": True, "launch_pdl": True} if pdl else {"PDL": False}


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
    ring: int = 0
    """Steps whose loads are kept in flight in registers. With 0, Triton prefetches, by `num_stages`."""
    heights: int = 1
    """A MoE block with few rows takes the shortest that covers it of this many: `block_m`, a half, a quarter."""
    stream: bool = False
    """Load weights past AMD's caches, which suits weights that are read once."""

    def is_valid(self) -> bool:
        *sizes, max_registers, ring, heights, stream = self
        if not all(type(size) is int and size > 0 for size in (*sizes, max_registers or 1, ring or 1, heights)):
            return False
        if type(ring) is not int or type(stream) is not bool or self.block_m >> heights - 1 < 16:
            return False
        blocks = self.block_m, self.block_n
        return min(blocks) >= 16 and all(size.bit_count() == 1 for size in (*blocks, self.num_warps))

    def fits(self, rows: int, columns: int) -> bool:
        """Return whether the tile covers a padded matrix exactly."""
        return rows % (self.block_n * self.repeat) == 0 and columns % (STEP * self.unroll * self.split_k) == 0

    def holds(self, columns: int) -> bool:
        """Return whether one turn covers a short K, so that the down GEMM can keep its weights and loop over rows."""
        return columns == STEP * self.unroll <= SHORT_K and self.repeat == 1

    def passes_weights(self, columns: int, block_rows: int) -> bool:
        """Return whether one turn covers a short K and a block, so the down GEMM can keep its rows and loop over N."""
        return columns == STEP * self.unroll <= SHORT_K and self.repeat > 1 and self.block_m >= block_rows

    @property
    def stacks_splits(self) -> bool:
        """Return whether the unsorted down GEMM can put its splits of K side by side."""
        return self.split_k.bit_count() == 1 and self.split_k <= min(self.block_m, self.block_n // 16)

    def parts(self, top_k: int) -> int:
        """Return how many splits of K, or without a split how many experts, the unsorted down GEMM computes at once."""
        if not self.stacks_splits:
            raise ValueError(f"{self} cannot hold its splits side by side")
        most = min(self.block_m, self.block_n // 16)
        return self.split_k if self.split_k > 1 else min(most, 1 << (top_k - 1).bit_length())

    def arguments(self, layout: "Layout", rows: int, columns: int) -> dict[str, Any]:
        """Return the launch arguments of a GEMM over a padded matrix."""
        if not self.fits(rows, columns):
            raise ValueError(f"{self} does not divide a {rows} x {columns} matrix")
        # The stored order is that of the 16 x 16 matrix instruction.
        amd: dict[str, Any] = {"matrix_instr_nonkdim": 16}
        if not layout.portable:
            amd["extern_libs"] = (("vllm_kimi", str(_INTRINSICS)),)
        options = amd if layout.arch.is_amd else {"maxnreg": self.max_registers}
        return {
            "N": rows,
            "K": columns,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "SPLIT_K": self.split_k,
            "UNROLL": self.unroll,
            "RING": min(self.ring, columns // STEP // self.split_k),
            "STREAM": self.stream and layout.arch.is_amd,
            "num_warps": self.num_warps,
            # Triton cannot pipeline a loop with a fence in it.
            "num_stages": 1 if self.ring else self.num_stages,
            **layout.constants(),
            **overlap_arguments(layout.overlaps_launches),
            **options,
        }


class MoEConfig(NamedTuple):
    gate_up: Tile
    """Its `block_m` is the size of the routing's blocks."""
    down: Tile
    fused_sum: bool = False
    """Add each expert's output atomically, in whatever order they finish."""
    unsorted: bool = False
    """For a few tokens: each slot is a block of its own, and the down GEMM sums a token's experts itself."""


Config = MoEConfig | Tile


def parse_config(values: Sequence[Any]) -> Config:
    """Return a config from the nested lists that JSON makes of one."""
    if isinstance(values[0], Sequence):
        return MoEConfig(Tile(*values[0]), Tile(*values[1]), *values[2:])
    return Tile(*values)
