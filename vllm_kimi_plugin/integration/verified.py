"""The plugin's kernels, once they have passed their check on this device."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.ranks import Ranks
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.schedule import by_reader
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape
from vllm_kimi_plugin.selection.backend import Selection
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import SELF_CHECK, Backend
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.profile import Profile


def refuse_fallback(deployment: Deployment, cause: str) -> None:
    if deployment.settings.strict_self_check:
        raise PluginError(f"{SELF_CHECK}=strict allows no fallback: {cause}")


def _variants(
    layer: Layer, backend: str, deployment: Deployment, dtype: torch.dtype
) -> Iterator[tuple[Layout, tuple[Any, ...], bool]]:
    """Each with its schedule, and whether that is a profile's."""
    assert deployment.gpu is not None
    for portable in (False, True):
        layout = Layout(KERNEL_FORMATS[layer.format], backend, deployment.gpu.arch, portable)
        defaults = default_schedule(deployment.gpu, layout, dtype, layer.shape, deployment.repeatable)
        as_tuned = backend != Backend.W4A16 and not portable and not deployment.repeatable and dtype.itemsize == 2
        if as_tuned and (tuned := deployment.profile.schedule(layer.format, layer.shape, defaults)) != defaults:
            yield layout, tuned, True
        yield layout, defaults, False


def check_kernels(
    shape: Shape, layout: Layout, schedule: tuple[Any, ...], dtype: torch.dtype, batched: bool
) -> float | str:
    """Run the self-check, and return the largest error, or else why it failed."""
    device = Device.current
    try:
        return max(
            check_layer(reader, shape, device.configs_to_check(tuple(configs)), dtype, device.torch_device, batched)
            for reader, configs in by_reader(layout, schedule)
        )
    except Exception as error:  # Triton and its assemblers raise many kinds.
        logger.debug("vllm-kimi: self-check of %s", layout, exc_info=True)
        return f"{type(error).__name__}: {error}"


def verified_kernel(
    layer: Layer, selection: Selection, deployment: Deployment, dtype: torch.dtype, ranks: Ranks
) -> MoEKernel | LinearKernel | None:
    """Return the first kernel that passes on every rank: as tuned, by default, or portable. Return None if all fail."""
    shape = layer.shape
    for layout, schedule, is_tuned in _variants(layer, selection.chosen.backend, deployment, dtype):
        case = shape, layout, schedule, dtype, layer.is_batched
        results = ranks.check(check_kernels, *case) if deployment.settings.self_check else {}
        failures = [f"rank {rank}: {result}" for rank, result in results.items() if isinstance(result, str)]
        if not failures:
            if isinstance(shape, MoEShape):
                kernel: MoEKernel | LinearKernel = MoEKernel(layout, shape.activation, schedule)
            else:
                kernel = LinearKernel(layout, shape.outputs, schedule)
            decisions.record_choice(kernel.key)
            if results and isinstance(error := results[torch.distributed.get_rank()], float):
                decisions.record_self_check(layer.kind, layer.format, layout.backend, error)
            return kernel
        message = f"the {layout} kernels for {layer.kind} FAILED THEIR SELF-CHECK ({failures[0]})"
        if selection.required and not is_tuned:
            raise PluginError(f"{selection.chosen.reason} cannot be met: {message}.")
        refuse_fallback(deployment, message)
        fallback = "vLLM's own kernels" if layout.portable else "the slower portable variant"
        if is_tuned:
            fallback = "the default tile configs, in place of the profile's"
        logger.warning("vllm-kimi: %s. Moving to %s. Please report this.", message, fallback)
    return None


def times_that_hold(profile: Profile, layer: Layer, kernel: MoEKernel | LinearKernel | None) -> Profile:
    """Return `profile` without the times of our kernels that `kernel` is not: it may be a self-check's fallback."""
    if kernel is None:
        return profile
    if kernel.layout.portable:
        return profile.without_our_times(races_too=True)
    is_as_tuned = profile.schedule(layer.format, layer.shape, kernel.schedule) == kernel.schedule
    return profile if is_as_tuned else profile.without_our_times(races_too=False)
