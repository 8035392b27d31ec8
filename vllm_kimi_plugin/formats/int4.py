"""Symmetric INT4: code - 8, and a floating-point scale of either sign per 32."""

from vllm_kimi_plugin.formats.number_format import NumberFormat

INT4 = NumberFormat("int4", 32, tuple(float(code - 8) for code in range(16)), None)
