"""The interpreter, once fixed, rounds as torch does."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def _multiply(out_ptr, x_ptr, y_ptr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(out_ptr + i, (tl.load(x_ptr + i) * tl.load(y_ptr + i)).to(out_ptr.dtype.element_ty))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.float8_e4m3fn),
        (torch.float32, torch.float8_e4m3fnuz),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
    ],
)
def test_narrow_floats(source, target):
    x, y = (3 * torch.randn(2, 4096, generator=torch.Generator().manual_seed(0))).to(source)
    out = torch.empty(4096, dtype=target)
    _multiply[(1,)](out, x, y, 4096)
    assert torch.equal(out.float(), (x * y).to(target).float())


@triton.jit
def _sum_of_columns(out_ptr, x_ptr, factor, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    x = tl.trans(tl.load(x_ptr + i[:, None] * SIZE + i[None, :]))
    tl.store(out_ptr + i, tl.sum(x * 3.25, 1) + tl.sum(x * tl.load(factor), 1) + tl.sum(x * i[None, :], 1))


def test_an_operation_that_was_seen_before_gives_the_same_bits():
    x, results = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), torch.empty(2, 64)
    for out in results:
        _sum_of_columns[(1,)](out, x, torch.tensor([0.7]), 64)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], 3.95 * x.sum(0) + torch.arange(64.0) @ x, rtol=1e-4, atol=1e-3)
