"""FP8 with one scale for each 128 x 128 block, which vLLM's FP8 kernels take."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.fp8 import OCP_MAX, headroom, power_of_two
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.formats.weight import QuantizedWeight

BLOCK = 128


class BlockWeight(NamedTuple):
    values: Tensor
    """OCP FP8 [..., N, K]. On gfx942, vLLM turns them into FNUZ without changing a value."""
    scales: Tensor
    """float32 [..., N / 128, K / 128], rounded up."""

    def dequantize(self) -> Tensor:
        rows, columns = self.values.shape[-2:]
        scales = self.scales.float().repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
        return self.values.float() * scales[..., :rows, :columns]


def to_block_fp8(weight: QuantizedWeight) -> tuple[BlockWeight, Receipt]:
    """Convert [experts, N, K] on its own device, a bounded number of weights at a time. Pads to whole blocks.

    The scales are powers of two. That keeps MXFP4 and MXFP8 exact where their spread allows, and
    gives vLLM no cause to round again for DeepGEMM, which wants such scales.
    """
    experts, rows, columns = len(weight.codes), -(-weight.rows // BLOCK), -(-weight.columns // BLOCK)
    values = weight.codes.new_empty(experts, rows * BLOCK, columns * BLOCK, dtype=torch.float8_e4m3fn)
    scales = weight.codes.new_empty(experts, rows, columns, dtype=torch.float32)
    blocks, receipt = values.view(experts, rows, BLOCK, columns, BLOCK), Receipt()
    for some_experts, some_rows in weight.chunks(BLOCK):
        exact = weight[some_experts, some_rows].dequantize()
        count = exact.numel()
        exact = torch.nn.functional.pad(exact, (0, -exact.shape[2] % BLOCK, 0, -exact.shape[1] % BLOCK))
        exact = exact.view(len(exact), -1, BLOCK, columns, BLOCK)
        peaks = torch.linalg.vector_norm(exact, torch.inf, dim=(2, 4), keepdim=True)
        shift = headroom(peaks, OCP_MAX)
        first = some_rows.start // BLOCK
        place = some_experts, slice(first, first + exact.shape[1])
        blocks[place] = (exact * power_of_two(shift)).to(values.dtype)
        scales[place] = power_of_two(-shift)[:, :, 0, :, 0]
        converted = blocks[place].float().mul_(power_of_two(-shift))
        receipt += Receipt.compare(converted, exact, weight.format.group_size) + Receipt(count - exact.numel())
    return BlockWeight(values, scales), receipt
