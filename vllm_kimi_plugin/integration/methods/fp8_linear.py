"""fp8-compute for a linear layer: converted at load, and run by vLLM's block-scaled GEMM."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym

from vllm_kimi_plugin.formats.block_fp8 import to_block_fp8
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration.loading import parameters
from vllm_kimi_plugin.integration.loading.ledger import RecordReceipt
from vllm_kimi_plugin.integration.methods.linear import DialectLinearMethod
from vllm_kimi_plugin.kernels.shapes import LinearShape


@register_weight_loader_v2_supported_method
class KimiFp8LinearMethod(DialectLinearMethod):
    """Converts a linear layer's weights to block FP8 at load, and runs them on vLLM's FP8 kernel."""

    def __init__(self, dialect: Dialect, record: RecordReceipt, shape: LinearShape, dtype: torch.dtype) -> None:
        super().__init__(dialect, record)
        self.outputs, self.missing_inputs = shape.outputs, shape.padded[1] - shape.inputs
        self.fp8_linear = init_fp8_linear_kernel(kFp8Dynamic128Sym, kFp8Static128BlockSym, dtype, dtype, shape.padded)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, receipt = to_block_fp8(parameters.take(layer, "", self.dialect, self.part_rows))
        parameters.put(layer, {"weight": weight.values[0], "weight_scale_inv": weight.scales[0]})
        parameters.clear_input_scale(layer, "")
        layer.weight_block_size = [128, 128]
        self.fp8_linear.process_weights_after_loading(layer)
        parameters.keep_codes_name(layer, "", self.dialect)
        self.record(receipt)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = torch.nn.functional.pad(x, (0, self.missing_inputs)) if self.missing_inputs else x.contiguous()
        out = self.fp8_linear.apply_weights(layer, x)[..., : self.outputs].contiguous()
        return out if bias is None else out + bias
