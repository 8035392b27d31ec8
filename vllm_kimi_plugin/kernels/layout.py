"""How a number format is laid out for one backend on one architecture.

The weights have one packing, and two readers: w4a16 reads them exactly, and w4a8 as FP8. Each reader has its own order
of the activations. `adaptive` has both, and its schedule picks one for each batch.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from vllm_kimi_plugin.formats import KERNEL_FORMATS, MXFP4, NumberFormat
from vllm_kimi_plugin.formats.fp8 import fp8_dtype
from vllm_kimi_plugin.hardware import ARCHITECTURES, GFX950, Architecture
from vllm_kimi_plugin.settings import Backend

FRAGMENT_ROWS = 16
"""Rows that one warp feeds to a matrix instruction, and that are stored together."""

# How many adjacent columns of the left operand one lane holds.
_LANE_RUN: dict[str, dict[str, int]] = {
    Backend.W4A8: {"sm90": 4, "gfx942": 8, "gfx950": 16},
    Backend.W4A16: {"sm90": 2, "gfx942": 4, "gfx950": 8},
}
BACKENDS = tuple(_LANE_RUN)
"""Those with one reader."""


@dataclass(frozen=True)
class Layout:
    """Says how weights of one format lie in memory for one backend on one architecture."""

    format: NumberFormat
    backend: str
    arch: Architecture
    portable: bool = False
    """Plain Triton only: no inline assembly, intrinsic or scaled matrix instruction."""

    def __post_init__(self) -> None:
        if self.format != KERNEL_FORMATS.get(self.format.name):
            raise ValueError(f"the kernels have no layout for {self.format}")

    def __str__(self) -> str:
        """Names the layout where only strings pass, as into a custom op."""
        variant = "portable" if self.portable else "fast"
        return f"{self.format.name}/{self.backend}/{self.arch.name}/{variant}"

    @staticmethod
    @cache
    def parse(name: str) -> "Layout":
        """Return the layout that has this name."""
        number_format, backend, arch, variant = name.split("/")
        return Layout(KERNEL_FORMATS[number_format], backend, ARCHITECTURES[arch], variant == "portable")

    @property
    def is_fp8(self) -> bool:
        return self.backend == Backend.W4A8

    @property
    def is_adaptive(self) -> bool:
        return self.backend == Backend.ADAPTIVE

    def reader(self, fp8: bool) -> "Layout":
        """Return the layout of the kernels that read these weights exactly, or as FP8."""
        return replace(self, backend=Backend.W4A8 if fp8 else Backend.W4A16)

    @property
    def keeps_fp4(self) -> bool:
        """Return whether the GPU has instructions for this format, so that the codes stay in the checkpoint's order."""
        return self.format == MXFP4 and self.arch == GFX950 and not self.portable

    @property
    def is_native(self) -> bool:
        """Return whether the matrix instruction reads the 4-bit codes and their scales itself."""
        return self.is_fp8 and self.keeps_fp4

    @property
    def overlaps_launches(self) -> bool:
        """Return whether each kernel starts while the one before it still runs. See `overlap`."""
        return not (self.arch.is_amd or self.portable)

    @property
    def lane_run(self) -> int:
        """Four lanes share a step's 128 columns, taking turns in runs of this length.

        Activations are stored in the order that gives each lane 32 adjacent columns of the
        checkpoint, so that it needs the lookup tables of those columns' groups only. With
        runs of 8, and one letter for 8 columns:

            checkpoint   a b c d  e f g h  i j k l  m n o p
            operand      a e i m  b f j n  c g k o  d h l p
            lane         0 1 2 3  0 1 2 3  0 1 2 3  0 1 2 3
        """
        if self.is_adaptive:
            raise ValueError(f"{self} has two readers, and a single config runs on one of them")
        return 32 if self.is_native else _LANE_RUN[self.backend][self.arch.name]

    @property
    def swap_run(self) -> int:
        """INT4's FP8 reader exchanges the bit of a column's number that is worth 1 with the one that is worth this.

        The activations do the same, before they are put in runs.

            1   0 1 2 3 4 5 6 7
            2   0 2 1 3 4 6 5 7
            4   0 4 2 6 1 5 3 7
        """
        return 1 if not (self.is_fp8 and self.format.is_integer) else 2 if self.arch.is_amd else 4

    @property
    def scale_lanes(self) -> int:
        """Return how many of a step's four lanes share one stored scale. Each lane has 32 columns."""
        return max(1, self.format.group_size // 32)

    @property
    def gate_run(self) -> int:
        """Gate and up rows alternate in runs of this length, which brings each pair to one lane."""
        return 2 if self.arch.is_amd else 8

    def operand_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype that the GEMMs multiply in. float16 for bfloat16 comes with a power of two for each token.

        AMD has no packed arithmetic in bfloat16, and on any GPU it would round a float16 scale.
        """
        if self.is_fp8:
            return fp8_dtype(self.arch.fnuz)
        has_half_scales = self.format.is_integer and self.format.scale_type is not None
        needs_half = (self.arch.is_amd or has_half_scales) and not (self.portable or self.keeps_fp4)
        return torch.float16 if needs_half and model_dtype == torch.bfloat16 else model_dtype

    def constants(self) -> dict[str, Any]:
        """Return the main loop's compile-time arguments."""
        integers = "int4-zp" if self.format.has_zero_points else "int4"
        return {
            "FORMAT": integers if self.format.is_integer else self.format.name,
            "SCALE_LANES": self.scale_lanes,
            "AMD": self.arch.is_amd,
            "PORTABLE": self.portable,
            "NATIVE": self.keeps_fp4,
            "LANE_RUN": self.lane_run,
        }
