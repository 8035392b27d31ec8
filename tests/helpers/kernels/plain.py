"""Triton kernels whose answers are certain. They use none of the plugin's kernels."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i, mask=i < n) + tl.load(b + i, mask=i < n), mask=i < n)


@triton.jit
def gather(a, indices, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + tl.load(indices + i)))


@triton.jit
def divide(a, b, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.div_rn(tl.load(a + i), tl.load(b + i)))


@triton.jit
def convert(a, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(a + i).to(out.dtype.element_ty))


@triton.jit
def integers(a, sums, quotients, counts, divisor, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(a + i)
    tl.store(sums + i, tl.cumsum(x, 0))
    tl.store(quotients + i, x // divisor)
    tl.atomic_add(counts + x % 16, 1, sem="relaxed")


@triton.jit
def accumulate(a, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.atomic_add(out + i, tl.load(a + tl.program_id(0) * BLOCK + i), sem="relaxed")


@triton.jit
def sum_first(a, lengths, out):
    total = 0
    for i in range(tl.load(lengths + tl.program_id(0))):
        total += tl.load(a + i)
    tl.store(out + tl.program_id(0), total)


@triton.jit
def _softmax(a, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(a + tl.program_id(0) * n + i, mask=i < n, other=-float("inf"))
    e = tl.exp(x - tl.max(x, 0))
    tl.store(out + tl.program_id(0) * n + i, e / tl.sum(e, 0), mask=i < n)


@triton.jit
def matmul_kernel(a, b, out, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    m = tl.program_id(0) * TILE + tl.arange(0, TILE)
    n = tl.program_id(1) * TILE + tl.arange(0, TILE)
    k = tl.arange(0, STEP)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, STEP):
        total = tl.dot(tl.load(a + m[:, None] * K + start + k), tl.load(b + n * K + start + k[:, None]), total, "ieee")
    tl.store(out + m[:, None] * N + n, total)


@triton.jit
def scaled_matmul(a, a_scales, b, b_scales, out, K: tl.constexpr, TILE: tl.constexpr):
    i = tl.arange(0, TILE)
    left = tl.load(a + i[:, None] * K + tl.arange(0, K))
    right = tl.load(b + i * (K // 2) + tl.arange(0, K // 2)[:, None])
    groups = i[:, None] * (K // 32) + tl.arange(0, K // 32)
    total = tl.dot_scaled(left, tl.load(a_scales + groups), "e4m3", right, tl.load(b_scales + groups), "e2m1")
    tl.store(out + i[:, None] * TILE + i, total)


def softmax(a):
    out = torch.empty_like(a)
    _softmax[(len(a),)](a, out, a.shape[1], triton.next_power_of_2(a.shape[1]))
    return out


def matmul(a, b, instruction_side=16):
    """`a @ b.T` in float32."""
    out, step = torch.empty(len(a), len(b)), 128 if a.itemsize < 4 else 32
    matmul_kernel[len(a) // 64, len(b) // 64](a, b, out, *b.shape, 64, step, matrix_instr_nonkdim=instruction_side)
    return out
