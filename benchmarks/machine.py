"""Say what `on_gpu.sh` runs on, or fail if the GPU is not one that the kernels cover.

python3 -m benchmarks.machine
"""

import os
import sys

import torch
import triton

from vllm_kimi_plugin import __version__
from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.tools.bench.peers import installed_source

if __name__ == "__main__":
    if detect_gpu() is None:
        sys.exit("This needs an sm90, gfx942 or gfx950 GPU.")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores")
    print(f"vllm-kimi-plugin {__version__}, torch {torch.__version__}, Triton {triton.__version__}")
    source = installed_source()
    print(f"Peers: {source}" + (". Install vLLM or humming-kernels to have a comparison." if source == "none" else ""))
