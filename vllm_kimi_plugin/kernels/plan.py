"""Run a layer's Python once for each size of batch, on meta tensors, and replay its steps from then on.

Every call replays, the first one too, so the checks of start-up see what requests get.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver

from vllm_kimi_plugin.kernels.launch import Launch, Offer, Step, is_recording, record_steps, submit
from vllm_kimi_plugin.kernels.workspace import extent, lay_out, tensors_in

_ALIGNMENT = 16
"""Triton compiles another kernel for a pointer that is not a multiple of it."""
_MOST_PLANS = 1024
"""Layers of one shape share theirs."""
_ALLOCATIONS = {getattr(torch.ops.aten, name) for name in ("empty", "empty_like", "empty_strided", "new_empty")}

Kind = tuple[torch.Size, torch.dtype, torch.device]
"""All that a plan knows of a tensor."""


class Address(int):
    """Triton's launchers take it as a pointer. Our emulator holds a kernel to its size."""

    nbytes: int


class _OnlyAllocationsAndViews(TorchDispatchMode):
    """Any other operation would do nothing to a meta tensor, and be missing from the plan."""

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.overloadpacket in _ALLOCATIONS:
            return operation(*args, **kwargs or {})
        if operation.is_view:
            # `reshape` and `contiguous` count as views even when they copy.
            result = operation(*args, **kwargs or {})
            views = result if isinstance(result, (list, tuple)) else [result]
            if all(view.untyped_storage() is args[0].untyped_storage() for view in views):
                return result
        raise RuntimeError(f"{operation} cannot be replayed: a layer writes only through `launch` and `zero`")


class _Launcher(NamedTuple):
    """One launch, with all that Triton would work out at each call."""

    compiled: CompiledKernel
    grid: tuple[int, ...]
    pick: Callable[[list[Any]], tuple[Any, ...]]
    """Its arguments, from a call's addresses and the plan's constants."""


class _Bound(NamedTuple):
    """A plan's steps for one device."""

    steps: list[Any]
    buffers: list[tuple[int, int, int]]
    """Which of the call's tensors each is in, its offset there, and its size."""
    constants: list[Any]


