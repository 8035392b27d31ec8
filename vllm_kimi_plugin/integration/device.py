"""The GPU that vLLM serves on."""

from importlib.util import find_spec
from typing import Any

from vllm.platforms import current_platform

from vllm_kimi_plugin.hardware import ARCHITECTURES, Architecture, Gpu, detect_gpu
from vllm_kimi_plugin.integration.patches import compat, probes
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.request import Deployment, Layer


class Device:
    """Answers questions about this worker's GPU. The dry run replaces `Device.current` with a subclass."""

    current: "Device"
    torch_device = "cuda"
    checked_token_counts = (1, 512)
    """For each MoE layer that is run against its checkpoint."""
    racer: str | None = "vllm_kimi_plugin.integration.measure.race_process"
    """The program that measures at a first start. None where times mean nothing."""

    def arch(self) -> Architecture | None:
        """Unlike `gpu`, it does not initialize the device."""
        if current_platform.is_rocm():
            from vllm.platforms.rocm import on_gfx942, on_gfx950

            return ARCHITECTURES.get("gfx942" if on_gfx942() else "gfx950" if on_gfx950() else "")
        is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
        return ARCHITECTURES["sm90"] if is_hopper else None

    def gpu(self) -> Gpu | None:
        return detect_gpu() if current_platform.is_cuda_alike() else None

    def name(self) -> str:
        return str(current_platform.get_device_name())

    def memory_bytes(self) -> int:
        return int(current_platform.get_device_total_memory())

    def has_aiter(self) -> bool:
        return bool(current_platform.is_rocm()) and find_spec("aiter") is not None

    def has_deep_gemm(self) -> bool:
        """Return whether vLLM would use DeepGEMM for FP8 experts on this device."""
        if not current_platform.is_cuda() or probes.gap(Feature.FP8_EXPERTS):
            return False
        from vllm import envs
        from vllm.utils.deep_gemm import is_deep_gemm_supported

        return bool(envs.VLLM_MOE_USE_DEEP_GEMM and is_deep_gemm_supported())

    def aiter_verifies_drafts(self, ranks: int, interleave: int, heads: int) -> bool:
        """Say whether AITER's attention can verify draft tokens with this decode context parallelism."""
        return compat.aiter_verifies_drafts(ranks, interleave, heads)

    def vllm_backend(self, kernel: str) -> str:
        """Return the value of `--moe-backend` or `--linear-backend` for a kernel."""
        return kernel.replace("-", "_")

    def stand_in(self, layer: Layer, backend: str, deployment: Deployment) -> Any:
        """Return what computes in place of a backend that cannot run here."""
        return None

    def configs_to_check(self, schedule: tuple[Any, ...]) -> tuple[Any, ...]:
        # Checking them all also compiles them all, so that no request waits for the compiler.
        return schedule

    def variant_token_counts(self, kernel: Any, shape: Shape, dtype: Any, largest_batch: int) -> tuple[int, ...]:
        """Return the batch sizes at which a loaded layer must run to reach every variant of its kernels."""
        from vllm_kimi_plugin.kernels.selfcheck.variants import variant_token_counts

        return variant_token_counts(kernel, shape, dtype, largest_batch)


Device.current = Device()
