"""Run a layer's Python once for each token bucket, on meta tensors, and replay its steps from then on.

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

from vllm_kimi_plugin.kernels.launch.per_batch import PerBatch, is_per_token, per_token
from vllm_kimi_plugin.kernels.launch.steps import Launch, Offer, Step, is_recording, record_steps, submit
from vllm_kimi_plugin.kernels.launch.workspace import extent, lay_out, tensors_in, token_layout

_ALIGNMENT = 16
"""Triton compiles another kernel for a pointer that is not a multiple of it."""
_MOST_RECORDINGS = 1024
"""Layers of one shape share theirs."""
_ALLOCATIONS = {getattr(torch.ops.aten, name) for name in ("empty", "empty_like", "empty_strided", "new_empty")}

TensorSpec = tuple[torch.Size, torch.dtype, torch.device]
"""All that a recording knows of a tensor."""


class BatchLimit(NamedTuple):
    """Lets one recording serve smaller batches too. The layer must mark what shrinks with them, as `per_batch` says."""

    tensors: int
    """This many of the call's first tensors have a row for each token."""
    tokens: int
    """The most that they have."""


_ONE_SIZE = BatchLimit(0, 1)


class Address(int):
    """Triton's launchers take it as a pointer. Our emulator holds a kernel to its size."""

    nbytes: int


class _OnlyAllocationsAndViews(TorchDispatchMode):
    """Any other operation would do nothing to a meta tensor, and be missing from the recording."""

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
    grid: Callable[[list[Any]], tuple[int, ...]]
    arguments: Callable[[list[Any]], tuple[Any, ...]]
    """Both pick from a call's addresses and numbers."""


class _Buffer(NamedTuple):
    tensor: int
    """Which of the call's tensors it is in."""
    offset: int
    nbytes: int
    shift: int
    shrink: int
    """For each token that a batch lacks, the offset falls by `shift` and the size by `shrink`."""


class _Bound(NamedTuple):
    """A recording's steps for one device."""

    steps: list[Any]
    buffers: list[_Buffer]
    constants: list[Any]
    counts: list[tuple[int, PerBatch]]
    """The constants that a smaller batch replaces, with their places."""


