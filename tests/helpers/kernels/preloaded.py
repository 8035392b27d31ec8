"""What every fork of `tests.helpers.forks` would otherwise spend seconds on."""

import pytest  # noqa: F401
from triton.runtime.cache import triton_key

import vllm_kimi_plugin.kernels.launch.offline  # noqa: F401

triton_key()
