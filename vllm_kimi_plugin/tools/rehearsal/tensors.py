"""Whatever vLLM would put on the GPU goes to the meta device, where it has a shape and takes no memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy
import torch
from torch.overrides import TorchFunctionMode

from vllm_kimi_plugin.integration.patches import versions

META = torch.device("meta")


def _moved(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return META if is_gpu else value


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = META if isinstance(kwargs["device"], int) else _moved(kwargs["device"])
        is_pinned = kwargs.pop("pin_memory", False)
        if function is torch.Tensor.to:
            args = tuple(map(_moved, args))
        elif function is torch.Tensor.cuda:
            return args[0].to(META)
        elif function is torch.Tensor.pin_memory:
            return args[0]
        elif function is torch.zeros and is_pinned:
            # The runner's host buffers can be gigabytes. NumPy's zeros take no memory until they are written.
            like = function(*args, **{**kwargs, "device": META})
            return torch.from_numpy(numpy.zeros(like.nbytes, numpy.uint8)).view(like.dtype).view(like.shape)
        return function(*args, **kwargs)


class _Idle:
    """A stream or an event that has nothing to wait for."""

    def __init__(self, *_args: Any, **_named: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **_named: None


@contextmanager
def on_meta() -> Iterator[None]:
    """Within the block, put every tensor for a GPU on the meta device, and make streams and events do nothing."""
    with (
        mock.patch.multiple(torch, Stream=_Idle, Event=_Idle),
        mock.patch.multiple(torch.cuda, Stream=_Idle, Event=_Idle),
        mock.patch.object(*versions.host_view_function(), lambda tensor: tensor.to(META)),
        mock.patch("gc.collect"),  # It would free nothing, and take seconds.
        _OnMeta(),
    ):
        yield
