"""The interpreter against torch, on kernels in the style of Triton's tutorials, which real H100s are known to run."""

import pytest
import torch
import triton
import triton.language as tl

from tests.helpers.cases.plain_kernels import (  # noqa: F401
    test_atomic_add,
    test_masked_add,
    test_narrowing_gives_the_same_bits,
    test_scan_division_and_histogram,
    test_softmax,
    test_workgroups_that_branch_apart,
)
from tests.helpers.kernels import plain
from tests.helpers.ptx_interpreter.errors import Unsupported

FP8 = torch.float8_e4m3fn


@triton.jit
def _matmul(
    a, b, c, K, A_ROW, A_K, B_K, B_COLUMN, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    NEGATE: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        x = tl.load(a + rows[:, None] * A_ROW + k[None, :] * A_K, mask=k[None, :] < K, other=0.0)
        y = tl.load(b + k[:, None] * B_K + columns[None, :] * B_COLUMN, mask=k[:, None] < K, other=0.0)
        if NEGATE:  # Arithmetic on A puts it in registers.
            x = (-x.to(tl.float32)).to(x.dtype)
        total = tl.dot(x, y, total)
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(c.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "tile", "warps", "in_registers", "transposed"),
    [
        pytest.param(torch.bfloat16, (128, 64, 64), 4, False, False, id="bf16-shared"),
        pytest.param(torch.bfloat16, (64, 128, 32), 4, False, True, id="bf16-shared-transposed"),
        pytest.param(torch.float16, (64, 16, 16), 4, False, False, id="f16-shared-32-bytes"),
        pytest.param(torch.bfloat16, (128, 16, 128), 4, True, False, id="bf16-registers"),
        pytest.param(FP8, (128, 128, 128), 8, False, False, id="fp8-shared"),
        pytest.param(FP8, (64, 32, 64), 4, False, False, id="fp8-shared-64-bytes"),
        pytest.param(FP8, (128, 32, 128), 4, True, False, id="fp8-registers"),
        pytest.param(torch.bfloat16, (32, 32, 32), 4, False, True, id="bf16-mma-sync"),
        pytest.param(FP8, (16, 64, 64), 4, False, False, id="fp8-mma-sync"),
    ],
)
def test_matmul(dtype, tile, warps, in_registers, transposed):
    """Of small integers, so that the result is exact."""
    (rows, columns, _), depth = tile, 5 * tile[2] + 16
    a, b = (torch.randint(-8, 9, (2 * size, depth)).to(dtype) for size in (rows, columns))
    a, b = (x.T.contiguous().T if transposed else x for x in (a, b))
    c = torch.empty(2 * rows, 2 * columns, dtype=torch.bfloat16 if transposed else torch.float32)
    strides = *a.stride(), *b.T.stride()
    ptx = _matmul[2, 2](a, b, c, depth, *strides, 2 * columns, *tile, in_registers, num_warps=warps).asm["ptx"]
    assert ("wgmma" in ptx) == (rows >= 64)
    assert rows < 64 or ("}, {" in ptx.split("wgmma.mma_async")[1].split(";")[0]) == in_registers
    assert torch.equal(c, ((-1 if in_registers else 1) * a.float() @ b.float().T).to(c.dtype))


@triton.jit
def _signed_arithmetic(x, out, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK)).to(tl.int32)
    mixed = (values * 1000) // 7 + values % 5 + (values >> 3) + tl.gather(values, values & 127, 0)
    tl.store(out + tl.arange(0, BLOCK), mixed)


def test_signed_arithmetic():
    x, out = torch.randint(-128, 128, (2048,), dtype=torch.int8), torch.empty(2048, dtype=torch.int32)
    _signed_arithmetic[1,](x, out, 2048)
    x = x.long()
    assert torch.equal(out.long(), (x * 1000).div(7, rounding_mode="trunc") + x.fmod(5) + (x >> 3) + x[x & 127])


def test_an_unknown_instruction_is_not_guessed(driver):
    driver.edit = lambda ptx: ptx.replace("add.f32", "add.rz.f32")
    with pytest.raises(Unsupported, match=r"add\.rz\.f32"):
        plain.add[1,](*torch.ones(3, 128), 128, 128)
