"""What the linear and MoE kernels share."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.reference import Reference

_LIBRARY = torch.library.Library("vllm_kimi", "FRAGMENT")


def is_huge(tensor: Tensor) -> bool:
    """On AMD, Triton compiles another kernel for a tensor whose storage has 2 GiB or more."""
    return tensor.untyped_storage().nbytes() >= 2**31


def define_op(name: str, body: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> None:
    """As vLLM does. `torch.library.custom_op` would add layers of Python to each call."""
    schema = torch.library.infer_schema(body, mutates_args=mutates)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)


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
