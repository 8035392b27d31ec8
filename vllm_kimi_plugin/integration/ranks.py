"""Agreement among the ranks that share a layer. Other pipeline stages build other layers, and cannot be waited for."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.distributed import get_ep_group, get_tp_group

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    spans_data_parallel: bool = False

    def gather(self, value: _Value) -> dict[int, _Value]:
        """Every rank's value, the first rank's first."""
        group: Any = get_ep_group() if self.spans_data_parallel else get_tp_group()
        values = [value] * group.world_size
        if group.world_size > 1:
            torch.distributed.all_gather_object(values, value, group=group.cpu_group)
        return dict(zip(group.ranks, values, strict=True))

    def first(self, value: _Value) -> _Value:
        return next(iter(self.gather(value).values()))
