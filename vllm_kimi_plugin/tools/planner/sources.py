"""Where `plan` gets its answers: from the config for a family that it knows, and from rehearsals for any other."""

import json
import os
import sys
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import PluginError, UnknownModelError
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.hardware import GFX950, NAMED_GPUS, Architecture
from vllm_kimi_plugin.models.parts import Model, Parallelism
from vllm_kimi_plugin.selection.features import Feature, describe_gap
from vllm_kimi_plugin.selection.memory import as_stored
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.selection.stock import is_tuned
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel
from vllm_kimi_plugin.tools.catalog import PEAKS
from vllm_kimi_plugin.tools.configs import edits_for_vllm, text_size, unnamed_method
from vllm_kimi_plugin.tools.planner.command import dense_parents, fp8_option, serve_arguments, speculation_option
from vllm_kimi_plugin.tools.planner.drafts import published_draft
from vllm_kimi_plugin.tools.planner.fit import Serving
from vllm_kimi_plugin.tools.planner.machine import Machine, make_planner
from vllm_kimi_plugin.tools.planner.planner import LayerPlan, Planner
from vllm_kimi_plugin.tools.planner.roofline import Roofline, Workload
from vllm_kimi_plugin.tools.planner.search import Estimator
from vllm_kimi_plugin.tools.planner.speed import AMD, NVIDIA, Replica
from vllm_kimi_plugin.tools.recipes import recipe_variables
from vllm_kimi_plugin.tools.rehearsal.estimator import RehearsedSizes
from vllm_kimi_plugin.tools.rehearsal.process import rehearsals

_KINDS = {"moe": "MoE experts", "linear": "linear layers"}
_AS_BUILT = "as vLLM built it in a rehearsal"


@dataclass
class Source(ABC):
    """Tells `plan` the sizes and the kernels of one model, and what its command needs."""

    estimator: Estimator
    model: Model | None
    location: str
    options: list[str]
    variables: dict[str, str]
    """This and the last two are for `vllm serve`."""
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None
    """Why vLLM cannot run the checkpoint in any layout, though it can be sized."""
    is_rehearsed: ClassVar[bool] = False

    @abstractmethod
    def choices(self, layout: Parallelism, serving: Serving) -> dict[str, Any]:
        """The part of the report that tells of weights and kernels."""

    @abstractmethod
    def with_draft(self) -> "Source":
        """Return the source for the same model with the draft of its recipe."""

    def options_for(self, layout: Parallelism) -> list[str]:
        """Return the options of `vllm serve` that neither the layout nor `Serving` stands for."""
        return self.options

    def replica(self, layout: Parallelism, serving: Serving, workload: Workload) -> Replica | None:
        """Return the model of its speed, or None if the model or the GPU is not known well enough."""
        return None


def _kind_of_layer(plan: LayerPlan) -> dict[str, Any]:
    *rejected, chosen = plan.selection.candidates
    switch = plan.exact_tokens if chosen.backend == settings.Backend.ADAPTIVE else None
    return {
        "kind": plan.layer.kind,
        "format": plan.layer.format,
        "stock": plan.stock,
        "backend": chosen.backend,
        "kernel": chosen.kernel,
        "fp8_from_tokens": switch and switch + 1,
        "why": chosen.reason,
        "rejected": {candidate.name: candidate.reason for candidate in rejected},
    }


def _kernels(layers: list[dict[str, Any]], is_moe: bool) -> dict[str, Any]:
    kinds = list({repr(kind): kind for kind in layers}.values())
    unquantized = {"backend": settings.Backend.STOCK if is_moe else None}
    experts = next((kind for kind in kinds if kind["kind"] == _KINDS["moe"]), unquantized)
    return {"moe_backend": experts["backend"], "moe_kernel": experts.get("kernel"), "layers": kinds}


def _fp8_savings(planner: Planner, layout: Parallelism) -> dict[str, Any] | None:
    if not planner.sizer.fp8_parents:
        return None
    backends, after, before = planner.backends(layout), planner.sizer, replace(planner.sizer, fp8_parents=())
    return {
        "modules": list(after.fp8_parents),
        "saved_bytes_per_gpu": before.fullest(layout, backends) - after.fullest(layout, backends),
        "read_bytes_per_token": after.read_bytes(layout, backends),
        "read_bytes_per_token_without": before.read_bytes(layout, backends),
    }


