"""The kernel that vLLM picks by itself, and those that its switches reach.

On a GPU the engine asks vLLM. The predictions here are for `plan` and the dry run, and tests hold them to vLLM's code.
"""

from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Packing, Uncovered
from vllm_kimi_plugin.hardware import GFX942, GFX950, Architecture
from vllm_kimi_plugin.kernels.shapes import STEP, Activation, LinearShape, MoEShape
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel, is_same_library

EMULATION, REFUSES, UNKNOWN = VllmKernel.EMULATION, "refuses", "unknown"


def _is_w4afp8(layer: Layer) -> bool:
    scheme = layer.scheme
    is_int4 = layer.format == "int4" and layer.source == "compressed-tensors"
    return is_int4 and isinstance(scheme, Dialect) and not scheme.weight_only


def _is_refused(layer: Layer, dialect: Dialect, arch: Architecture) -> bool:
    """For the checkpoint's groups or activations, whatever the kernel."""
    widths = layer.shape.widths
    if _is_w4afp8(layer):
        multiple = 256 if layer.is_moe else dialect.group_size
        return arch.is_amd or dialect.group_size != 128 or any(width % multiple for width in widths)
    if layer.format == "nvfp4" and layer.source == "quark":
        return dialect.weight_only
    return layer.has_wide_groups and any(width % dialect.group_size for width in widths)


def _hopper_experts(layer: Layer, shape: MoEShape) -> str:
    if layer.format == "fp8-block":
        return VllmKernel.FLASHINFER if shape.expert_parallel > 1 and not layer.has_situ else VllmKernel.TRITON
    if layer.format == "fp8-channel":
        return VllmKernel.TRITON if layer.source == "quark" else VllmKernel.CUTLASS
    if _is_w4afp8(layer):
        return VllmKernel.CUTLASS
    if layer.source == "quark" and layer.format != "nvfp4":
        return REFUSES if layer.format == "int4" else VllmKernel.HUMMING if layer.has_situ else VllmKernel.FLASHINFER
    if layer.format == "mxfp4":
        return {"compressed-tensors": VllmKernel.MARLIN, "deepseek-v4": VllmKernel.HUMMING_FP8}.get(
            str(layer.source), VllmKernel.HUMMING
        )
    return VllmKernel.HUMMING


def _hopper_linear(layer: Layer) -> str:
    if layer.source == "quark" and layer.format == "int4":
        return REFUSES
    if layer.has_wide_groups:
        assert isinstance(layer.shape, LinearShape)
        if layer.shape.outputs % STEP:
            return VllmKernel.HUMMING
        return VllmKernel.CUTLASS if _is_w4afp8(layer) else VllmKernel.MACHETE
    return {"fp8-block": VllmKernel.DEEP_GEMM, "fp8-channel": VllmKernel.CUTLASS}.get(layer.format, VllmKernel.HUMMING)


def _amd_experts(layer: Layer, shape: MoEShape, arch: Architecture, aiter: bool) -> str:
    if layer.format == "int4":
        if layer.source == "quark":
            return VllmKernel.AITER if aiter else REFUSES
        return EMULATION if layer.has_situ else VllmKernel.TRITON
    if layer.format == "mxfp4":
        if layer.source == "compressed-tensors":
            return VllmKernel.MARLIN  # Chosen, though ROCm builds lack it.
        if aiter and arch == GFX950:
            return VllmKernel.AITER
        return VllmKernel.TRITON if layer.source == "deepseek-v4" else EMULATION
    if layer.format == "mxfp8" and arch == GFX950:
        return VllmKernel.AITER if aiter and not layer.has_situ else VllmKernel.TRITON
    if layer.format == "mxfp8":
        is_plain = shape.expert_parallel == 1 and shape.activation == Activation()
        return VllmKernel.AITER if aiter and is_plain else EMULATION
    return VllmKernel.AITER if aiter else VllmKernel.TRITON


def _amd_linear(layer: Layer, arch: Architecture, aiter: bool) -> str:
    if layer.format == "int4":
        return REFUSES if layer.source == "quark" else VllmKernel.TRITON
    if layer.format in ("mxfp4", "mxfp8"):
        if arch == GFX942:
            return EMULATION
        if aiter:
            return VllmKernel.AITER
        return VllmKernel.TRITON if layer.format == "mxfp8" else EMULATION
    return VllmKernel.AITER if aiter else VllmKernel.TRITON if layer.format == "fp8-block" else VllmKernel.TORCH


