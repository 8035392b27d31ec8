"""Run a loaded MoE layer against the reference, on the checkpoint's own values."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight, scale_dtype
from vllm_kimi_plugin.integration.asking import read_back
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.patches.probes import is_raised_by_plugin, shows_a_change
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.selfcheck.batched import try_batched
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError, Noise, compare
from vllm_kimi_plugin.kernels.selfcheck.trial import ExpertSample
from vllm_kimi_plugin.kernels.selfcheck.variants import batched_token_counts
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.settings import SELF_CHECK

# vLLM's kernels are held to exact arithmetic, and may round activations to 4 bits.
_VLLM_TOLERANCE, _VLLM_SCATTER = 0.3, 0.12
_FP8_ERROR = 0.12
"""Twice what FP8 activations cost."""
# Those of fp8-compute round to FP8. That moves a token's whole result, so only many tokens show the gain.
_FP8_SCATTER, _FP8_DRIFT, _TOKENS_FOR_GAIN = 0.05, 0.02, 256


def largest_batch() -> int:
    """Return the most tokens that one rank gets in a step. It needs a current vLLM config."""
    return int(get_current_vllm_config().scheduler_config.max_num_batched_tokens)


@contextmanager
def stop_on_mismatch(name: str) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        raise PluginError(
            f"{name} FAILED ITS SELF-CHECK: with the checkpoint's weights, {error}. Please report this. "
            f"VLLM_KIMI_BACKEND chooses another backend, and {SELF_CHECK}=off skips the check."
        ) from error


def local_experts(module: Any) -> list[int]:
    """Return the global ids of this rank's experts, in local order."""
    expert_map = module.expert_map_manager.expert_map
    places = range(module.global_num_experts) if expert_map is None else expert_map.tolist()
    return [expert for _, expert in sorted((place, expert) for expert, place in enumerate(places) if place >= 0)]


