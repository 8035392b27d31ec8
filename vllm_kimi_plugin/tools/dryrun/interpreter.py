"""Make Triton's interpreter round as a GPU does.

It holds bfloat16 and FP8 as integers. Left alone, it misrounds casts to them, hides their NaNs,
and does arithmetic on their bit patterns, all without an error.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from vllm_kimi_plugin.tools.dryrun import instructions
from vllm_kimi_plugin.tools.dryrun.shortcuts import take_shortcuts

_NARROW_FLOATS = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
}


def _widen(handle: TensorHandle) -> np.ndarray:
    dtype = _NARROW_FLOATS.get(handle.dtype.scalar.name)
    return torch.from_numpy(handle.data.copy()).view(dtype).float().numpy() if dtype else handle.data


def _narrow(values: np.ndarray, target: tl.dtype) -> TensorHandle:
    storage = interpreter._get_np_dtype(target)
    dtype = _NARROW_FLOATS.get(target.scalar.name)
    if dtype is None:
        return TensorHandle(values.astype(storage), target.scalar)
    wide = torch.from_numpy(values.astype(np.float32))
    if dtype.itemsize == 1:  # GPUs saturate.
        wide = wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    bits = wide.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16)
    return TensorHandle(bits.numpy(), target.scalar)


def _cast(_builder: Any, source: TensorHandle, target: tl.dtype, *_rounding: Any) -> TensorHandle:
    return _narrow(_widen(source), target)


def _dot(_builder: Any, a: TensorHandle, b: TensorHandle, total: TensorHandle, *_options: Any) -> TensorHandle:
    return TensorHandle(np.matmul(_widen(a), _widen(b), dtype=total.data.dtype) + total.data, total.dtype.scalar)


def _fix_bfloat16() -> None:
    binary_op, atomic_rmw = InterpreterBuilder.binary_op, InterpreterBuilder.create_atomic_rmw

    def fixed_binary_op(builder: Any, a: TensorHandle, b: TensorHandle, operation: Any) -> TensorHandle:
        if a.dtype.scalar != tl.bfloat16:
            return binary_op(builder, a, b, operation)
        result = operation(_widen(a), _widen(b))
        return TensorHandle(result, tl.int1) if result.dtype == bool else _narrow(result, a.dtype)

    def fixed_atomic_rmw(
        builder: Any, operation: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *options: Any
    ) -> TensorHandle:
        if values.dtype.scalar != tl.bfloat16:
            return atomic_rmw(builder, operation, pointers, values, mask, *options)
        # Triton only adds bfloat16 atomically. Where addresses repeat, each takes one value a round.
        before, waiting = values.data.copy(), np.flatnonzero(mask.data)
        while waiting.size:
            addresses, first = np.unique(pointers.data.flat[waiting], return_index=True)
            targets = TensorHandle(addresses, pointers.dtype)
            old = builder.create_load(targets, None, None, False)
            added = builder.create_fadd(old, TensorHandle(values.data.flat[waiting[first]], tl.bfloat16))
            builder.create_store(targets, added, None, None)
            before.flat[waiting[first]] = old.data
            waiting = np.delete(waiting, first)
        return TensorHandle(before, tl.bfloat16)

    InterpreterBuilder.binary_op = fixed_binary_op
    InterpreterBuilder.create_atomic_rmw = fixed_atomic_rmw


@cache
def fix_interpreter() -> None:
    """Patch this process's interpreter, once."""
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_inline_asm = instructions.inline_asm
    InterpreterBuilder.create_extern_elementwise = instructions.intrinsic
    _fix_bfloat16()
    take_shortcuts()
