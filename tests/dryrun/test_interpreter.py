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
