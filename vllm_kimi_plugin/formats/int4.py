"""INT4: the code less a zero point, times a floating-point scale of either sign."""

from vllm_kimi_plugin.formats.number_format import NumberFormat

GROUP_SIZES = (32, 64, 128)

INT4 = NumberFormat("int4", 32, tuple(float(code - 8) for code in range(16)), None)
"""The zero point is 8, and the scales have the model's dtype."""

INT4_FP16 = {size: NumberFormat(f"int4-fp16-g{size}", size, INT4.values, "float16") for size in GROUP_SIZES}
"""By the size of a group. The zero point is 8, and the scales stay float16 in a bfloat16 model too."""

_CODES = tuple(map(float, range(16)))
INT4_ZP = {size: NumberFormat(f"int4-zp-g{size}", size, _CODES, "float32", True) for size in GROUP_SIZES}
"""By the size of a group, each of which has a zero point. float32 holds a scale of either 16-bit dtype."""
