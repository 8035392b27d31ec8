"""Describe the machine and the environment that a plan is for."""

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.lookup import quantization_of
from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu, detect_gpu
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.parts import Draft
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS
from vllm_kimi_plugin.selection.attention import AITER_MLA, AttentionRequest
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.memory import Sizer
from vllm_kimi_plugin.selection.request import SWITCHES, Deployment
from vllm_kimi_plugin.tools.catalog import MEMORY_BYTES
from vllm_kimi_plugin.tools.configs import longest_sequence
from vllm_kimi_plugin.tools.planner.fit import Fit
from vllm_kimi_plugin.tools.planner.installed_vllm import installed_gaps
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE
from vllm_kimi_plugin.tools.planner.planner import Planner
from vllm_kimi_plugin.tools.planner.search import GPU_COUNTS
from vllm_kimi_plugin.tuning.profile import load_profile


class Machine(NamedTuple):
    """The GPUs to plan for: this machine's, or a named kind."""

    name: str
    gpu: Gpu
    memory_bytes: int
    has_aiter: bool
    gpus: int | None = None

    @property
    def known_name(self) -> str | None:
        """The name under which `--gpu` knows this kind, if it does."""
        alike = (
            name
            for name, gpu in NAMED_GPUS.items()
            if gpu == self.gpu and abs(MEMORY_BYTES[name] / self.memory_bytes - 1) < 0.02
        )
        names = sorted(alike, key=lambda name: name not in self.name.lower())
        return names[0] if names else None


def find_machine(name: str | None) -> Machine:
    """Describe the named GPU, with the libraries of vLLM's official image, or else this machine's."""
    name = settings.normalize(name) if name else settings.read_settings().dry_run
    if name:
        if name not in NAMED_GPUS:
            raise PluginError(f"unknown GPU {name!r}; known are {', '.join(NAMED_GPUS)}")
        return Machine(name, NAMED_GPUS[name], MEMORY_BYTES[name], NAMED_GPUS[name].arch.is_amd)
    gpu = detect_gpu()
    if gpu is None:
        raise PluginError(
            f"this machine has no sm90, gfx942 or gfx950 GPU; name one with --gpu: {', '.join(NAMED_GPUS)}"
        )
    import torch

    device = torch.cuda.get_device_properties(0)
    has_aiter = gpu.arch.is_amd and find_spec("aiter") is not None
    return Machine(device.name, gpu, device.total_memory, has_aiter, torch.cuda.device_count())


def _is_on(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in ("1", "true")


def make_planner(
    config: Mapping[str, Any],
    machine: Machine,
    backend: str | None = None,
    dtype: str = "auto",
    kv_dtype: str = "auto",
    is_speculative: bool = False,
    draft: Draft | None = None,
) -> Planner:
    """Return a model's planner. vLLM's and the plugin's variables count as they would for `vllm serve`."""
    model, chosen = describe_model(config, machine.gpu.arch.is_amd), settings.read_settings()
    if draft:
        model = model.with_draft(draft)
    if backend:
        chosen = replace(chosen, backend=backend, nvfp4_backend=None)
    if is_speculative and not model.speculative_method:
        raise PluginError("this checkpoint has no draft layers for speculative decoding, and no recipe names a draft")
    if dtype == "auto":
        dtype = "float16" if "float16" in (config.get("dtype"), config.get("torch_dtype")) else "bfloat16"
    quantization = quantization_of(config)
    if kv_dtype == "auto" and (
        quantization.get("kv_cache_scheme") or quantization.get("quantization", {}).get("kv_cache_quant_algo")
    ):
        # ModelOpt's hf_quant_config.json names no method.
        kv_dtype = "fp8_e4m3" if str(quantization.get("quant_method", "modelopt")).startswith("modelopt") else "fp8"

    switches = {name: _is_on(name) for name in (*SWITCHES, AITER_MLA, SITU_ACTIVATIONS) if name in os.environ}
    deployment = Deployment.of(
        machine.gpu,
        chosen,
        machine.has_aiter,
        switches,
        bfloat16=dtype == "bfloat16",
        memory_bytes=machine.memory_bytes,
        profile=load_profile(settings.data_folder(), machine.gpu, machine.name),
        gaps=installed_gaps(),
    )
    attention = AttentionRequest(
        machine.gpu.arch, model.attention, model.heads, model.is_moe, kv_dtype,
        speculative_method=model.speculative_method if is_speculative else None,
        speculative_tokens=model.speculative_tokens,
        aiter_installed=machine.has_aiter, switches=switches, repeatable=deployment.repeatable,
        may_switch=chosen.backend != settings.Backend.STOCK and not deployment.repeatable
        and Feature.AITER not in deployment.gaps,
        verifies_with_context=Feature.DCP_DRAFTS not in deployment.gaps,
    )  # fmt: skip
    itemsize = 4 if dtype == "float32" else 2
    sizer = Sizer(model, itemsize, 1 if kv_dtype.startswith("fp8") else itemsize, is_speculative)
    return Planner(sizer, deployment, attention, longest_sequence(config))


def choose_fit(planner: Planner, machine: Machine, gpus: int | None, tensor: int | None, expert: bool) -> Fit:
    """Return the layout for these GPUs, or for the machine's, or else for the fewest that hold the model."""
    gpus = gpus or tensor or machine.gpus
    if not gpus:
        smallest = planner.smallest(GPU_COUNTS)
        gpus = smallest.parallelism.gpus if smallest else GPUS_PER_NODE
    return planner.best(gpus, tensor, expert and gpus > 1)
