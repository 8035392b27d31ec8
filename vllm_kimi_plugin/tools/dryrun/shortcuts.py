"""Spare Triton's interpreter the work that it repeats for every operation. No result changes.

Left alone, it spends most of a kernel's time on checking types, and little on arithmetic.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from vllm_kimi_plugin.kernels.gemm.intrinsics import call_amd


def _skip_repeated_work() -> None:
    # The overflow checks are computed and then dropped, unless Triton's debug mode is on.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches triton.language again, which is most of a small
    # kernel's time. The launch has patched all but `core`, and that is needed only once.
    def fast_call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if tl.core.is_builtin(tl.core.load):
            interpreter._patch_lang(call_amd)  # It patches what a function's module imports, and this one has `core`.
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = fast_call


def _remember_types() -> None:
    """Every operation builds the type and the shape of its result again, which takes longer than its arithmetic."""
    init_block, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    fields: dict[object, dict[str, Any]] = {}

    def block(self: Any, element: tl.dtype, shape: Any) -> None:
        if (key := (element.name, *[getattr(size, "value", size) for size in shape])) not in fields:
            init_block(self, element, shape)
            fields[key] = vars(self).copy()
        vars(self).update(fields[key])

    def tensor(self: Any, handle: TensorHandle, type: tl.dtype) -> None:
        if type.name not in fields:
            init_tensor(self, None, type)
            fields[type.name] = vars(self).copy()
        vars(self).update(fields[type.name], handle=handle)

    def broadcast(semantic: Any, a: Any, b: Any, real: Any = TritonSemantic.broadcast_impl_value) -> Any:
        is_same = a.type.is_block() and b.type.is_block() and a.handle.data.shape == b.handle.data.shape
        return (a, b) if is_same else real(semantic, a, b)

    tl.block_type.__init__, tl.tensor.__init__, TritonSemantic.broadcast_impl_value = block, tensor, broadcast
    numpy_dtype, dtypes = interpreter._get_np_dtype, dict[str, np.dtype]()
    interpreter._get_np_dtype = lambda one: dtypes.get(one.name) or dtypes.setdefault(one.name, numpy_dtype(one))


def _way_to(given: Any, prepared: tl.tensor) -> Callable[[Any], tl.tensor] | None:
    """Return what prepares any operand like `given` as Triton has prepared this one, or None if that takes a cast."""
    builder, shape, type = interpreter.interpreter_builder, prepared.handle.data.shape, prepared.type
    if not isinstance(given, tl.tensor):
        return lambda _number: prepared
    if given is prepared:
        return lambda operand: operand
    if given.dtype != prepared.dtype:
        return None
    if given.type.is_block():
        return lambda block: tl.tensor(builder.create_broadcast(block.handle, shape), type)
    return lambda scalar: tl.tensor(builder.create_splat(type, scalar.handle), type)


def _remember_operands() -> None:
    """How Triton checks, promotes and broadcasts two operands depends only on their types, and on a number's value."""
    prepare, ways = TritonSemantic.binary_op_type_checking_impl, dict[object, Any]()

    def prepare_as_before(semantic: Any, a: Any, b: Any, *options: Any, **named: Any) -> Any:
        first = a.type.name if isinstance(a, tl.tensor) else repr(a)
        second = b.type.name if isinstance(b, tl.tensor) else repr(b)
        key = first, second, options, *named.items()
        for_a, for_b = ways.get(key, (None, None))
        if for_a and for_b:
            return for_a(a), for_b(b)
        prepared = prepare(semantic, a, b, *options, **named)
        if key not in ways:
            ways[key] = _way_to(a, prepared[0]), _way_to(b, prepared[1])
        return prepared

    TritonSemantic.binary_op_type_checking_impl = prepare_as_before


def take_shortcuts() -> None:
    """Patch this process's interpreter."""
    _skip_repeated_work()
    _remember_types()
    _remember_operands()
