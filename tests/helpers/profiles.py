"""A measurement with made-up times, and a profile of version 1."""

from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.profile import Measurement

GPU, SHAPE = NAMED_GPUS["h100"], WORKLOADS["v4-tp8"]
MEASUREMENT = Measurement(
    MoEConfig(Tile(16, 64, 4, 5, 1, 8), Tile(16, 128, 4, 3, 2), False), {"w4a8": 2.0, "humming": 3.0}
)
# As format version 1 stores it. Every later version must read this.
VERSION_1 = """{"format": "mxfp4", "shape": [256, 6, 4096, 256, [10.0, null, null], 1], "tokens": 4,
"config": [[16, 64, 4, 5, 1, 8, 1, null], [16, 128, 4, 3, 2, 1, 1, null], false],
"us": {"w4a8": 2.0, "humming": 3.0}}"""
LAYERS = {("mxfp4", SHAPE): {4: MEASUREMENT}}
