"""What a whole MoE layer does under its default configs. Needs no GPU."""

import math
import re
from dataclasses import dataclass, field
from functools import cache

import torch

from vllm_kimi_plugin.hardware import usual_gpu
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, XCDS, MoEConfig, config_for
from vllm_kimi_plugin.kernels.launch.offline import compile_launch, moe_steps
from vllm_kimi_plugin.kernels.launch.steps import Launch, Offer, Step
from vllm_kimi_plugin.kernels.launch.workspace import lay_out
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tools.analysis.disassembly import disassemble
from vllm_kimi_plugin.tools.analysis.padding import rows_ratio
from vllm_kimi_plugin.tuning.defaults import SIMDS, default_schedule

_PREFILL_TOKENS = 2048, 8192
_GEMMS = "gate_up", "down"
_TWO_BYTE_LOAD = re.compile(r"LDG\S*\.[US]16|(global|buffer)_load_(ushort|sshort|short)")


@dataclass(frozen=True)
class LayerReport:
    launches_at_one_token: int
    """Memsets included."""
    rows_ratio: dict[int, float]
    """By tokens: rows computed over real rows in the worse GEMM, expected under uniform routing."""
    atomic_bytes: dict[int, int]
    """By tokens: what the down GEMM adds atomically."""
    experts_share_xcd: bool | None
    """From 2,048 tokens, the down GEMM's tiles over one span of an expert's rows run on one die. None on NVIDIA."""
    scratch_bytes: dict[int, int]
    """By tokens."""
    launches: dict[int, int] = field(default_factory=dict)
    """By tokens, memsets included."""
    input_reads: dict[int, dict[str, int]] = field(default_factory=dict)
    """By tokens and GEMM: how many programs read each row of its inputs."""
    gate_up_shares_xcd: bool | None = None
    """From 2,048 tokens, each die takes a run of gate/up's blocks. This and the next are None on NVIDIA."""
    down_waves_per_simd: float | None = None
    """At one token: all the waves of the down GEMM, over the GPU's SIMDs."""


def _schedule(layout: Layout, shape: MoEShape) -> tuple[MoEConfig, ...]:
    return default_schedule(usual_gpu(layout.arch), layout, torch.bfloat16, shape)


def _launches(steps: list[Step], suffix: str) -> list[Launch]:
    return [step for step in steps if isinstance(step, Launch) and step.kernel.__name__.endswith(suffix)]


@cache
def report_layer(layout: Layout, shape: MoEShape) -> LayerReport:
    """Record the layer at every token bucket, and count its launches and its memory."""
    schedule = _schedule(layout, shape)
    runs = {tokens: moe_steps(shape, layout, config_for(schedule, tokens), tokens) for tokens in TOKEN_BUCKETS}
    prefill = {tokens: config_for(schedule, tokens) for tokens in _PREFILL_TOKENS}
    large = [step for tokens, (steps, _) in runs.items() if tokens >= 2048 for step in steps]
    downs, gate_ups = _launches(large, "_down_kernel"), _launches(large, "_gate_up_kernel")
    launches = {tokens: sum(not isinstance(step, Offer) for step in steps) for tokens, (steps, _) in runs.items()}
    (first_down,) = _launches(runs[1][0], "_down_kernel")
    waves = math.prod(first_down.grid) * first_down.kwargs["num_warps"] / (SIMDS * usual_gpu(layout.arch).units)
    # Only the short-K kernel has spans along its first axis and their tiles along the second.
    by_xcd = all("short" in one.kernel.__name__ and one.grid[0] == XCDS for one in downs)
    token_bytes = shape.top_k * shape.hidden * torch.bfloat16.itemsize // shape.expert_parallel
    return LayerReport(
        launches_at_one_token=launches[1],
        rows_ratio={
            tokens: round(max(rows_ratio(shape, config, kernel, tokens) for kernel in _GEMMS), 3)
            for tokens, config in prefill.items()
        },
        atomic_bytes={tokens: config.fused_sum * tokens * token_bytes for tokens, config in prefill.items()},
        experts_share_xcd=by_xcd if layout.arch.is_amd else None,
        scratch_bytes={tokens: lay_out(*run, tokens).nbytes for tokens, run in runs.items()},
        launches=launches,
        input_reads={
            tokens: {name: getattr(shape, name).padded[0] // getattr(config, name).block_n for name in _GEMMS}
            for tokens, config in prefill.items()
        },
        gate_up_shares_xcd=all(one.kwargs["DIES"] == XCDS for one in gate_ups) if layout.arch.is_amd else None,
        down_waves_per_simd=round(waves, 2) if layout.arch.is_amd else None,
    )


@cache
def two_byte_operand_loads(layout: Layout, shape: MoEShape) -> int:
    """Such instructions in the kernels that prepare the inputs of both GEMMs."""
    steps, _ = moe_steps(shape, layout, _schedule(layout, shape)[-1], TOKEN_BUCKETS[-1])
    codes = (disassemble(compile_launch(one, layout.arch), layout.arch) for one in _launches(steps, "_operand_kernel"))
    return sum(bool(_TWO_BYTE_LOAD.search(line)) for code in codes for line in code.whole)
