"""Compile for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import create_function_from_signature

from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.kernels.hopper.assembly import without_race
from vllm_kimi_plugin.kernels.launch.steps import Launch, Step, record_launches, record_steps
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import linear
from vllm_kimi_plugin.kernels.moe.layer import moe
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape


def moe_steps(
    shape: MoEShape, layout: Layout, config: MoEConfig, tokens: int, dtype: torch.dtype = torch.bfloat16
) -> tuple[list[Step], list[torch.Tensor | None]]:
    """Return a layer's steps, and its own arguments too, so that scratch can be told from them."""
    with torch.device("meta"), record_steps() as steps:
        out, x = (torch.empty(tokens, shape.hidden, dtype=dtype) for _ in range(2))
        w13 = PackedWeight.empty(layout, shape.local_experts, *shape.gate_up, dtype, "meta")
        w2 = PackedWeight.empty(layout, shape.local_experts, *shape.down, dtype, "meta")
        weights, ids = (torch.empty(tokens, shape.top_k, dtype=one) for one in (torch.float32, torch.int32))
        expert_map = torch.empty(shape.experts, dtype=torch.int32) if shape.expert_parallel > 1 else None
        moe(out, x, w13, w2, weights, ids, expert_map, shape.activation, layout, config)
    return steps, [out, x, *w13, *w2, weights, ids, expert_map]


def moe_launches(
    shape: MoEShape, layout: Layout, config: MoEConfig, tokens: int, dtype: torch.dtype = torch.bfloat16
) -> list[Launch]:
    return [step for step in moe_steps(shape, layout, config, tokens, dtype)[0] if isinstance(step, Launch)]


def linear_launches(
    shape: LinearShape, layout: Layout, tile: Tile, tokens: int, dtype: torch.dtype = torch.bfloat16
) -> list[Launch]:
    with record_launches() as launches:
        x = torch.empty(tokens, shape.inputs, dtype=dtype, device="meta")
        weight = PackedWeight.empty(layout, 1, *shape, dtype, "meta")
        linear(x.new_empty(tokens, shape.outputs), x, weight, layout, tile)
    return launches


def _target(arch: Architecture) -> GPUTarget:
    return GPUTarget("hip", arch.name, 64) if arch.is_amd else GPUTarget("cuda", int(arch.name[2:]), 32)


def specialize(launch: Launch, arch: Architecture) -> tuple[ASTSource, dict[str, Any]]:
    """Return what Triton's own launcher would compile for these arguments."""
    kernel, backend = launch.kernel, make_backend(_target(arch))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(
        backend, launch.kwargs, *bind(*launch.args, **launch.kwargs)
    )
    return ASTSource(kernel, signature, constants, attributes), options.__dict__


def compile_launch(launch: Launch, arch: Architecture) -> CompiledKernel:
    """Return the code that would serve, if the driver loads all that it is given."""
    source, options = specialize(launch, arch)
    compiled = triton.compile(source, target=_target(arch), options=options)
    return compiled if arch.is_amd else without_race(compiled)
