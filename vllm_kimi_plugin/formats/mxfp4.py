"""MXFP4: E2M1 values and a power-of-two scale per 32."""

from vllm_kimi_plugin.formats.number_format import E2M1_VALUES, NumberFormat

MXFP4 = NumberFormat("mxfp4", 32, E2M1_VALUES, "uint8")
