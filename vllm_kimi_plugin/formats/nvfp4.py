"""NVFP4: E2M1 values, an E4M3 scale per 16, and a float32 scale per tensor."""

from vllm_kimi_plugin.formats.number_format import E2M1_VALUES, NumberFormat

# The scales are OCP FP8 on every GPU, gfx942 included.
NVFP4 = NumberFormat("nvfp4", 16, E2M1_VALUES, "float8_e4m3fn")
