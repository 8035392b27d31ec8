"""Layers to test, shared by the interpreter's tests and the GPU's."""

from dataclasses import dataclass

import pytest
import torch

from vllm_kimi_plugin.formats import FORMATS, MXFP4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight, scale_dtype
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.kernels.launch.replay import recording_for
from vllm_kimi_plugin.kernels.launch.steps import Call, submit
from vllm_kimi_plugin.kernels.layout import BACKENDS, Layout
from vllm_kimi_plugin.kernels.moe.layer import moe
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.shapes import Activation

SWIGLU, CLAMPED, SITU = Activation(), Activation(limit=10.0), Activation(beta=4.0, linear_beta=25.0)
TILE = Tile(16, 128, num_warps=4, num_stages=2)
PLAIN, FUSED = MoEConfig(TILE, TILE), MoEConfig(TILE, TILE, fused_sum=True)

each_format = pytest.mark.parametrize("number_format", FORMATS.values(), ids=FORMATS)
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_sum = pytest.mark.parametrize("config", [PLAIN, FUSED], ids=["plain", "fused"])
each_activation = pytest.mark.parametrize("activation", [SWIGLU, CLAMPED, SITU], ids=["swiglu", "clamped", "situ"])


def reference_for(layout):
    return Reference.of(layout, layout.is_fp8)


def after(monkeypatch, module, name, fault):
    """Change a function's first argument once it has run, as a step that a recording replays."""
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda out, *others: (real(out, *others), submit(Call(fault, (out,)))))
    recording_for.cache_clear()


def fitted(tile, layout, dtype):
    """float32 weights pass through shared memory, where gfx942 has room for 64 rows of them."""
    return tile._replace(block_n=min(tile.block_n, 64)) if layout.operand_dtype(dtype) == torch.float32 else tile


def ones(number_format, shape, device, row_scales=1.0):
    """Weights whose codes and group scales all stand for 1."""
    *rows, columns = shape
    codes = torch.full((*rows, columns // 2), 0x11 * number_format.values.index(1.0), dtype=torch.uint8, device=device)
    scales = torch.full((*rows, columns // number_format.group_size), 127 if number_format == MXFP4 else 1)
    scales = scales.to(device, scale_dtype(number_format, torch.bfloat16))
    return QuantizedWeight(number_format, codes, scales, torch.ones(rows, device=device) * row_scales)


@dataclass
class MoECase:
    layout: Layout
    x: torch.Tensor
    w13: QuantizedWeight
    w2: QuantizedWeight
    weights: torch.Tensor
    ids: torch.Tensor
    activation: Activation = SWIGLU
    expert_map: torch.Tensor | None = None

    @classmethod
    def random(cls, layout, shape, tokens, device, dtype=torch.bfloat16, seed=0):
        generator = torch.Generator(device).manual_seed(seed)
        options = {"device": device, "generator": generator}
        experts = shape.local_experts
        w13 = random_weight(layout.format, (experts, 2 * shape.intermediate, shape.hidden), dtype, generator)
        w2 = random_weight(layout.format, (experts, shape.hidden, shape.intermediate), dtype, generator)
        x = (8 * torch.randn(tokens, shape.hidden, **options)).to(dtype)  # Large enough to reach the clamps.
        weights, ids = torch.rand(tokens, shape.experts, **options).topk(shape.top_k)
        expert_map = None
        if shape.expert_parallel > 1:  # The last rank's, with at least one slot.
            expert_map = (torch.arange(shape.experts, device=device) - shape.experts + experts).clamp(min=-1).int()
            ids[0, 0] = shape.experts - 1
        return cls(layout, x, w13, w2, weights, ids.int(), shape.activation, expert_map)

    def packed(self):
        return pack(self.w13, self.layout, gated=True), pack(self.w2, self.layout)

    def run(self, config=PLAIN, packed=None):
        out = torch.full_like(self.x, torch.nan)
        routes = self.weights, self.ids, self.expert_map
        gate_up, down = (fitted(tile, self.layout, out.dtype) for tile in (config.gate_up, config.down))
        config = config._replace(gate_up=gate_up, down=down)
        moe(out, self.x, *(packed or self.packed()), *routes, self.activation, self.layout, config)
        return out

    def expected(self, exact=False):
        reference, x = (Reference(), self.x.float()) if exact else (reference_for(self.layout), self.x)
        return reference.moe(x, self.w13, self.w2, self.weights, self.ids, self.expert_map, self.activation)
