"""The layers that the kernels are built for."""

from vllm_kimi_plugin.kernels.shapes import Activation, LinearShape, MoEShape, Shape

_MODELS = {
    "k2": MoEShape(384, 8, 7168, 2048),
    "k3": MoEShape(896, 16, 3584, 3072, Activation(beta=4.0, linear_beta=25.0)),
    "v4": MoEShape(256, 6, 4096, 2048, Activation(limit=10.0)),
}

MOE_WORKLOADS = {
    **{f"{name}-tp8": shape._replace(intermediate=shape.intermediate // 8) for name, shape in _MODELS.items()},
    **{f"{name}-ep8": shape._replace(expert_parallel=8) for name, shape in _MODELS.items()},
    "v4-tp1": _MODELS["v4"],
}

LINEAR_WORKLOADS = {
    "k2-mlp-gate-up-tp8": LinearShape(2 * 18432 // 8, 7168),
    "k2-mlp-down-tp8": LinearShape(7168, 18432 // 8),
}

WORKLOADS: dict[str, Shape] = {**MOE_WORKLOADS, **LINEAR_WORKLOADS}


def formats_of(workload: str) -> tuple[str, ...]:
    """The formats that the benchmark runs this layer in."""
    if workload in LINEAR_WORKLOADS:
        return ("nvfp4",)
    return ("nvfp4", "int4") if workload.startswith("k2") else ("mxfp4",)
