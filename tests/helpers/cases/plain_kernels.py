"""Plain kernels against torch, for the emulator and the PTX interpreter."""

import pytest
import torch

from tests.helpers.kernels import plain
from vllm_kimi_plugin.formats.fp8 import fp8_dtype
from vllm_kimi_plugin.kernels.reference import relative_error


def dtype_on(gpu, name):
    return fp8_dtype(gpu.arch.fnuz) if name == "fp8" else getattr(torch, name)


def test_masked_add():
    a, b, out = torch.randn(3001), torch.randn(3001), torch.empty(3001)
    plain.add[(3,)](a, b, out, 3001, 1024)
    assert torch.equal(out, a + b)


@pytest.mark.parametrize("name", ["fp8", "bfloat16", "float16"])
def test_narrowing_gives_the_same_bits(gpu, name):
    """Every finite bfloat16, its two float32 neighbours, and the ties of bfloat16 and float16 above it."""
    bits = (torch.arange(2**16) << 16)[:, None] + torch.tensor([0, 1, -1, 0x8000, 0x1000, 0x3000])
    x, dtype = bits.int().view(torch.float32).flatten().nan_to_num(0, 0, 0), dtype_on(gpu, name)
    out = torch.empty(len(x), dtype=dtype)
    plain.convert[(len(x) // 1024,)](x, out, 1024)
    # Triton saturates to FP8, and torch does not.
    expected = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max) if name == "fp8" else x
    assert torch.equal(out.view(torch.uint8), expected.to(dtype).view(torch.uint8))


def test_softmax():
    a = 5 * torch.randn(5, 1500)
    assert relative_error(plain.softmax(a), a.softmax(1)) < 1e-6


def test_scan_division_and_histogram():
    a = torch.randint(10**6, (1024,), dtype=torch.int32)
    sums, quotients, counts = torch.empty_like(a), torch.empty_like(a), torch.zeros(16, dtype=torch.int32)
    plain.integers[(1,)](a, sums, quotients, counts, 37, 1024)
    assert torch.equal(sums, a.cumsum(0))
    assert torch.equal(quotients, a // 37)
    assert torch.equal(counts, (a % 16).bincount())


def test_workgroups_that_branch_apart():
    """More of them than run in one batch."""
    a, lengths = torch.randint(1000, (20,), dtype=torch.int32), torch.randint(21, (70,), dtype=torch.int32)
    out = torch.empty_like(lengths)
    plain.sum_first[(70,)](a, lengths, out)
    assert out.tolist() == [a[:length].sum() for length in lengths]


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32"])
def test_atomic_add(gpu, name):
    a = torch.randint(-9, 9, (7, 1024)).to(dtype_on(gpu, name))
    out = torch.zeros_like(a[0])
    plain.accumulate[(7,)](a, out, 1024)
    assert torch.equal(out, a.sum(0))
