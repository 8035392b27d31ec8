"""What the linear and MoE kernels share."""

import json
from dataclasses import dataclass, field, fields

from torch import Tensor

from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.reference import Reference


def is_huge(tensor: Tensor) -> bool:
    """On AMD, Triton compiles another kernel for a tensor whose storage has 2 GiB or more."""
    return tensor.untyped_storage().nbytes() >= 2**31


def is_ordinary(tensor: Tensor, layout: Layout) -> bool:
    """Whether Triton treats it as it does a small, new tensor."""
    is_aligned = int(tensor.storage_offset()) * tensor.element_size() % 16 == 0
    return is_aligned and not (layout.arch.is_amd and is_huge(tensor))


@dataclass(frozen=True)
class LayerKernel:
    layout: Layout
    key: str = field(init=False, repr=False)
    """All other fields as JSON. A custom op takes only plain arguments, and rebuilds them from this."""

    def __post_init__(self) -> None:
        values = [getattr(self, item.name) for item in fields(self) if item.init]
        object.__setattr__(self, "key", json.dumps(values, default=str))

    @property
    def description(self) -> str:
        return f"{'portable ' if self.layout.portable else ''}Triton kernels for {self.layout.arch.name}"

    @property
    def reference(self) -> Reference:
        return Reference(self.layout.is_fp8, self.layout.arch.fnuz)

    def pack(self, weight: QuantizedWeight, gated: bool = False) -> PackedWeight:
        return pack(weight, self.layout, gated=gated)
