"""Round activations as vLLM's FP8 kernels do."""

import torch
from torch import Tensor

from vllm_kimi_plugin.formats.block_fp8 import BLOCK
from vllm_kimi_plugin.formats.fp8 import fp8_dtype, fp8_max


def round_activations(x: Tensor, group: int = BLOCK, fnuz: bool = False) -> Tensor:
    """In float32, as the FP8 kernels see them: with one scale for each group of a token."""
    groups = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / fp8_max(fnuz)
    return ((groups / scales).to(fp8_dtype(fnuz)).float() * scales).flatten(-2)[..., : x.shape[-1]]