def _expert_bits(plans: list[LayerPlan], arch: Architecture) -> int:
    """Return the width of the numbers that the experts' kernel multiplies in a large batch."""
    if not plans or not plans[0].layer.is_moe:
        return 16
    scheme, chosen = plans[0].layer.scheme, plans[0].selection.chosen
    if chosen.backend != settings.Backend.STOCK:
        return 16 if chosen.backend == settings.Backend.W4A16 else 8
    if arch == GFX950 and chosen.kernel == VllmKernel.AITER and isinstance(scheme, Dialect) and scheme.name == "mxfp4":
        return 8 if scheme.weight_only else 4
    return 8 if "fp8" in scheme.name or chosen.kernel in (VllmKernel.HUMMING_FP8, VllmKernel.CUTLASS) else 16


@dataclass
class _FromConfig(Source):
    estimator: Planner
    _: KW_ONLY
    config: Mapping[str, Any]
    gpu_name: str | None

    def choices(self, layout: Parallelism, serving: Serving) -> dict[str, Any]:
        planner = self.estimator.serving_with(serving)
        attention = planner.attention(layout)
        return {
            "weight_bytes": planner.whole_bytes(layout),
            "stored_weight_bytes": planner.sizer.fullest(Parallelism(), as_stored),
            **_kernels([*map(_kind_of_layer, planner.layers(layout))], planner.sizer.model.is_moe),
            "attention_backend": attention.backend or "stock",
            "attention": {
                "stock": planner.stock_attention(layout) or "stock",
                "block_size": attention.block_size and self.estimator.fit(layout, serving).block_size,
                "why": attention.reason,
                "rejected": attention.rejected,
                "sets": planner.variables(layout),
            },
            "fp8_dense": _fp8_savings(planner, layout),
        }

    def with_draft(self) -> Source:
        planner = self.estimator
        request = replace(planner.attention_request, speculative_method=planner.sizer.model.speculative_method)
        return replace(
            self, estimator=replace(planner, sizer=replace(planner.sizer, with_drafts=True), attention_request=request)
        )

    def options_for(self, layout: Parallelism) -> list[str]:
        return [*self.options, *self.estimator.recipe(layout).flags()]

    def _capacity(self, layout: Parallelism, serving: Serving, workload: Workload) -> int:
        """Return how many such requests run at once. Each engine's cache holds the shared prefix only once."""
        own = self.estimator.fit(layout, serving._replace(max_model_len=workload.length - workload.cached_len))
        free = 1.0
        if workload.cached_len:
            prefixes = self.estimator.fit(layout, serving._replace(max_model_len=workload.cached_len)).concurrency
            free = 1 - 1 / max(prefixes, 1)
        return max(1, own._replace(concurrency=own.concurrency * free).users)

    def replica(self, layout: Parallelism, serving: Serving, workload: Workload) -> Replica | None:
        if not self.gpu_name:
            return None
        planner, arch = self.estimator.serving_with(serving), self.estimator.attention_request.arch
        plans = planner.layers(layout)
        roofline = Roofline(
            planner.sizer, self.config, PEAKS[self.gpu_name], layout, planner.backends(layout),
            _expert_bits(plans, arch), planner.value_bytes(layout), planner.batch_tokens(serving),
        )  # fmt: skip
        experts = ((plan.layer, plan.selection.chosen) for plan in plans if plan.layer.is_moe)
        slow = (
            one.kernel
            for layer, one in experts
            if one.backend == settings.Backend.STOCK and not is_tuned(one.kernel, layer, arch)
        )
        capacity = self._capacity(layout, serving, workload)
        return Replica(roofline, self.gpu_name, AMD if arch.is_amd else NVIDIA, workload, capacity, next(slow, None))


@dataclass
class _FromRehearsals(Source):
    estimator: RehearsedSizes
    is_rehearsed: ClassVar[bool] = True

    def with_draft(self) -> Source:
        assert self.model is not None
        sizes, option = self.estimator, speculation_option(self.model)
        return replace(self, estimator=replace(sizes, arguments_for=lambda *how: [*sizes.arguments_for(*how), option]))

    def choices(self, layout: Parallelism, serving: Serving) -> dict[str, Any]:
        report, alone = self.estimator.report(layout, serving), self.estimator.alone
        built = report.layers or alone.layers
        unknown: dict[str, Any] = dict.fromkeys(("format", "stock", "fp8_from_tokens"))
        unknown |= {"why": _AS_BUILT, "rejected": {}}
        layers = [
            {"kind": _KINDS[layer["kind"]], **unknown, "backend": layer["backend"], "kernel": layer["kernel"]}
            for layer in built
            if layer["kind"] in _KINDS and layer["kernel"] != "unquantized"
        ]
        backends = dict.fromkeys(layer["kernel"] for layer in built if layer["kind"] == "attention")
        attention = {"stock": None, "block_size": report.block_size, "why": _AS_BUILT}
        return {
            "weight_bytes": alone.weight_bytes_per_gpu,
            "stored_weight_bytes": None,
            **_kernels(layers, any(layer["kind"] == "moe" for layer in built)),
            "attention_backend": ", ".join(backends) or "stock",
            "attention": {**attention, "rejected": {}, "sets": report.environment},
            "fp8_dense": None,
        }


