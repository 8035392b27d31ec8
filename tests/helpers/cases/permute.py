import pytest
import torch
import triton
import triton.language as tl

from vllm_kimi_plugin.kernels.gemm.permute import permute


@triton.jit
def _kernel(out_ptr, operands_ptr, N: tl.constexpr, AMD: tl.constexpr, PORTABLE: tl.constexpr):
    i = tl.arange(0, N)
    low, high, selectors = tl.load(operands_ptr + i), tl.load(operands_ptr + N + i), tl.load(operands_ptr + 2 * N + i)
    tl.store(out_ptr + i, permute(low, high, selectors, AMD, PORTABLE))


def run(operands, amd, portable):
    out = torch.empty_like(operands[0])
    _kernel[(1,)](out, operands, len(out), amd, portable)
    return out.tolist()


@pytest.mark.parametrize("portable", [False, True])
def test_selectors_follow_the_isa_manual(gpu, device, portable):
    table = [0x33221100, 0x7766D544]  # Only byte 5 is negative.
    if gpu.arch.is_amd:
        selectors, expected = [0x07040300, 0x0D0C0A08], [0x77443300, 0xFF00FF00]
    else:
        selectors, expected = [0xFFFF7430, 0x00005D81], [0x77443300, 0xD5FF0011]
    operands = torch.tensor([[table[0]] * 2, [table[1]] * 2, selectors], dtype=torch.uint32, device=device)
    assert run(operands, gpu.arch.is_amd, portable) == expected


def test_twin_equals_the_instruction(gpu, device):
    operands = torch.randint(2**32, (3, 4096), generator=torch.Generator().manual_seed(0))
    operands[2, :2048] &= 0x0F0F0F0F
    operands = operands.to(torch.uint32).to(device)
    assert run(operands, gpu.arch.is_amd, portable=True) == run(operands, gpu.arch.is_amd, portable=False)
