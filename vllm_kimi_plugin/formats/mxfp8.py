"""MXFP8: E4M3 values and a power-of-two scale per 32. Only fp8-compute takes it."""

import math

from vllm_kimi_plugin.formats.number_format import NumberFormat

_SUBNORMALS = [mantissa * 2.0**-9 for mantissa in range(8)]
_NORMALS = [(8 + mantissa) * 2.0 ** (exponent - 10) for exponent in range(1, 16) for mantissa in range(8)]
_MAGNITUDES = [*_SUBNORMALS, *_NORMALS[:-1], math.nan]

MXFP8 = NumberFormat("mxfp8", 32, (*_MAGNITUDES, *(-value for value in _MAGNITUDES)), "uint8")