def _location(model: str, config_path: Path) -> str:
    """Return what `vllm serve` would be given. A config under another name does not say where the weights are."""
    if not os.path.exists(os.path.expanduser(model)):
        return model
    return str((config_path.parent if config_path.name == "config.json" else config_path).absolute())


def _variables(backend: str | None) -> dict[str, str]:
    chosen = settings.read_settings()
    chosen = replace(chosen, backend=backend, nvfp4_backend=None) if backend else chosen
    variables = {settings.BACKEND: chosen.backend} if chosen.backend != settings.AUTO else {}
    return variables | ({settings.NVFP4_BACKEND: chosen.nvfp4_backend} if chosen.nvfp4_backend else {})


def _rehearsed_gpu(machine: Machine) -> str:
    if machine.gpu.arch.is_amd and not machine.has_aiter:
        raise PluginError("this model is sized by rehearsal, which takes AITER to be installed")
    if machine.known_name:
        return machine.known_name
    raise PluginError(f"this model is sized by rehearsal, which needs one of --gpu {', '.join(NAMED_GPUS)}")


@contextmanager
def open_source(
    question: Namespace, path: Path, config: Mapping[str, Any], machine: Machine, serving: Serving
) -> Iterator[Source]:
    """Yield what sizes this model: its config if the family is known, or else a series of rehearsals."""
    location, variables = _location(question.model, path), _variables(question.backend)
    options, notes = [f"--dtype={question.dtype}"] * (question.dtype != "auto"), []
    if method := unnamed_method(path):
        options.append(f"--quantization={method}")
    if location.endswith(".json"):
        notes.append(f"{question.model} is only a config. In the command, put the checkpoint's folder or hub id.")
    if question.backend == settings.Backend.STOCK:
        variables |= recipe_variables(machine.gpu.arch, machine.has_aiter)
    refusal = None
    if edits := edits_for_vllm(config):
        refusal = f"vLLM cannot read model_type={config['model_type']}; put {json.dumps(edits)[1:-1]} in config.json"
    try:
        planner = make_planner(
            {**config, **edits}, machine, question.backend, question.dtype, serving.kv_cache_dtype or "auto",
            question.speculative, published_draft(config, question.model),
        )  # fmt: skip
    except UnknownModelError as error:
        if question.speculative or question.fp8_dense:
            raise PluginError(f"--speculative and --fp8-dense need a model that plan knows: {error}") from error
        model = None
        options += ["--trust-remote-code"] * ("auto_map" in config)
        notes.append("The command has no tool or reasoning parser; vLLM's recipe for this model names them.")
        # The engine switches it on only for the families that it knows, and the sparse indexer fails without it.
        if machine.has_aiter and text_size(config, "index_topk") and AITER not in os.environ:
            variables[AITER] = "1"
    else:
        planner = planner.as_stock() if question.backend == settings.Backend.STOCK else planner
        model, gaps = planner.sizer.model, planner.deployment.gaps
        lost = [Feature.PLUGIN] if Feature.PLUGIN in gaps else gaps
        notes += (f"{describe_gap(feature, gaps[feature])}." for feature in lost)
        options += [speculation_option(model)] if question.speculative else []
        if question.fp8_dense:
            planner.sizer = replace(planner.sizer, fp8_parents=dense_parents(model))
            options.append(fp8_option(planner.sizer.fp8_parents))
        if model.has_known_cache:
            yield _FromConfig(
                planner, model, location, options, variables, notes, refusal, config=config, gpu_name=machine.known_name
            )
            return

    def arguments_for(layout: Parallelism, serving: Serving) -> list[str]:
        return serve_arguments(str(path.absolute()), model, layout, [*serving.options(), *options])

    gpu_name = _rehearsed_gpu(machine)
    if sys.stderr.isatty():
        print("Rehearsing each layout of this model, which takes a minute or more.", file=sys.stderr)
    with rehearsals(gpu_name, variables) as rehearse:
        sizes = RehearsedSizes(config, machine.memory_bytes, rehearse, arguments_for, serving)
        if not sizes.alone.layers:
            raise PluginError(f"vLLM cannot build this model on {gpu_name}: {' '.join(str(sizes.alone.error).split())}")
        yield _FromRehearsals(sizes, model, location, options, variables, notes)