def _is_hooked() -> bool:
    """Whether a profiler listens to Triton's launches. A hook is a chain of calls, a function or None."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


class Recording:
    """A layer's recorded steps, which can be replayed on real tensors.

    Its stand-ins have no storage beyond their own bytes. So AMD's 32-bit offsets are chosen by a tensor's size,
    which is all that a kernel addresses, and not by that of the buffer around it.
    """

    def __init__(
        self, function: Callable[..., None], key: str, kinds: Sequence[TensorSpec | None], batch: BatchLimit = _ONE_SIZE
    ) -> None:
        devices = {kind[2] for kind in kinds if kind}
        if len(devices) > 1:
            raise ValueError(f"a layer's tensors must be on one device, and are on {sorted(map(str, devices))}")
        (self._device,), self._batch = devices, batch
        self._given = [torch.empty(kind[0], dtype=kind[1], device="meta") if kind else None for kind in kinds]
        for tensor in tensors_in(self._given[: batch.tensors]):
            per_token(tensor)
        with record_steps() as self.steps, _OnlyAllocationsAndViews():
            function(key, *self._given)
        self._workspace = lay_out(self.steps, self._given, batch.tokens)
        self._token = token_layout(self.steps, self._given, batch.tokens)
        # The workspace comes after the call's own tensors.
        self._places = {storage: (len(kinds), offset) for storage, offset in self._workspace.offsets.items()}
        self._places |= {one.untyped_storage(): (i, 0) for i, one in enumerate(self._given) if one is not None}
        if any(storage.device.type != "meta" for storage in self._places):
            raise RuntimeError("a tensor with contents cannot be replayed unless it is one of the layer's arguments")
        self._is_compiled = any(isinstance(step, Launch) and not step.is_interpreted for step in self.steps)
        self._bound: dict[Any, _Bound] = {}

    def _buffer(self, tensor: Tensor) -> _Buffer:
        storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
        (index, offset), shrink = self._places[storage], 0
        if is_per_token(storage) and self._batch.tokens > 1:
            if extent(tensor) != storage.nbytes() or len(tensor) % self._batch.tokens:
                raise RuntimeError("a part of a per-token tensor cannot be replayed for a smaller batch")
            shrink = tensor.nbytes // self._batch.tokens
        return _Buffer(index, offset + start, extent(tensor), self._token.offsets.get(storage, 0), shrink)

    def _real(self, value: Any, tensors: Sequence[Any], tokens: int) -> Any:
        """`value` for this batch, with a view of `tensors` for each meta tensor in it."""
        real = partial(self._real, tensors=tensors, tokens=tokens)
        if isinstance(value, tuple):
            return value._make(map(real, value)) if hasattr(value, "_make") else tuple(map(real, value))
        if isinstance(value, dict):
            return {name: real(item) for name, item in value.items()}
        if isinstance(value, partial):
            return partial(value.func, *real(value.args), **real(value.keywords))
        if isinstance(value, PerBatch):
            return value.at(tokens, self._batch.tokens)
        if not isinstance(value, Tensor):
            return value
        (index, offset, nbytes, shift, shrink), lacking = self._buffer(value), self._batch.tokens - tokens
        if index < len(self._given) and value is self._given[index]:
            return tensors[index]
        memory = tensors[index]
        if index < len(self._given):
            memory = memory.as_strided((memory.numel(),), (1,)).view(torch.uint8)
        shape = (len(value) * tokens // self._batch.tokens, *value.shape[1:]) if shrink else value.shape
        memory = memory.narrow(0, offset - lacking * shift, nbytes - lacking * shrink)
        return memory.view(value.dtype).as_strided(shape, value.stride())

    def _bind(self) -> _Bound:
        bound, buffers = _Bound([], [], [], []), dict[_Buffer, int]()

        def index(value: Any) -> int:
            """In a list of the constants, last first, after the addresses."""
            if isinstance(value, Tensor):
                return buffers.setdefault(self._buffer(value), len(buffers))
            if isinstance(value, tuple) and list(tensors_in(value)):
                raise RuntimeError("a launch with tensors inside a tuple cannot be replayed")
            bound.constants.append(value)
            if isinstance(value, PerBatch):
                bound.counts.append((-len(bound.constants), value))
            return -len(bound.constants)

        for step in self.steps:
            if isinstance(step, Launch):
                grid, arguments = (itemgetter(*map(index, values)) for values in (step.full_grid, step.arguments()))
                bound.steps.append(_Launcher(step.compiled(), grid, arguments))
            else:
                bound.steps.append(step)
        bound.constants.reverse()
        bound.buffers.extend(buffers)
        return bound

    def _run_on_views(self, step: Step, tensors: Sequence[Any], tokens: int) -> None:
        if not isinstance(step, Offer) or step.is_wanted():
            self._real(step, tensors, tokens).run()

    def _tokens(self, tensors: Sequence[Any]) -> int:
        return tensors[0].shape[0] if self._batch.tensors else self._batch.tokens

    def allocate(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Get a workspace from torch's allocator, so vLLM's memory profile sees it and a CUDA graph keeps its own."""
        nbytes = self._workspace.nbytes - (self._batch.tokens - self._tokens(tensors)) * self._token.nbytes
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def run(self, tensors: Sequence[Tensor | None], pointers: list[int]) -> None:
        """Replay the recorded steps on these tensors, whose addresses are `pointers`."""
        tokens, most, workspace = self._tokens(tensors), self._batch.tokens, self.allocate(tensors)
        tensors, pointers = (*tensors, workspace), [*pointers, workspace.data_ptr()]
        if not self._is_compiled:
            for step in self.steps:
                self._run_on_views(step, tensors, tokens)
            return

        active = driver.active
        device = active.get_current_device()
        if device not in self._bound:
            self._bound[device] = self._bind()
        steps, buffers, constants, counts = self._bound[device]
        values: list[Any] = []
        for index, offset, nbytes, shift, shrink in buffers:
            address = Address(pointers[index] + offset - (most - tokens) * shift)
            address.nbytes = nbytes - (most - tokens) * shrink
            values.append(address)
        values += constants
        for place, count in counts:
            values[place] = count.at(tokens, most)
        stream, is_hooked = active.get_current_stream(device), _is_hooked()
        for step in steps:
            if type(step) is not _Launcher:
                self._run_on_views(step, tensors, tokens)
                continue
            compiled, grid, arguments = step.compiled, step.grid(values), step.arguments(values)
            if is_hooked:
                compiled[grid](*arguments)
            else:
                # The launcher first: asking for it loads the function. The Nones are the hooks and what they are told.
                launcher = compiled.run
                launcher(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)


recording_for = lru_cache(_MOST_RECORDINGS)(Recording)


def _ordinary(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _recording(function: Callable[..., None], key: str, tensors: Sequence[Any], batch: BatchLimit) -> Recording:
    kinds: list[Any] = [None if one is None else (one.shape, one.dtype, one.device) for one in tensors]
    for index, ((rows, *others), dtype, device) in enumerate(kinds[: batch.tensors]):
        if rows != tensors[0].shape[0] or rows > batch.tokens:
            shapes = ", ".join(str(tuple(one.shape)) for one in tensors[: batch.tensors])
            raise ValueError(f"tensors of {shapes} do not hold one batch of at most {batch.tokens} tokens")
        kinds[index] = (batch.tokens, *others), dtype, device
    return recording_for(function, key, tuple(kinds), batch)


def reserve(function: Callable[..., None], key: str, *tensors: Tensor | None, batch: BatchLimit = _ONE_SIZE) -> None:
    """Allocate and free the scratch that `run_recorded` would need for these arguments."""
    _recording(function, key, tensors, batch).allocate(tensors)


def run_recorded(function: Callable[..., None], key: str, *tensors: Any, batch: BatchLimit = _ONE_SIZE) -> None:
    """Do what `function(key, *tensors)` does. Its steps must follow from `key` and the tensors' shapes and dtypes.

    It may write to the first tensor only. Others may be None. Strided and misaligned ones are copied.
    """
    pointers = []
    for tensor in tensors:
        pointer = 0 if tensor is None else tensor.data_ptr()
        if pointer % _ALIGNMENT or not (tensor is None or tensor.is_contiguous()):
            out, *inputs = map(_ordinary, tensors)
            run_recorded(function, key, out, *inputs, batch=batch)
            if out is not tensors[0]:
                tensors[0].copy_(out)
            return
        pointers.append(pointer)
    recording = _recording(function, key, tensors, batch)
    if is_recording():
        for step in recording.steps:
            submit(step)
    else:
        recording.run(tensors, pointers)
