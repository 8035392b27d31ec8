"""The trained model's experts, quantized by compressed-tensors."""

import torch

from tests.helpers.engine.rounding import as_weight
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.tools.demo.quantize import compress, scheme_for

PROMPT = "The capital of France is"


def stacked(matrices, number_format):
    weights = [as_weight(compress(matrix, scheme_for(number_format)), number_format) for matrix in matrices]
    parts = (torch.stack([getattr(weight, name) for weight in weights]) for name in ("codes", "scales", "row_scales"))
    return QuantizedWeight(FORMATS[number_format], *parts)
