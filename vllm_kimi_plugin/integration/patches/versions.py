"""All that differs between the supported releases of vLLM. A server's vLLM is never changed to make up for it.

Each function imports what it needs, so that `plan` can read the lists of releases without vLLM.
"""

import os
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm_kimi_plugin.selection.features import Feature, Gaps
from vllm_kimi_plugin.selection.vllm_kernels import KERNEL_OF_CLASS

TESTED_VERSION = "0.35.0"
"""The release that all tests run against."""
_NO_FLYDSL = {Feature.FLYDSL: "vLLM has that kernel for gfx942 only from 0.35.0"}
SUPPORTED: dict[str, Gaps] = {"0.33.0": _NO_FLYDSL, "0.34.0": _NO_FLYDSL, TESTED_VERSION: {}, "0.36.0": {}}
"""Each release, with the features that `probes` finds it to lack."""


# 0.36 renamed its FP8 linear kernels, and added these. The selector knows a kernel by a class of 0.35's.
_ALIKE_CLASSES = {
    "AiterFlydslMxfp4Experts": "AiterMxfp4Experts",
    "AiterMxfp4Mxfp8Experts": "AiterMxfp4Experts",
    "AiterW4A4Experts": "AiterMxfp4Experts",
    "HummingExperts": "HummingIndexedExperts",
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel": "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
}
_RENAMED_ENDINGS = {"Fp8BlockLinearKernel": "Fp8BlockScaledMMKernel", "Fp8LinearKernel": "FP8ScaledMMLinearKernel"}
_KERNEL_OF_LOWERCASE = {name.lower(): kernel for name, kernel in KERNEL_OF_CLASS.items()}


def kernel_of_class(name: str) -> str:
    """Return the selector's name for a kernel class of any supported release, or else the class's own."""
    older = [name.removesuffix(new) + old for new, old in _RENAMED_ENDINGS.items() if name.endswith(new)]
    found = (_KERNEL_OF_LOWERCASE.get(one.lower()) for one in (_ALIKE_CLASSES.get(name, name), *older))
    return next(filter(None, found), name)


def release_of(version: str) -> str:
    """Drop the local part that ROCm's builds add, as in 0.35.0+rocm720."""
    return version.partition("+")[0]


def has_known_limits(attention: str, draft: str | None) -> bool:
    """Say whether `selection.combinations` holds here. 0.36 lifted some limits of sparse attention and of DSpark.

    `draft` is the speculative method, if that is what the limit is about.
    """
    release = release_of(import_module("vllm").__version__)
    return release in SUPPORTED and (release <= TESTED_VERSION or (attention != "sparse-mla" and draft != "dspark"))


def variable(name: str) -> Any:
    """Return a variable of vLLM's. Before 0.35 it lacks VLLM_STRICT_QUANT_SCHEME, and before 0.34 VLLM_RELOAD_MODE."""
    from vllm import envs

    if name == "VLLM_STRICT_QUANT_SCHEME":
        return getattr(envs, name, os.getenv(name) == "1")
    return getattr(envs, name, None)


def has_monokernel(kernel_config: Any) -> bool:
    """Say whether --monokernel is on, which not every release has."""
    return bool(getattr(kernel_config, "monokernel", False))


def interleave_with_a_draft(config: Any) -> int:
    """Return how many tokens in a row a DCP rank will keep. vLLM settles that once the weights are loaded."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    pulls = transfer is not None and transfer.has_connector("NixlConnector")
    may_change = getattr(parallel, "_allow_auto_resolve_cp_interleave_size", True)
    if pulls and may_change and not transfer.has_connector("MoRIIOConnector"):
        return int(config.cache_config.block_size)
    # The option's old name is deprecated, but still counts.
    return int(max(parallel.cp_kv_cache_interleave_size, getattr(parallel, "dcp_kv_cache_interleave_size", 1)))


def preserved_patterns(model_config: Any) -> tuple[str, ...]:
    """Return the user's patterns for parameters that no update sends."""
    return tuple(getattr(model_config, "sleep_preserve_parameter_names", None) or ())


def is_batched(moe: Any) -> bool:
    """Say whether dispatch gives each expert a batch of its own. 0.33 says that only in the parallel config."""
    name = "use_batched_activation_format"
    return bool(getattr(moe if hasattr(moe, name) else moe.moe_parallel_config, name))


def uses_first_mori(moe: Any) -> bool:
    """Say whether dispatch is MoRI's first version, which is the only one in 0.33."""
    return bool(moe.use_mori_epv1_kernels if hasattr(moe, "use_mori_epv1_kernels") else moe.use_mori_kernels)


def padded_format(formats: Any) -> Any:
    """Return the format of experts that take rows of padding. 0.33 gives such rows to its standard format."""
    return getattr(formats, "PaddedStandard", formats.Standard)


def make_modular_kernel(quant_config: Any, moe: Any, experts: Any, tables: Any, options: dict[str, Any]) -> Any:
    """Join an experts class to its dispatch. From 0.34, vLLM has a function for that."""
    from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

    # Else FlashInfer's one-sided dispatch would expect bfloat16.
    for_dispatch = {"input_dtype": moe.in_dtype}
    if make := _optional("vllm.model_executor.layers.fused_moe.oracle.base", "make_moe_kernel"):
        return make(quant_config, moe, experts, tables, prepare_finalize_kwargs=for_dispatch, experts_kwargs=options)
    dispatch = maybe_make_prepare_finalize(moe, quant_config, tables, allow_new_interface=True, **for_dispatch)
    if is_batched(moe):
        options = options | {
            "max_num_tokens": dispatch.max_num_tokens_per_rank(),
            "num_dispatchers": dispatch.num_dispatchers(),
        }
    return FusedMoEKernel(dispatch, experts(moe_config=moe, quant_config=quant_config, **options))


