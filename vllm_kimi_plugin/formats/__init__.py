"""The number formats, and the checkpoint dialects that map onto them.

Each format is a `NumberFormat` in a module of its own, and a `weight` holds codes and scales in one of them. `fp8` and
`block_fp8` round weights to FP8, and a `receipt` says what that cost. `dialects` reads them from checkpoints.
"""

from vllm_kimi_plugin.formats.int4 import INT4, INT4_FP16, INT4_ZP
from vllm_kimi_plugin.formats.mxfp4 import MXFP4
from vllm_kimi_plugin.formats.mxfp8 import MXFP8
from vllm_kimi_plugin.formats.number_format import NumberFormat
from vllm_kimi_plugin.formats.nvfp4 import NVFP4

FORMATS = {number_format.name: number_format for number_format in (NVFP4, MXFP4, INT4)}
"""Those that the models' makers publish in."""
KERNEL_FORMATS = FORMATS | {one.name: one for one in (*INT4_FP16.values(), *INT4_ZP.values())}
"""All that the kernels take."""

__all__ = ["FORMATS", "INT4", "INT4_FP16", "INT4_ZP", "KERNEL_FORMATS", "MXFP4", "MXFP8", "NVFP4", "NumberFormat"]
