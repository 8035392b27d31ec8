"""fp8-compute for experts: converted at load, and from then on vLLM's block FP8 method."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8MoEMethod

from vllm_kimi_plugin.formats.block_fp8 import BLOCK, to_block_fp8
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.integration.loading import parameters
from vllm_kimi_plugin.integration.loading.ledger import RecordReceipt
from vllm_kimi_plugin.kernels.shapes import padded


class KimiFp8MoEMethod(Fp8MoEMethod):
    """Converts the experts to block FP8 at load, and leaves the rest to vLLM's FP8 method."""

    supports_pre_processed_weights = False

    def __init__(self, layer: Any, dialect: Dialect, record: RecordReceipt, width: int) -> None:
        # Blocks are cut from this rank's slice, so a slice that ends within one is simply padded.
        config = layer.moe_config
        config.intermediate_size_per_partition = config.intermediate_size_per_partition_unpadded = padded(width)
        super().__init__(Fp8Config(weight_block_size=[BLOCK, BLOCK]), layer)
        self.dialect, self.record, self.width = dialect, record, width

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **_others: Any,
    ) -> None:
        parameters.add_experts(layer, self.dialect, num_experts, hidden_size, self.width, params_dtype, weight_loader)
        layer.num_experts, layer.orig_dtype, layer.weight_block_size = num_experts, params_dtype, [BLOCK, BLOCK]

    def _convert(self, layer: Any, prefix: str, parts: int) -> Receipt:
        source = parameters.take(layer, prefix, self.dialect)
        # Gate and up are padded each by itself.
        weight, receipt = to_block_fp8(source.map(lambda tensor: tensor.unflatten(1, (parts, -1)).flatten(0, 1)))
        values, scales = (tensor.view(len(source.codes), -1, tensor.shape[-1]) for tensor in weight)
        parameters.put(layer, {f"{prefix}weight": values, f"{prefix}weight_scale_inv": scales})
        parameters.clear_input_scale(layer, prefix)
        return receipt

    def process_weights_after_loading(self, layer: Any) -> None:
        receipt = self._convert(layer, "w13_", 2) + self._convert(layer, "w2_", 1)
        super().process_weights_after_loading(layer)
        for prefix in ("w13_", "w2_"):
            parameters.keep_codes_name(layer, prefix, self.dialect)
        self.record(receipt)