def _is_hooked() -> bool:
    """Whether a profiler listens to Triton's launches. A hook is a chain of calls, a function or None."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


class Plan:
    """Its stand-ins have no storage beyond their own bytes. So AMD's 32-bit offsets are chosen by a tensor's size,
    which is all that a kernel addresses, and not by that of the buffer around it."""

    def __init__(self, function: Callable[..., None], key: str, kinds: Sequence[Kind | None]) -> None:
        devices = {kind[2] for kind in kinds if kind}
        if len(devices) > 1:
            raise ValueError(f"a layer's tensors must be on one device, and are on {sorted(map(str, devices))}")
        (self._device,) = devices
        self._given = [torch.empty(kind[0], dtype=kind[1], device="meta") if kind else None for kind in kinds]
        with record_steps() as self.steps, _OnlyAllocationsAndViews():
            function(key, *self._given)
        self._nbytes, offsets = lay_out(self.steps, self._given)
        # The workspace comes after the call's own tensors.
        self._places = {storage: (len(kinds), offset) for storage, offset in offsets.items()}
        self._places |= {one.untyped_storage(): (i, 0) for i, one in enumerate(self._given) if one is not None}
        if any(storage.device.type != "meta" for storage in self._places):
            raise RuntimeError("a tensor with contents cannot be replayed unless it is one of the layer's arguments")
        self._is_compiled = any(isinstance(step, Launch) and not step.is_interpreted for step in self.steps)
        self._bound: dict[Any, _Bound] = {}

    def _place(self, tensor: Tensor) -> tuple[int, int]:
        index, offset = self._places[tensor.untyped_storage()]
        return index, offset + int(tensor.storage_offset()) * tensor.element_size()

    def _real(self, value: Any, tensors: Sequence[Any]) -> Any:
        """`value`, with a view of `tensors` for each meta tensor in it."""
        if isinstance(value, tuple):
            items = [self._real(item, tensors) for item in value]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        if isinstance(value, dict):
            return {name: self._real(item, tensors) for name, item in value.items()}
        if isinstance(value, partial):
            return partial(value.func, *self._real(value.args, tensors), **self._real(value.keywords, tensors))
        if not isinstance(value, Tensor):
            return value
        index, offset = self._place(value)
        if index < len(self._given) and value is self._given[index]:
            return tensors[index]
        memory = tensors[index]
        if index < len(self._given):
            memory = memory.as_strided((memory.numel(),), (1,)).view(torch.uint8)
        return memory[offset : offset + extent(value)].view(value.dtype).as_strided(value.shape, value.stride())

    def _bind(self) -> _Bound:
        bound, buffers = _Bound([], [], []), dict[tuple[int, int, int], int]()

        def index(value: Any) -> int:
            """In a list of the constants, last first, after the addresses."""
            if isinstance(value, Tensor):
                return buffers.setdefault((*self._place(value), extent(value)), len(buffers))
            if isinstance(value, tuple) and list(tensors_in(value)):
                raise RuntimeError("a launch with tensors inside a tuple cannot be replayed")
            bound.constants.append(value)
            return -len(bound.constants)

        for step in self.steps:
            if isinstance(step, Launch):
                pick = itemgetter(*map(index, step.arguments()))
                bound.steps.append(_Launcher(step.compiled(), step.full_grid, pick))
            else:
                bound.steps.append(step)
        bound.constants.reverse()
        bound.buffers.extend(buffers)
        return bound

    def _run_on_views(self, step: Step, tensors: Sequence[Any]) -> None:
        if not isinstance(step, Offer) or step.is_wanted():
            self._real(step, tensors).run()

    def allocate(self) -> Tensor:
        """From torch's allocator at each call: vLLM's memory profile sees it, and a CUDA graph keeps its own."""
        return torch.empty(self._nbytes, dtype=torch.uint8, device=self._device)

    def run(self, tensors: Sequence[Tensor | None], pointers: list[int]) -> None:
        workspace = self.allocate()
        tensors, pointers = (*tensors, workspace), [*pointers, workspace.data_ptr()]
        if not self._is_compiled:
            for step in self.steps:
                self._run_on_views(step, tensors)
            return

        active = driver.active
        device = active.get_current_device()
        if device not in self._bound:
            self._bound[device] = self._bind()
        steps, buffers, constants = self._bound[device]
        values: list[Any] = []
        for index, offset, nbytes in buffers:
            address = Address(pointers[index] + offset)
            address.nbytes = nbytes
            values.append(address)
        values += constants
        stream, is_hooked = active.get_current_stream(device), _is_hooked()
        for step in steps:
            if type(step) is not _Launcher:
                self._run_on_views(step, tensors)
                continue
            compiled, grid, pick = step
            if is_hooked:
                compiled[grid](*pick(values))
            else:
                # The launcher first: asking for it loads the function. The Nones are the hooks and what they are told.
                launcher = compiled.run
                launcher(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *pick(values))


plan_for = lru_cache(_MOST_PLANS)(Plan)


def _ordinary(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def reserve(function: Callable[..., None], key: str, *tensors: Tensor | None) -> None:
    """Allocate and free the scratch that `run_planned` would need for these arguments."""
    kinds = tuple(None if one is None else (one.shape, one.dtype, one.device) for one in tensors)
    plan_for(function, key, kinds).allocate()


def run_planned(function: Callable[..., None], key: str, *tensors: Any) -> None:
    """Do what `function(key, *tensors)` does. Its steps must follow from `key` and the tensors' shapes and dtypes.

    It may write to the first tensor only. Others may be None. Strided and misaligned ones are copied.
    """
    kinds: list[Kind | None] = []
    pointers = []
    for tensor in tensors:
        if tensor is None:
            kinds.append(None)
            pointers.append(0)
            continue
        pointer = tensor.data_ptr()
        if pointer % _ALIGNMENT or not tensor.is_contiguous():
            out, *inputs = map(_ordinary, tensors)
            run_planned(function, key, out, *inputs)
            if out is not tensors[0]:
                tensors[0].copy_(out)
            return
        kinds.append((tensor.shape, tensor.dtype, tensor.device))
        pointers.append(pointer)
    plan = plan_for(function, key, tuple(kinds))
    if is_recording():
        for step in plan.steps:
            submit(step)
    else:
        plan.run(tensors, pointers)
