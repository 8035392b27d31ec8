"""Hopper's FP8 accumulation, by MMA-Sim's bit-accurate model."""

import torch
from mmasim.arithmetic.fdpa import t_fdpa
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def wgmma(left, right, total):
    """total + left @ right.T, in instructions of 32 columns."""
    for start in range(0, left.shape[1], 32):
        columns = slice(start, start + 32)
        total = t_fdpa(left[:, None, columns], right[None, :, columns], total, 13, "RZ-E8M13", -133)
    return total


def sum_as_hopper(monkeypatch):
    """In the interpreter."""

    def dot(_builder, a, b, total, *_options):
        left, right = (torch.from_numpy(one.data.copy()).view(torch.float8_e4m3fn) for one in (a, b))
        return TensorHandle(wgmma(left, right.T, torch.from_numpy(total.data.copy())).numpy(), total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
