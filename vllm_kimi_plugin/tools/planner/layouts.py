"""The ways to spread a model over a number of GPUs."""

from collections.abc import Iterator
from typing import NamedTuple

from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme
from vllm_kimi_plugin.kernels.shapes import STEP
from vllm_kimi_plugin.models.parts import Experts, Matrix, Model, Parallelism

GPUS_PER_NODE = 8


def _group(scheme: Scheme | None, block: int) -> int:
    """How many columns share a scale."""
    if isinstance(scheme, Dialect):
        return scheme.format.group_size
    return block if scheme and scheme.name == "fp8-block" else 1


def _can_split(part: Matrix | Experts, parallelism: Parallelism) -> bool:
    ranks = parallelism.tensor
    if isinstance(part, Experts):
        # vLLM can cut the experts' FP8 blocks as fine as 32.
        whole, ranks = part.whole, ranks * parallelism.data
        is_whole = whole.intermediate % (ranks * _group(part.scheme, 32)) == 0
        return whole.experts >= ranks if parallelism.expert else is_whole
    if part.split == "columns":
        return part.columns % (ranks * _group(part.scheme, STEP)) == 0
    if part.kv_heads:
        return part.kv_heads % ranks == 0 or ranks % part.kv_heads == 0
    return not part.split or all(rows % ranks == 0 for rows in part.rows)


def layout_obstacle(model: Model, parallelism: Parallelism) -> str | None:
    ranks = parallelism.tensor
    if parallelism.pipeline > len(model.layers):
        return f"the model has only {len(model.layers)} layers"
    if parallelism.expert and not model.is_moe:
        return "the model has no experts"
    if ranks % parallelism.context:
        return f"DCP {parallelism.context} does not divide TP {ranks}"
    for name, count in model.divisors:
        if count % ranks:
            return f"its {count} {name} do not divide by {ranks}"
    for part in model.weights if ranks * parallelism.data > 1 else ():
        if not _can_split(part, parallelism):
            name, slices = (part.name, ranks) if isinstance(part, Matrix) else ("experts", ranks * parallelism.data)
            return f"its {name} cannot be cut into {slices} slices"
    return None


def tensor_sizes(gpus: int) -> list[int]:
    """The best first: as wide as a node, then narrower, then across nodes."""
    return [ranks for ranks in (8, 4, 2, 1, 16, 32, 64) if gpus % ranks == 0]


class Wanted(NamedTuple):
    """What the user has fixed."""

    tensor: int | None = None
    expert: bool = False
    data: int | None = None
    context: int | None = None
    pipeline: int | None = None

    def layouts(self, gpus: int) -> Iterator[Parallelism]:
        """Data parallelism comes with expert parallelism, unless it was asked for."""
        for tensor in [self.tensor] if self.tensor else tensor_sizes(gpus):
            for data in [self.data] if self.data else dict.fromkeys((1, gpus // tensor // (self.pipeline or 1))):
                if data and gpus % (tensor * data) == 0 and self.pipeline in (None, gpus // (tensor * data)):
                    needs_experts = (self.expert and gpus > 1) or (data > 1 and not self.data)
                    for expert in (False, True)[needs_experts : 1 + (tensor * data > 1)]:
                        yield Parallelism(tensor, gpus // (tensor * data), expert, data, self.context or 1)


def legal_layouts(model: Model, gpus: int) -> list[Parallelism]:
    """Return the model's layouts with neither data nor context parallelism, the best first."""
    return [layout for layout in Wanted(data=1).layouts(gpus) if not layout_obstacle(model, layout)]


def nodes_for(layout: Parallelism) -> int:
    """vLLM puts equally many GPUs on each node. A group of ranks must fill whole nodes, or lie within one."""
    groups = (layout.tensor, layout.tensor * layout.pipeline if layout.data > 1 else 1)
    return layout.gpus // max(
        count
        for count in range(1, GPUS_PER_NODE + 1)
        if layout.gpus % count == 0 and all(count % group == 0 or group % count == 0 for group in groups)
    )
