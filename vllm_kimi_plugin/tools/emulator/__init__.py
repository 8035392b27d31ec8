"""Our emulator: runs the gfx942 and gfx950 assembly that Triton emits, on the CPU. Needs no vLLM."""

from vllm_kimi_plugin.tools.emulator.device import Emulator
from vllm_kimi_plugin.tools.emulator.driver import emulate, install
from vllm_kimi_plugin.tools.emulator.errors import Fault, Unsupported

__all__ = ["Emulator", "Fault", "Unsupported", "emulate", "install"]
