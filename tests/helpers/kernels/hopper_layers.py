"""Run the plugin's layers through their custom ops, with the configs that an H100 gets, and check every row.

A layer keeps its config and its activation, but has two or three experts and, unless it is `real`, shorter widths.
"""

from dataclasses import dataclass
from functools import partial

import torch

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.config import SHORT_K, TOKEN_BUCKETS, config_for
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.selfcheck.batched import try_batched
from vllm_kimi_plugin.kernels.selfcheck.trial import ExpertSample, random_tokens, try_linear
from vllm_kimi_plugin.kernels.shapes import STEP, LinearShape
from vllm_kimi_plugin.tools.bench.workloads import EVERY_LAYER
from vllm_kimi_plugin.tuning.defaults import default_schedule

GPU = NAMED_GPUS["h100"]


def _columns(tile):
    """Without a split, the loop over K still turns more often than it has stages."""
    return STEP * tile.unroll * (tile.num_stages + 1 if tile.split_k == 1 else 2 * tile.split_k)


@dataclass(frozen=True)
class Layer:
    workload: str
    format: str
    backend: str
    tokens: int
    """They choose the default config."""
    dtype: torch.dtype = torch.bfloat16
    portable: bool = False
    real: bool = False
    padded: bool = False
    """Its widths are no multiples of 128."""
    batched: bool = False
    spans: bool = False
    """It has over 4,096 slots, so that routing takes two launches."""

    def __str__(self):
        options = [name for name, value in vars(self).items() if value is True]
        dtype = [] if self.dtype == torch.bfloat16 else [str(self.dtype).removeprefix("torch.")]
        return "-".join([self.workload, self.format, self.backend, str(self.tokens), *dtype, *options])

    @property
    def layout(self):
        return Layout(FORMATS[self.format], self.backend, GPU.arch, self.portable)

    @property
    def config(self):
        return config_for(default_schedule(GPU, self.layout, self.dtype, EVERY_LAYER[self.workload]), self.tokens)

    def check(self):
        """Raise if any row is wrong."""
        shape, generator = EVERY_LAYER[self.workload], torch.Generator().manual_seed(0)
        (self._check_linear if isinstance(shape, LinearShape) else self._check_moe)(shape, self.config, generator)

    def _check_linear(self, shape, tile, generator):
        if not self.real:
            shape = LinearShape(2 * max(tile.block_n, 64), _columns(tile))
        if self.padded:
            shape = LinearShape(shape.outputs - 27, shape.inputs - 96)
        weight = random_weight(self.layout.format, shape, self.dtype, generator)
        kernel = LinearKernel(self.layout, shape.outputs, (tile,) * len(TOKEN_BUCKETS))
        x = random_tokens(tile.block_m + 3, shape.inputs, generator).to(self.dtype)
        try_linear(partial(kernel, weight=kernel.pack(weight[None])), kernel.reference, x, weight)

    def _narrowed(self, shape, config):
        """The shape and the config. A short K stays, since it chooses the down GEMM's kernel."""
        if not self.real:
            config = config._replace(down=config.down._replace(repeat=min(config.down.repeat, 4)))
            hidden, columns = _columns(config.gate_up), config.down.block_n * config.down.repeat
            while hidden % columns:
                hidden += STEP * config.gate_up.unroll * config.gate_up.split_k
            intermediate = shape.intermediate if shape.intermediate <= SHORT_K else _columns(config.down)
            shape = shape._replace(hidden=hidden, intermediate=intermediate)
        if self.padded:
            shape = shape._replace(hidden=shape.hidden - 96, intermediate=shape.intermediate - 32)
        return shape, config

    def _routes(self, top_k, config, experts, generator):
        """The experts get a full block and three rows, then enough for each shorter tile. Some slots go to none."""
        if config.unsorted:
            tokens = min(self.tokens, 3)
            ids, slots = torch.arange(tokens + 1) % experts, tokens * top_k
        else:
            counts = torch.tensor([config.gate_up.block_m + 3, config.gate_up.block_m // 2 - 1, 1][:experts])
            ids = torch.arange(experts).repeat_interleave(counts * (5 if self.spans else 1))
            slots = -(-(4200 if self.spans else len(ids) + 3) // top_k) * top_k
        ids = torch.cat((ids, torch.full((slots - len(ids),), -1)))
        return ids[torch.randperm(slots, generator=generator)].view(-1, top_k)

    def _check_moe(self, shape, config, generator):
        (shape, config), layout, dtype = self._narrowed(shape, config), self.layout, self.dtype
        count = 2 if config.gate_up.block_m == 16 else 3
        w13 = random_weight(layout.format, (count, 2 * shape.intermediate, shape.hidden), dtype, generator)
        w2 = random_weight(layout.format, (count, shape.hidden, shape.intermediate), dtype, generator)
        kernel = MoEKernel(layout, shape.activation, (config,) * len(TOKEN_BUCKETS))
        packed, places = [kernel.pack(w13, gated=True), kernel.pack(w2)], list(range(count))
        ids, names, expert_map = self._routes(shape.top_k, config, count, generator), places, None
        if shape.expert_parallel > 1:
            names, expert_map = [shape.experts - 1, 5, 40][:count], torch.full((shape.experts,), -1, dtype=torch.int32)
            expert_map[names] = torch.arange(count, dtype=torch.int32)
            ids = torch.tensor([*names, 7])[ids]
        experts = ExpertSample(names, w13, w2, shape.activation, kernel.reference)
        if self.batched:
            rows = config.gate_up.block_m + 3
            buffer = torch.empty(count, rows + 2, shape.hidden, dtype=dtype)
            try_batched(kernel, packed, experts, places, buffer, rows, shape.top_k, generator)
            return

        x, weights = experts.inputs(len(ids), dtype, generator), torch.rand(ids.shape, generator=generator)
        # Under expert parallelism the ids stay int64, as all-to-all backends give them.
        out, ids = torch.full_like(x, torch.nan), ids.int() if expert_map is None else ids
        experts.try_kernel(lambda *_: kernel(out, x, *packed, weights, ids, expert_map) or out, x, weights, ids)
        unrounded = Reference().moe(x.float(), w13, w2, weights, ids, expert_map, shape.activation)
        assert relative_error(out, unrounded) < (0.15 if layout.is_fp8 else 0.015)
