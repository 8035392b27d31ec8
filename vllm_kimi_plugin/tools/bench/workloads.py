"""The layers that the kernels are built for."""

from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.parts import Experts, Matrix, Parallelism
from vllm_kimi_plugin.tools.catalog import CATALOG

_MODELS = {name: describe_model(CATALOG[name]) for name in ("k2", "k3", "v4")}
_EXPERTS = {name: next(part for part in model.weights if isinstance(part, Experts)) for name, model in _MODELS.items()}
_K2_DENSE_LAYER = {part.name: part for part in _MODELS["k2"].layers[0] if isinstance(part, Matrix)}

MOE_WORKLOADS = {
    **{f"{name}-tp8": experts.shape(Parallelism(8)) for name, experts in _EXPERTS.items()},
    **{f"{name}-ep8": experts.shape(Parallelism(8, expert=True)) for name, experts in _EXPERTS.items()},
    "v4-tp1": _EXPERTS["v4"].whole,
}

LINEAR_WORKLOADS = {
    "k2-mlp-gate-up-tp8": _K2_DENSE_LAYER["gate_up_proj"].shape(Parallelism(8)),
    "k2-mlp-down-tp8": _K2_DENSE_LAYER["down_proj"].shape(Parallelism(8)),
}

WORKLOADS: dict[str, Shape] = {**MOE_WORKLOADS, **LINEAR_WORKLOADS}

_V4_PRO = _EXPERTS["v4"].whole._replace(experts=384, hidden=7168, intermediate=3072)
_WHOLE_LAYERS = {**{name: experts.whole for name, experts in _EXPERTS.items()}, "v4-pro": _V4_PRO}
EVERY_LAYER: dict[str, Shape] = {
    **WORKLOADS,
    **{
        f"{name}-tp{ranks}": shape._replace(intermediate=shape.intermediate // ranks)
        for name, shape in _WHOLE_LAYERS.items()
        for ranks in (8, 4, 2, 1)
    },
    "v4-pro-ep8": _V4_PRO._replace(expert_parallel=8),
}
"""The benchmark's, and the other widths that the models take. The default configs are held to their targets at all."""


def formats_of(workload: str) -> tuple[str, ...]:
    """The formats that the benchmark runs this layer in."""
    if workload in LINEAR_WORKLOADS:
        return ("nvfp4",)
    return ("nvfp4", "int4") if workload.startswith("k2") else ("mxfp4",)