def _community_int4(layer: Layer, dialect: Dialect, arch: Architecture) -> str:
    """Return the kernel for INT4 with zero points or float16 scales."""
    if dialect.zero_points and dialect.packing == Packing.GPTQ and not layer.is_moe:  # Only AutoRound's get here.
        return REFUSES
    if arch.is_amd:
        return (REFUSES if dialect.is_transposed else EMULATION) if layer.has_situ else VllmKernel.TRITON
    if isinstance(layer.shape, MoEShape):
        return VllmKernel.MARLIN if layer.source == "compressed-tensors" else VllmKernel.HUMMING
    return VllmKernel.HUMMING if layer.shape.outputs % STEP or dialect.group_size == 32 else VllmKernel.MACHETE


def _by_default(layer: Layer, deployment: Deployment, arch: Architecture) -> str:
    shape, aiter = layer.shape, deployment.aiter_for(layer)
    if isinstance(layer.scheme, Dialect) and layer.scheme.packing:
        return _community_int4(layer, layer.scheme, arch)
    if not arch.is_amd:
        return _hopper_experts(layer, shape) if isinstance(shape, MoEShape) else _hopper_linear(layer)
    if isinstance(layer.scheme, Dialect) and layer.format == "nvfp4":
        return REFUSES if layer.scheme.weight_only else EMULATION
    if not layer.is_moe and layer.format == "mxfp4":
        aiter = deployment.aiter_installed  # This one kernel needs no switch.
    return _amd_experts(layer, shape, arch, aiter) if isinstance(shape, MoEShape) else _amd_linear(layer, arch, aiter)


def _if_batch_invariant(kernel: str, layer: Layer, dialect: Dialect, arch: Architecture) -> str:
    if layer.format == "mxfp8" and kernel == VllmKernel.AITER:
        return VllmKernel.TRITON if arch == GFX950 else EMULATION
    if dialect.packing and not layer.is_moe and kernel != REFUSES:
        return VllmKernel.TRITON if layer.source == "awq" else kernel if dialect.packing == Packing.AWQ else EMULATION
    if dialect.packing and kernel == VllmKernel.MARLIN:
        return EMULATION if layer.has_situ else VllmKernel.TRITON
    if not layer.is_moe:
        is_int4 = layer.format == "int4" and layer.source == "compressed-tensors" and dialect.weight_only
        return EMULATION if is_int4 or (layer.format == "nvfp4" and not dialect.weight_only) else kernel
    if layer.format != "mxfp4":
        return VllmKernel.HUMMING if kernel == VllmKernel.CUTLASS else kernel
    if layer.source == "deepseek-v4" and arch.is_amd:
        return REFUSES
    for_quark: dict[str, str] = {VllmKernel.FLASHINFER: VllmKernel.HUMMING, VllmKernel.AITER: EMULATION}
    return for_quark.get(kernel, kernel) if layer.source == "quark" else kernel


def _if_strict(kernel: str, layer: Layer, dialect: Dialect, arch: Architecture) -> str:
    """Kernels that would take wider activations than the checkpoint's are ruled out."""
    if arch.is_amd:
        return REFUSES if (layer.format, layer.is_moe, kernel) == ("mxfp8", False, EMULATION) else kernel
    if layer.format == "mxfp4":
        is_w4a4 = not dialect.weight_only if layer.source == "quark" else not layer.is_moe
        return REFUSES if is_w4a4 else kernel
    is_emulated = (layer.format == "nvfp4" and not dialect.weight_only) or (layer.format == "mxfp8" and layer.is_moe)
    return EMULATION if is_emulated else kernel


def _cannot_read(dialect: Dialect) -> bool:
    """vLLM may build such a layer, but for packed weights, or without the zero points that an override gives it."""
    is_refused = dialect.is_misread or (dialect.source, dialect.packing) == ("auto-round", Packing.GPTQ_V2)
    return is_refused or dialect.unpacked or (dialect.source == "gptq" and dialect.zero_points is not None)


def stock_kernel(layer: Layer, deployment: Deployment) -> str:
    """Return the kernel that vLLM would run a layer on. It is predicted unless vLLM was asked."""
    if isinstance(layer.scheme, Dialect) and _cannot_read(layer.scheme):
        return REFUSES
    if layer.stock:
        return layer.stock
    known = (*KERNEL_FORMATS, "mxfp8") if isinstance(layer.scheme, Dialect) else ("fp8-block", "fp8-channel")
    if deployment.gpu is None or layer.format not in known or layer.uncovered_feature or layer.user_choice:
        return layer.user_kernel or UNKNOWN
    arch = deployment.gpu.arch
    if isinstance(layer.scheme, Dialect) and _is_refused(layer, layer.scheme, arch):
        return REFUSES
    kernel = _by_default(layer, deployment, arch)
    if deployment.repeatable and isinstance(layer.scheme, Dialect):
        kernel = _if_batch_invariant(kernel, layer, layer.scheme, arch)
    if deployment.strict_precision and isinstance(layer.scheme, Dialect):
        kernel = _if_strict(kernel, layer, layer.scheme, arch)
    return kernel


