"""What the linear and MoE kernels share."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.schedule import by_reader, reads_fp8

_LIBRARY = torch.library.Library("vllm_kimi", "FRAGMENT")


def is_huge(tensor: Tensor) -> bool:
    """Return whether the tensor's storage has 2 GiB or more. On AMD, Triton compiles another kernel for such a one."""
    return tensor.untyped_storage().nbytes() >= 2**31


def define_op(name: str, body: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> None:
    """Register a custom op as vLLM does. `torch.library.custom_op` would add layers of Python to each call."""
    schema = torch.library.infer_schema(body, mutates_args=mutates)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)


@cache
def _reader_keys(key: str) -> tuple[int | None, list[str]]:
    name, operation, schedule = json.loads(key)
    layout = Layout.parse(name)
    keys = [json.dumps([str(reader), operation, configs]) for reader, configs in by_reader(layout, schedule)]
    return schedule[2] if layout.is_adaptive else None, keys


def switch_of(key: str) -> int | None:
    """`LayerKernel.exact_tokens`, from the kernel's key."""
    return _reader_keys(key)[0]


def reader_key(key: str, tokens: int) -> str:
    """Return the key of the one reader that takes a whole batch.

    Call it inside the custom op: `torch.compile` would keep the choice that it saw first for every size.
    """
    exact_tokens, keys = _reader_keys(key)
    return keys[reads_fp8(exact_tokens, tokens)]


@dataclass(frozen=True)
class LayerKernel:
    """A subclass adds two fields: what its layer computes, and the schedule."""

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
    def exact_tokens(self) -> int | None:
        """Return the batch size above which `adaptive` changes to FP8, or None if the kernel has one reader."""
        return switch_of(self.key)

    @property
    def reference(self) -> Reference:
        """That of the largest batches."""
        return Reference.of(self.layout, self.layout.is_fp8 or self.exact_tokens is not None)

    def reference_for(self, tokens: int) -> Reference:
        return Reference.of(self.layout, self.layout.is_fp8 or reads_fp8(self.exact_tokens, tokens))

    def always_exact(self) -> Self:
        """Return the same `adaptive` kernel without its switch."""
        kernel: Any = self
        return replace(kernel, schedule=kernel.schedule._replace(exact_tokens=None))

    def pack(self, weight: QuantizedWeight, gated: bool = False) -> PackedWeight:
        return pack(weight, self.layout, gated=gated)
