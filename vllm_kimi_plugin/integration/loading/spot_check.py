"""Run a loaded MoE layer against the reference, on the checkpoint's own values."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.integration.decisions import logger
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.loading.parameters import packed_weight
from vllm_kimi_plugin.integration.lone_layer import run_experts
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.settings import SELF_CHECK

# Against the same rounding; and against none, with kernels that may round activations to 4 bits.
_OUR_TOLERANCE, _VLLM_TOLERANCE = 0.05, 0.3
_CLAMPED_SPREAD = 12.0


def local_experts(module: Any) -> list[int]:
    """Their global ids, in local order."""
    expert_map = module.expert_map_manager.expert_map
    places = range(module.global_num_experts) if expert_map is None else expert_map.tolist()
    return [expert for _, expert in sorted((place, expert) for expert, place in enumerate(places) if place >= 0)]


@dataclass(eq=False)
class SpotCheck:
    module: Any
    layer: Layer
    kernel: Any
    """None if it is vLLM's."""
    is_due: bool = True
    tensors: dict[tuple[int, str], dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def shape(self) -> MoEShape:
        assert isinstance(self.layer.shape, MoEShape)
        return self.layer.shape

    @cached_property
    def sample(self) -> list[int]:
        """One token's worth of experts, from the first to the last."""
        experts = local_experts(self.module)
        places = torch.linspace(len(experts) - 1, 0, self.shape.top_k, dtype=torch.float32, device="cpu").round()
        return [experts[place] for place in places.long().unique().tolist()]

    def offer(self, expert: int, shard: str, name: str, tensor: Tensor) -> None:
        if self.is_due and expert in self.sample:
            self.tensors[expert, shard][name] = tensor.to("cpu", copy=True)

    def _slices(self, shards: tuple[str, ...]) -> QuantizedWeight:
        """This rank's, cut here and not by vLLM's loader."""
        dialect, config = self.layer.scheme, self.module.moe_config
        assert isinstance(dialect, Dialect)
        slices = []
        for expert, shard in itertools.product(self.sample, shards):
            tensors, dim = self.tensors.pop((expert, shard)), int(shard == "w2")
            whole = read_weight(dialect, tensors, [len(tensors[dialect.codes])])
            parts = whole.codes, whole.scales, whole.row_scales
            slices.append(
                [part.chunk(config.tp_size, dim)[config.tp_rank] if dim < part.dim() else part for part in parts]
            )
        stacked = (torch.cat(parts).unflatten(0, (len(self.sample), -1)) for parts in zip(*slices, strict=True))
        return QuantizedWeight(dialect.format, *(tensor.to(Device.current.torch_device) for tensor in stacked))

    def _error(self, tokens: int, w13: QuantizedWeight, w2: QuantizedWeight) -> float:
        module, shape, device = self.module, self.shape, w13.codes.device
        spread = 1.0 if shape.activation == Activation() else _CLAMPED_SPREAD
        gain = w13[-1].dequantize().norm(dim=-1).mean().clamp(min=1e-3)
        x = torch.randn(tokens, shape.hidden, device=device, generator=torch.Generator(device).manual_seed(0))
        x = (x * (spread / gain)).to(module.params_dtype)
        elsewhere = sorted(set(range(shape.experts)) - set(local_experts(module)))
        ids = torch.tensor([(self.sample + elsewhere)[: shape.top_k]] * tokens, dtype=torch.int32, device=device)
        weights = torch.full(ids.shape, 1 / shape.top_k, dtype=torch.float32, device=device)
        places = torch.arange(shape.top_k, device=device).expand_as(ids)
        routes = weights, places.masked_fill(places >= len(self.sample), -1), None

        padded_x = torch.nn.functional.pad(x, (0, module.moe_config.hidden_dim - shape.hidden))
        if self.kernel is None:
            result, expected = (
                run_experts(module, padded_x, weights, ids),
                Reference().moe(x.float(), w13, w2, *routes, shape.activation),
            )
        else:
            result, packed = torch.empty_like(padded_x), (packed_weight(module, "w13_"), packed_weight(module, "w2_"))
            self.kernel(result, padded_x, *packed, weights, ids, module.expert_map)
            expected = self.kernel.reference.moe(x, w13, w2, *routes, shape.activation)
        return relative_error(result[:, : shape.hidden], expected) if expected.any() else float(result.any())

    def run(self) -> None:
        if not self.is_due:
            return
        self.is_due, name = False, self.module.layer_name
        w13, w2 = self._slices(("w1", "w3")), self._slices(("w2",))
        if self.kernel is None and self.module.moe_config.moe_parallel_config.use_all2all_kernels:
            logger.warning("vllm-kimi: %s is not checked against its checkpoint: one rank cannot run it alone", name)
            return
        try:
            error = max(self._error(tokens, w13, w2) for tokens in Device.current.checked_token_counts)
        except Exception as failure:
            if self.kernel is not None:
                raise
            # A kernel of vLLM's may need more of the engine than is there yet. That says nothing of its results.
            logger.warning("vllm-kimi: %s could not be checked against its checkpoint: %r", name, failure)
            return
        if error > (_OUR_TOLERANCE if self.kernel else _VLLM_TOLERANCE):
            raise PluginError(
                f"{name} FAILED ITS SELF-CHECK: with the checkpoint's weights, its result is {error:.1%} off the "
                f"reference. Please report this. VLLM_KIMI_BACKEND chooses another backend, and {SELF_CHECK}=off "
                "skips the check."
            )
        logger.info("vllm-kimi: %s matches its checkpoint (%.2f%% off the reference)", name, 100 * error)


class SpotChecks:
    """Of the first MoE layer and the last."""

    def __init__(self) -> None:
        self.first: SpotCheck | None = None
        self.last: SpotCheck | None = None

    def enroll(self, module: Any, layer: Layer, kernel: Any) -> SpotCheck:
        # A kernel of vLLM's may route a hash-routed layer by its table, where we cannot choose the experts.
        check = SpotCheck(module, layer, kernel, is_due=kernel is not None or not module.moe_config.has_hash_routing)
        if check.is_due:
            if self.last and self.last is not self.first:
                self.last.is_due = False
            self.first, self.last = self.first or check, check
        return check
