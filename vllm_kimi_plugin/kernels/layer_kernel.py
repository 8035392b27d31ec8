"""What the linear and MoE kernels share."""

import json
from dataclasses import dataclass, field, fields

from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.reference import Reference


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