def is_tuned(kernel: str, layer: Layer, arch: Architecture) -> bool:
    """Say whether a kernel of vLLM's is more than a fallback for this layer."""
    if arch.is_amd and layer.format == "mxfp4" and isinstance(layer.shape, MoEShape):
        # AITER's SiTU kernel takes no expert map.
        return kernel == VllmKernel.AITER and not (layer.has_situ and layer.shape.expert_parallel > 1)
    if arch.is_amd and kernel == VllmKernel.MARLIN:
        return False  # vLLM may choose it, but ROCm builds lack it.
    # The last two multiply 8-bit weights in 16 bits.
    slow = (VllmKernel.TRITON, VllmKernel.CONCH) if layer.scheme.four_bit else (VllmKernel.HUMMING, VllmKernel.MARLIN)
    return kernel not in (EMULATION, REFUSES, *slow)


def switchable_kernel(layer: Layer, deployment: Deployment) -> tuple[str, str | None] | None:
    """Return a kernel that vLLM leaves off for these experts, and what rules it out here, if anything."""
    shape, gpu = layer.shape, deployment.gpu
    if gpu is None or not isinstance(shape, MoEShape) or isinstance(layer.scheme, Uncovered):
        return None
    is_plain_int4 = layer.format == "int4" and layer.source == "compressed-tensors" and not _is_w4afp8(layer)
    obstacles = {"VLLM_BATCH_INVARIANT needs a repeatable kernel": deployment.repeatable}
    if not gpu.arch.is_amd:
        kernel = VllmKernel.HUMMING_FP8 if is_plain_int4 or layer.source == "kimi-k3" else None
        obstacles["VLLM_STRICT_QUANT_SCHEME=1 forbids FP8 activations"] = deployment.strict_precision
        needed = Feature.HUMMING_FP8
        is_humming = is_same_library(stock_kernel(layer, deployment), VllmKernel.HUMMING)
        obstacles["vLLM does not choose Humming here"] = not is_humming
    else:
        for_v4 = VllmKernel.AITER if gpu.arch == GFX942 and layer.source == "deepseek-v4" else None
        kernel = VllmKernel.FLYDSL if is_plain_int4 else for_v4
        needed = Feature.FLYDSL if is_plain_int4 and gpu.arch == GFX942 else Feature.PLUGIN
        obstacles["AITER is off or not installed"] = not deployment.aiter_moe
        obstacles["it needs bfloat16"] = not deployment.bfloat16
        if is_plain_int4:
            obstacles["it takes groups of 32 only"] = layer.scheme.group_size != 32
            obstacles["it takes plain SwiGLU only"] = shape.activation != Activation()
            obstacles["it is not known to take expert parallelism"] = shape.expert_parallel > 1
            obstacles["its results are reported to be wrong with fuse_allreduce_rms on"] = deployment.fused_allreduce
        else:
            obstacles["it cannot serve --enable-return-routed-experts"] = deployment.captures_routes
            obstacles["it keeps its weights where an update cannot replace them"] = deployment.takes_updates
    if needed in deployment.gaps:
        obstacles[deployment.gaps[needed]] = True
    obstacles[f"it needs widths that divide by {STEP}"] = bool(shape.hidden % STEP or shape.intermediate % STEP)
    return (kernel, next((reason for reason, holds in obstacles.items() if holds), None)) if kernel else None


def fp8_kernel(layer: Layer, deployment: Deployment) -> str:
    """Return vLLM's kernel for the weights that `fp8-compute` has converted."""
    assert deployment.gpu is not None
    if layer.user_kernel:
        return layer.user_kernel
    if deployment.repeatable:
        return VllmKernel.TRITON
    if deployment.gpu.arch.is_amd:
        return VllmKernel.AITER if deployment.aiter_for(layer) else VllmKernel.TRITON
    if not layer.is_moe:
        return VllmKernel.CUTLASS
    takes_deep_gemm = deployment.deep_gemm and deployment.bfloat16 and not layer.has_situ
    return VllmKernel.DEEP_GEMM if takes_deep_gemm else VllmKernel.TRITON
