"""The tensors that one quantized matrix has in a checkpoint."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import ClassVar

from vllm_kimi_plugin.formats import INT4_FP16, INT4_ZP, NumberFormat


class Packing(StrEnum):
    """Where a dialect puts eight INT4 codes or zero points into a word, if not as `QuantizedWeight` has them."""

    ROWS = "rows"
    """Zero points are [N / 8, groups]."""
    GPTQ_V2 = "gptq_v2"
    """Codes are [K / 8, N], scales [groups, N], and zero points [groups, N / 8]."""
    GPTQ = "gptq"
    """The same, with one subtracted from each zero point."""
    AWQ = "awq"
    """As GPTQ_V2, but codes are [K, N / 8], and every word's nibbles hold rows 0 2 4 6 1 3 5 7."""


@dataclass(frozen=True)
class Dialect:
    """Says under which names and in which packing a checkpoint stores the tensors of one number format."""

    format: NumberFormat
    source: str
    """Whose naming it is. vLLM has other kernels for each."""
    codes: str = "weight"
    codes_type: str = "uint8"
    """The name of a torch dtype."""
    scales: str | None = "weight_scale"
    """One for each group."""
    tensor_scale: str | None = None
    tensor_scale_divides: bool = False
    row_scale: str | None = None
    signed_interleaved: bool = False
    """Codes are two's complement, and a word's nibbles hold columns 0 2 4 6 1 3 5 7."""
    unused: tuple[str, ...] = ()
    """Stored beside the weights, such as the input scale that FP4 activations would need."""
    weight_only: bool = True
    """The checkpoint asks for no rounding of activations."""
    scale_repeats: int = 1
    """How many of the format's groups share a scale in the checkpoint. Loading gives each its own copy."""
    unpacked: bool = False
    """Each 4-bit code has a signed byte to itself. Loading packs them."""
    zero_points: str | None = None
    packing: Packing | None = None
    is_misread: bool = False
    """It comes from a pattern that names single experts, which vLLM matches only against the layer as a whole."""
    has_format: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.format.name

    @property
    def four_bit(self) -> bool:
        return self.format.codes_per_byte == 2

    @property
    def group_size(self) -> int:
        """Return the size of a group in the checkpoint and in vLLM's kernels."""
        return self.format.group_size * self.scale_repeats

    @property
    def codes_per_element(self) -> int:
        return 1 if self.unpacked else self.format.codes_per_byte * (4 if self.codes_type == "int32" else 1)

    @property
    def loaded(self) -> "Dialect":
        """That of a layer's parameters, which hold what `read.as_loaded` makes of the checkpoint's tensors."""
        codes_type = "uint8" if self.unpacked else self.codes_type
        return replace(self, scale_repeats=1, unpacked=False, codes_type=codes_type, packing=None)

    @property
    def is_transposed(self) -> bool:
        """Return whether the stored tensors have the inputs as their first axis, as GPTQ's and AWQ's do."""
        return self.packing not in (None, Packing.ROWS)

    def for_widths(self, *widths: int) -> "Dialect":
        """Return it with smaller groups in its format, if a rank's slice of that width would end within one."""
        formats, size = INT4_ZP if self.zero_points else INT4_FP16, math.gcd(self.format.group_size, *widths)
        if self.format not in formats.values() or size not in formats:
            return self
        return replace(self, format=formats[size], scale_repeats=self.group_size // size)

    @property
    def needed(self) -> tuple[str, ...]:
        """Return the names of the tensors that each matrix must have, starting with the codes."""
        return tuple(filter(None, (self.codes, self.scales, self.tensor_scale, self.row_scale, self.zero_points)))


@dataclass(frozen=True)
class Uncovered:
    """A quantization scheme that maps onto none of the number formats."""

    name: str
    reason: str
    bits: float
    """For each weight, without scales."""
    source: str | None = None
    has_format: bool = False
    """The weights are in one of the number formats, and something else rules them out."""
    scale_bits: float = 0
    """For each weight: its share of its group's scale and zero point."""

    @property
    def four_bit(self) -> bool:
        return self.bits == 4


Scheme = Dialect | Uncovered

FP8_BLOCK = Uncovered("fp8-block", "the weights are 8-bit already", 8)
FP8_CHANNEL = Uncovered("fp8-channel", FP8_BLOCK.reason, 8)
FP8_TENSOR = Uncovered("fp8-tensor", FP8_BLOCK.reason, 8)


def unsupported(dialect: Dialect, field: str) -> Uncovered:
    """Return the scheme for a matrix that is in this dialect but for one field, which the kernels do not take."""
    bits = 8 / dialect.format.codes_per_byte
    group_bits = 16 + 4 * bool(dialect.zero_points) if dialect.format.is_integer else 8
    scale_bits = group_bits / dialect.group_size if dialect.scales else 0
    return Uncovered(dialect.name, f"the kernels do not take {field}", bits, has_format=True, scale_bits=scale_bits)


def with_groups(scheme: Uncovered, group_size: int | None, has_zero_points: bool = False) -> Uncovered:
    """Integers have 16-bit scales, and floats 8-bit ones. Without a group size, or with -1, a row has one scale."""
    group_bits = (16 if "int" in scheme.name else 8) + scheme.bits * has_zero_points
    return replace(scheme, scale_bits=max(0, group_bits / int(group_size or -1)))
