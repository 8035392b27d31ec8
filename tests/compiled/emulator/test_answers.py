"""The emulator against torch, on plain kernels."""

import pytest
import torch

from tests.helpers.cases.plain_kernels import (
    dtype_on,
    test_atomic_add,  # noqa: F401
    test_masked_add,  # noqa: F401
    test_narrowing_gives_the_same_bits,  # noqa: F401
    test_scan_division_and_histogram,  # noqa: F401
    test_softmax,  # noqa: F401
    test_workgroups_that_branch_apart,  # noqa: F401
)
from tests.helpers.kernels import plain
from vllm_kimi_plugin.kernels.reference import relative_error

pytestmark = pytest.mark.usefixtures("emulator")
each_instruction = pytest.mark.parametrize("instruction_side", [16, 32])


def test_division_is_exact_at_every_exponent():
    a, b = torch.randn(2, 8192) * torch.randint(-140, 125, (2, 8192)).float().exp2()
    out = torch.empty(8192)
    plain.divide[(8,)](a, b, out, 1024)
    torch.testing.assert_close(out, a / b, rtol=0, atol=0, equal_nan=True)


@each_instruction
@pytest.mark.parametrize("name", ["fp8", "bfloat16", "float16", "float32"])
def test_matmul(gpu, name, instruction_side):
    a, b = (torch.randn(rows, 512).to(dtype_on(gpu, name)) for rows in (128, 64))
    assert relative_error(plain.matmul(a, b, instruction_side), a.double() @ b.double().T) < 1e-6


def test_spills():
    a, b, out = torch.randn(256, 64).half(), torch.randn(256, 64).half(), torch.empty(256, 256)
    compiled = plain.matmul_kernel[1, 1](a, b, out, 256, 64, 256, 16, num_warps=8, waves_per_eu=4)
    assert "scratch_load" in compiled.asm["amdgcn"]
    assert relative_error(out, a.double() @ b.double().T) < 1e-6


@each_instruction
@pytest.mark.parametrize("gpu", ["gfx950"], indirect=True)
def test_fp8_times_mxfp4(instruction_side):
    a, codes = torch.randn(64, 512).to(torch.float8_e4m3fn), torch.randint(256, (64, 256), dtype=torch.uint8)
    scales, out = torch.randint(120, 134, (2, 64, 16), dtype=torch.uint8), torch.empty(64, 64)
    plain.scaled_matmul[(1,)](a, scales[0], codes, scales[1], out, 512, 64, matrix_instr_nonkdim=instruction_side)

    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    b = torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    left, right = torch.stack([a.double(), b]) * (scales - 127.0).exp2().repeat_interleave(32, -1)
    assert relative_error(out, left @ right.T) < 1e-6


def test_counts_follow_from_the_problem(gpu, emulator):
    """Each launch runs twice, and counts once."""
    a, b = torch.randn(128, 512), torch.randn(64, 512)
    plain.matmul(a, b)
    counts = emulator.counts["matmul_kernel"]
    assert counts["mfma"] == 128 * 64 * 512 // (16 * 16 * 4)
    assert counts["global_load_bytes"] == a.nbytes + 2 * b.nbytes
    assert counts["global_store_bytes"] == 128 * 64 * 4
