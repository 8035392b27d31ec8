"""The ways to spread a model over a number of GPUs."""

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
        whole = part.whole
        return (
            whole.experts >= ranks
            if parallelism.expert
            else whole.intermediate % (ranks * _group(part.scheme, 32)) == 0
        )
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
    for name, count in model.divisors:
        if count % ranks:
            return f"its {count} {name} do not divide by {ranks}"
    for part in model.weights if ranks > 1 else ():
        if not _can_split(part, parallelism):
            return f"its {part.name if isinstance(part, Matrix) else 'experts'} cannot be cut into {ranks} slices"
    return None


def legal_layouts(model: Model, gpus: int) -> list[Parallelism]:
    """The best first: tensor parallelism as wide as a node, and pipeline stages across nodes."""
    widths = [ranks for ranks in (1, 2, 4, 8, 16, 32, 64) if gpus % ranks == 0]
    widths.sort(key=lambda ranks: (ranks > GPUS_PER_NODE, abs(ranks - GPUS_PER_NODE)))
    layouts = (
        Parallelism(ranks, gpus // ranks, expert) for ranks in widths for expert in (False, True)[: 1 + (ranks > 1)]
    )
    return [layout for layout in layouts if not layout_obstacle(model, layout)]
