"""The GPU that this worker serves on, and the kernels that pass their check on it."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_ep_group, get_tp_group

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import Gpu, detect_gpu
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.decisions import logger
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe import MoEKernel
from vllm_kimi_plugin.kernels.selfcheck import check_linear, check_moe
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.backend import Selection
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.tuning.defaults import linear_schedule, moe_schedule


def _failures_of_all_ranks(failure: str | None, spans_data_parallel: bool) -> list[str]:
    """From the ranks that share this layer. Other pipeline stages build other layers, and cannot be waited for."""
    group = get_ep_group() if spans_data_parallel else get_tp_group()
    failures = [failure] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(failures, failure, group=group.cpu_group)
    return [f"rank {rank}: {failure}" for rank, failure in zip(group.ranks, failures, strict=True) if failure]


class Device:
    """The dry run replaces `Device.current` with a subclass."""

    current: "Device"
    torch_device = "cuda"

    def __init__(self) -> None:
        self._checked: dict[object, Any] = {}

    def gpu(self) -> Gpu | None:
        return detect_gpu()

    def stand_in(self, layer: Layer, backend: str) -> Any:
        """What computes in place of a backend that cannot run here."""
        return None

    def configs_to_check(self, schedule: tuple[Any, ...]) -> tuple[Any, ...]:
        # Checking them all also compiles them all, so that no request waits for the compiler.
        return schedule

    def checked_kernel(
        self, layer: Layer, selection: Selection, dtype: torch.dtype, spans_data_parallel: bool
    ) -> MoEKernel | LinearKernel | None:
        """The fast kernels, else the portable ones, else None. Every rank gets the same answer."""
        key = (layer, selection, dtype, envs.VLLM_BATCH_INVARIANT)
        if key not in self._checked:
            self._checked[key] = self._first_passing(layer, selection, dtype, spans_data_parallel)
        return self._checked[key]

    def _first_passing(
        self, layer: Layer, selection: Selection, dtype: torch.dtype, spans_data_parallel: bool
    ) -> MoEKernel | LinearKernel | None:
        for portable in (False, True):
            kernel, check = self._build(layer, selection.chosen.backend, portable, dtype)
            try:
                check(kernel.layout, layer.shape, self.configs_to_check(kernel.schedule), dtype, self.torch_device)
                failure = None
            except Exception as error:  # Triton and its assemblers raise many kinds.
                logger.debug("vllm-kimi: self-check of %s", kernel.layout, exc_info=True)
                failure = f"{type(error).__name__}: {error}"
            failures = _failures_of_all_ranks(failure, spans_data_parallel)
            if not failures:
                decisions.record_kernel(kernel.key)
                return kernel
            message = f"the {kernel.layout} kernels for {layer.kind} FAILED THEIR SELF-CHECK ({failures[0]})"
            if selection.required:
                raise PluginError(f"{selection.chosen.reason} cannot be met: {message}.")
            fallback = "vLLM's own kernels" if portable else "the slower portable variant"
            logger.warning("vllm-kimi: %s. Moving to %s. Please report this.", message, fallback)
        return None

    def _build(
        self, layer: Layer, backend: str, portable: bool, dtype: torch.dtype
    ) -> tuple[MoEKernel | LinearKernel, Callable[..., float]]:
        gpu, shape, repeatable = self.gpu(), layer.shape, envs.VLLM_BATCH_INVARIANT
        assert gpu is not None
        layout = Layout(FORMATS[layer.format], backend, gpu.arch, portable)
        if isinstance(shape, MoEShape):
            return MoEKernel(layout, shape.activation, moe_schedule(gpu, layout, dtype, shape, repeatable)), check_moe
        return LinearKernel(layout, shape.outputs, linear_schedule(gpu, layout, dtype, shape, repeatable)), check_linear


Device.current = Device()
