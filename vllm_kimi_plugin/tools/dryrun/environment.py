"""The variables that put vLLM on the CPU and Triton in its interpreter."""

import os

from vllm_kimi_plugin.settings import LOOPBACK

_REQUIRED = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
_DEFAULTS = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", **LOOPBACK}


def enter_dry_run() -> None:
    """Set them for this process and the workers that it starts."""
    os.environ.update({**_DEFAULTS, **os.environ, **_REQUIRED})