def _optional(module: str, name: str) -> Any:
    return getattr(import_module(module), name, None) if find_spec(module) else None


def _kernel_class(method: Any) -> str:
    held = list(vars(method).values())
    experts = [type(one.fused_experts) for one in held if hasattr(one, "fused_experts")]
    linear = [type(one) for one in held if ".kernels.linear" in type(one).__module__]
    name: str = [*experts, *linear, getattr(method, "experts_cls", None) or type(method)][0].__name__
    return "unquantized" if name.startswith("Unquantized") else name


def layer_kernels(model: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the kind and the kernel's class of each layer that has one."""
    for name, kind, kernel in _listed_kernels(model):
        if kernel == "INCLinearMethod":  # For AutoRound, it only wraps another method.
            scheme = model.get_submodule(name).quant_method.scheme
            kernel = _kernel_class(getattr(scheme, "linear_method", scheme))
        yield name, kind, kernel


def _listed_kernels(model: Any) -> Iterator[tuple[str, str, str]]:
    """From 0.35, vLLM lists them."""
    if collect := _optional("vllm.model_inspection", "collect_layer_backends"):
        yield from ((name, entry.kind, entry.backend) for entry in collect(model) for name in entry.modules)
        return
    for name, module in model.named_modules():
        if hasattr(module, "get_attn_backend"):
            yield name, "attention", module.get_attn_backend().get_name()
        elif method := getattr(module, "quant_method", None):
            kind = "moe" if hasattr(module, "moe_config") else "linear"
            yield name, kind, _kernel_class(getattr(module, "scheme", None) or method)


def modelopt_recipe(config: Any, prefix: str) -> dict[str, Any]:
    """Return the fields that a mixed-precision ModelOpt config has for this layer. Before 0.35, all share a group."""
    if resolve := getattr(config, "_resolve_layer_field", None):
        return {field: resolve(prefix, field) for field in ("quant_algo", "group_size", "weight_scale_encoding")}
    algorithm = config._resolve_quant_algo(prefix)
    alike = (layer for layer in config.quantized_layers.values() if str(layer.get("quant_algo")).upper() == algorithm)
    return {**next(alike, {}), "quant_algo": algorithm}


def has_plain_weight(auto_round_config: Any, prefix: str) -> bool:
    """Say whether vLLM has found a 16-bit weight for a layer of an AutoRound checkpoint. Not every release looks."""
    return bool({prefix, f"model.{prefix}"} & getattr(auto_round_config, "checkpoint_unquantized_modules", set()))


def has_gptq_experts(config: Any, prefix: str) -> bool:
    """Say whether a GPTQ checkpoint has quantized these experts. Before 0.35, vLLM takes that for granted."""
    ask = _optional("vllm.model_executor.layers.quantization.utils.gptq_utils", "is_moe_layer_gptq_quantized")
    return not ask or ask(prefix, config.modules_in_block_to_quantize)


def import_op_modules() -> None:
    """Import the modules that register compiled ops with torch. 0.33 has no separate one for the CPU."""
    for name in filter(find_spec, ("vllm._custom_ops", "vllm._cpu_ops")):
        import_module(name)


def block_fp8_kernel() -> Any:
    """Return the base class of the linear kernels for block FP8, which 0.36 moved and renamed."""
    package = "vllm.model_executor.kernels.linear"
    if find_spec(f"{package}.fp8"):
        return import_module(f"{package}.fp8.block_base").Fp8BlockLinearKernel
    return import_module(f"{package}.scaled_mm.BlockScaledMMLinearKernel").Fp8BlockScaledMMLinearKernel


def host_view_function() -> tuple[Any, str]:
    """Return the owner and the name of what maps host memory to the device. In 0.36 the platform does that."""
    from vllm.platforms import current_platform

    module, name = import_module("vllm.v1.worker.gpu.buffer_utils"), "get_accelerator_view_from_cpu_tensor"
    return module if hasattr(module, name) else current_platform, name


def share_memory_nodes(cpu_worker: Any) -> None:
    """Let the dry run's replicas share a NUMA node. From 0.35, vLLM gives each its own, and most machines have one."""
    if nodes := getattr(cpu_worker, "get_worker_memory_nodes", None):
        cpu_worker.get_worker_memory_nodes = lambda _assigned: nodes(None)


def offer_fp8_experts(experts: type) -> None:
    """Have vLLM's FP8 method use the dry run's experts. Before 0.35, a platform cannot bring its own."""
    from vllm.platforms import current_platform

    if hasattr(type(current_platform), "get_moe_backends"):
        current_platform.get_moe_backends = lambda: {"dry_run_reference": experts}
        return
    fp8: Any = import_module("vllm.model_executor.layers.quantization.fp8")
    plain = import_module("vllm.model_executor.layers.fused_moe.oracle.fp8").Fp8MoeBackend.TRITON
    fp8.select_fp8_moe_backend = lambda *_, **_named: (plain, experts)