@dataclass(eq=False)
class SpotCheck:
    """Keeps some of a layer's experts as they load, and then holds the layer's output to their reference."""

    module: Any
    layer: Layer
    kernel: Any
    """None if it is vLLM's."""
    is_due: bool = True
    is_first: bool = False
    """Of its shape and format. It runs every variant of the plugin's kernels."""
    largest_batch: int = field(default_factory=largest_batch)
    tensors: dict[tuple[int, str], dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    has_run: bool = False

    @property
    def shape(self) -> MoEShape:
        assert isinstance(self.layer.shape, MoEShape)
        return self.layer.shape

    @cached_property
    def sample(self) -> list[int]:
        """Return one more expert than a token chooses, spread evenly from this rank's first to its last."""
        experts = local_experts(self.module)
        places = torch.linspace(len(experts) - 1, 0, self.shape.top_k + 1, dtype=torch.float32, device="cpu").round()
        return [experts[place] for place in places.long().unique().tolist()]

    def again(self) -> None:
        """Check the next update too, but only at a few token counts, since the KV cache has taken the memory."""
        self.is_due, self.is_first = self.is_due or self.has_run, False
        self.tensors.clear()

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
            # Loading casts floating-point scales to the model's dtype.
            scales = whole.scales.to(scale_dtype(dialect.format, self.module.params_dtype))
            parts = replace(whole, scales=scales).tensors
            slices.append(
                [part.chunk(config.tp_size, dim)[config.tp_rank] if dim < part.dim() else part for part in parts]
            )
        stacked = (torch.cat(parts).unflatten(0, (len(self.sample), -1)) for parts in zip(*slices, strict=True))
        return QuantizedWeight(dialect.format, *(tensor.to(Device.current.torch_device) for tensor in stacked))

    def _batch(self, tokens: int, experts: ExpertSample, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Random tokens, router weights and routes, among the sample and experts of other ranks."""
        shape, device = self.shape, generator.device
        elsewhere = sorted(set(range(shape.experts)) - set(local_experts(self.module)))
        choices = self.sample + elsewhere[: max(2, shape.top_k - len(self.sample))]
        scores = torch.rand(tokens, len(choices), dtype=torch.float32, device=device, generator=generator)
        scores[0, len(self.sample) - 1] = 1  # The last expert has the largest offsets.
        ids = torch.tensor(choices, dtype=torch.int32, device=device)[scores.topk(shape.top_k).indices]
        weights = scores.new_full(ids.shape, 1 / shape.top_k)
        if self.kernel is not None or not self.module.quant_method.is_monolithic:
            weights.uniform_(0.2 / shape.top_k, 1.8 / shape.top_k, generator=generator)
        return experts.inputs(tokens, self.module.params_dtype, generator), weights, ids

    def _run(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        module = self.module
        if self.kernel is None:
            from vllm_kimi_plugin.integration.lone_layer import run_experts  # A vLLM may lack what it needs.

            x = torch.nn.functional.pad(x, (0, module.moe_config.hidden_dim - self.shape.hidden))
            return run_experts(module, x, weights, ids)[:, : self.shape.hidden]
        out = torch.full_like(x, torch.nan)
        self.kernel(out, x, *module.quant_method.weights(module), weights, ids, module.expert_map)
        return out

    def _vllm_noise(self, x: Tensor) -> Noise:
        if hasattr(self.module.quant_method, "dialect"):  # Of fp8-compute.
            return Noise(x.dtype, _FP8_SCATTER, _FP8_DRIFT if len(x) >= _TOKENS_FOR_GAIN else math.inf)
        return Noise(x.dtype, _VLLM_SCATTER, math.inf)

    def _error(self, experts: ExpertSample, x: Tensor, weights: Tensor, ids: Tensor) -> float:
        if self.kernel is not None:
            return replace(experts, reference=self.kernel.reference_for(len(x))).try_kernel(self._run, x, weights, ids)
        # First, because a kernel of vLLM's may overwrite its input.
        expected = experts.expected(x, weights, ids)
        result, what = self._run(x, weights, ids), f"the output for {len(x)} tokens"
        error = compare(what, result, expected, self._vllm_noise(x))
        if error > _VLLM_TOLERANCE:
            raise MismatchError(f"{what} is {error:.1%} off the reference")
        return error

    def _token_counts(self) -> list[int]:
        device, config = Device.current, self.module.moe_config
        counts = set(device.checked_token_counts)
        if self.is_first and self.kernel is not None:
            # Dispatch can bring every rank's tokens.
            largest = self.largest_batch * config.dp_size * config.pcp_size
            counts.update(device.variant_token_counts(self.kernel, self.shape, self.module.params_dtype, largest))
        return sorted(counts)

    def _batched_errors(self, experts: ExpertSample, generator: torch.Generator) -> Iterator[float]:
        """In buffers of dispatch's own size. The first layer runs each recording that a batch can get."""
        module, config, local = self.module, self.module.moe_config, local_experts(self.module)
        capacity, places = config.max_num_tokens * config.ep_size, [local.index(expert) for expert in self.sample]
        shape = len(local), capacity, config.hidden_dim
        buffer = torch.empty(shape, dtype=module.params_dtype, device=generator.device)
        packed, top_k = module.quant_method.weights(module), self.shape.top_k
        counts = batched_token_counts(config.ep_size, capacity, self.kernel.exact_tokens)
        for tokens in counts if self.is_first else [config.ep_size]:
            yield try_batched(self.kernel, packed, experts, places, buffer, tokens, top_k, generator)

    def _errors(self, experts: ExpertSample, generator: torch.Generator) -> Iterable[float]:
        if self.layer.is_batched and self.kernel is not None:
            return self._batched_errors(experts, generator)
        return (self._error(experts, *self._batch(tokens, experts, generator)) for tokens in self._token_counts())

    def _warn_unchecked(self, cause: str) -> None:
        name, kernel = self.module.layer_name, read_back(self.module).class_name
        logger.warning("vllm-kimi: %s on %s could not be checked against its checkpoint: %s", name, kernel, cause)

    def run(self) -> None:
        """Compare the loaded layer's results with the reference on the sampled experts, if a check is due."""
        if not self.is_due:
            return
        self.is_due, self.has_run, name = False, True, self.module.layer_name
        w13, w2 = self._slices(("w1", "w3")), self._slices(("w2",))
        if self.kernel is None and self.module.moe_config.moe_parallel_config.use_all2all_kernels:
            self._warn_unchecked("one rank cannot run it alone")
            return
        if self.kernel is not None:
            self.kernel = self.module.quant_method.kernel  # Its weights may have made it stay exact.
        experts = ExpertSample(self.sample, w13, w2, self.shape.activation, Reference())
        generator = torch.Generator(w13.codes.device).manual_seed(0)
        with stop_on_mismatch(name):
            try:
                error = max(self._errors(experts, generator))
            except Exception as failure:
                is_our_bug = is_raised_by_plugin(failure) and not shows_a_change(failure, is_tested_version=True)
                if self.kernel is not None or isinstance(failure, MismatchError) or is_our_bug:
                    raise
                # A kernel of vLLM's may need more of the engine than is there yet. That says nothing of its results.
                self._warn_unchecked(repr(failure))
                return
        logger.info("vllm-kimi: %s matches its checkpoint (%.2f%% off the reference)", name, 100 * error)
        if error > _FP8_ERROR:
            logger.warning(
                "vllm-kimi: %s is %.0f%% off, so vLLM's kernel seems to round activations to 4 bits. "
                "VLLM_KIMI_BACKEND=adaptive rounds them to FP8 at most.",
                name, 100 * error,
            )  # fmt: skip


class SpotChecks:
    """Of the first MoE layer of each shape and format, and of the last layer."""

    def __init__(self) -> None:
        self.kinds: set[Layer] = set()
        self.last: SpotCheck | None = None

    def enroll(self, module: Any, layer: Layer, kernel: Any) -> SpotCheck:
        # A kernel of vLLM's may route a hash-routed layer by its table, where we cannot choose the experts.
        is_due = kernel is not None or not module.moe_config.has_hash_routing
        check = SpotCheck(module, layer, kernel, is_due, is_first=layer not in self.kinds)
        if is_due:
            if self.last and not self.last.is_first:
                self.last.is_due = False
            self.kinds.add(layer)
            self.last = check
        return check
