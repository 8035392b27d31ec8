"""Every private symbol of vLLM's that the plugin relies on."""

from typing import Any


def expert_routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def expert_schemes(config: Any, layer: Any, prefix: str) -> list[dict[str, Any] | None]:
    """The compressed-tensors schemes of an expert's projections, looked up as stock does."""
    config._add_fused_moe_to_target_scheme_map()
    projections = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    return [config.get_scheme_dict(layer, f"{prefix}.0.{name}") for name in projections if name]
