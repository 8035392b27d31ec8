"""The tensors that one quantized matrix has in a checkpoint."""

from dataclasses import dataclass, replace
from typing import ClassVar

from vllm_kimi_plugin.formats import NumberFormat


@dataclass(frozen=True)
class Dialect:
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
    has_format: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.format.name

    @property
    def four_bit(self) -> bool:
        return self.format.codes_per_byte == 2

    @property
    def group_size(self) -> int:
        """In the checkpoint, and in vLLM's kernels."""
        return self.format.group_size * self.scale_repeats

    @property
    def codes_per_element(self) -> int:
        return 1 if self.unpacked else self.format.codes_per_byte * (4 if self.codes_type == "int32" else 1)

    @property
    def loaded(self) -> "Dialect":
        """That of a layer's parameters, which hold what `read.as_loaded` makes of the checkpoint's tensors."""
        return replace(self, scale_repeats=1, unpacked=False, codes_type="uint8" if self.unpacked else self.codes_type)

    @property
    def needed(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.codes, self.scales, self.tensor_scale, self.row_scale)))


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
    bits = 8 / dialect.format.codes_per_byte
    scale_bits = (8 if dialect.format.scale_type else 16) / dialect.group_size if dialect.scales else 0
    return Uncovered(dialect.name, f"the kernels do not take {field}", bits, has_format=True, scale_bits=scale_bits)


def with_groups(scheme: Uncovered, group_size: int | None, has_zero_points: bool = False) -> Uncovered:
    """Integers have 16-bit scales, and floats 8-bit ones. Without a group size, or with -1, a row has one scale."""
    group_bits = (16 if "int" in scheme.name else 8) + scheme.bits * has_zero_points
    return replace(scheme, scale_bits=max(0, group_bits / int(group_size or -1)))
