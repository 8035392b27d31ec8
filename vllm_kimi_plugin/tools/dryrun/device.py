"""A named GPU's choices, computed on the CPU. It has the libraries of vLLM's official image."""

from functools import cache
from importlib import import_module
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.hardware import NAMED_GPUS, Architecture, Gpu
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import Backend, read_settings
from vllm_kimi_plugin.tools.catalog import MEMORY_BYTES


@cache
def _prepare_kernels() -> None:
    import triton

    if isinstance(triton.language.sum, triton.JITFunction):
        raise PluginError("Triton was imported before the dry run began. Set TRITON_INTERPRET=1 as well.")
    import_module("vllm_kimi_plugin.tools.dryrun.interpreter").fix_interpreter()
    # For a lone layer, which has no worker.
    import_module("vllm_kimi_plugin.tools.dryrun.fp8_kernels").register_fp8_references()


class DryRunDevice(Device):
    """Answers as the GPU that VLLM_KIMI_DRY_RUN names, and computes on the CPU."""

    torch_device = "cpu"
    # The interpreter is slow.
    checked_token_counts = (1, 5)
    racer = None

    def arch(self) -> Architecture:
        return self.gpu().arch

    def gpu(self) -> Gpu:
        return NAMED_GPUS[str(read_settings().dry_run)]

    def name(self) -> str:
        return str(read_settings().dry_run)

    def memory_bytes(self) -> int:
        return MEMORY_BYTES[str(read_settings().dry_run)]

    def has_aiter(self) -> bool:
        return self.arch().is_amd

    def has_deep_gemm(self) -> bool:
        return not self.arch().is_amd

    def aiter_verifies_drafts(self, ranks: int, interleave: int, heads: int) -> bool:
        """Answer for AITER, which is absent: it verifies drafts only if the ranks take turns token by token."""
        return interleave == 1

    def vllm_backend(self, kernel: str) -> str:
        return "auto"

    def stand_in(self, layer: Layer, backend: str, deployment: Deployment) -> Any:
        """Return the torch reference that computes a layer in place of a GPU kernel, or None if it needs none."""
        from vllm_kimi_plugin.kernels.layout import Layout
        from vllm_kimi_plugin.tools.dryrun.reference_kernels import reference_kernel

        _prepare_kernels()
        if backend == Backend.FP8_COMPUTE or (
            backend != Backend.STOCK and read_settings().dry_run_kernels != "reference"
        ):
            return None
        if not isinstance(layer.scheme, Dialect) or layer.uncovered_feature:
            return None  # The reference could not compute it either; vLLM's CPU kernels may.
        layout = None if backend == Backend.STOCK else Layout(layer.scheme.format, backend, self.arch())
        switch = deployment.exact_tokens(layer) if backend == Backend.ADAPTIVE else None
        return reference_kernel(layer.scheme.format, layer.shape, layout, switch)

    def configs_to_check(self, schedule: tuple[Any, ...]) -> tuple[Any, ...]:
        # The interpreter has nothing to compile, and the emulator is slow.
        return schedule[-1:]

    def variant_token_counts(self, kernel: Any, shape: Shape, dtype: Any, largest_batch: int) -> tuple[int, ...]:
        return self.checked_token_counts[-1:]
