"""The two ways in which the emulator refuses a kernel."""

from vllm_kimi_plugin.errors import PluginError


class Fault(RuntimeError):
    """The kernel did something whose result the hardware does not promise."""


class Unsupported(PluginError):
    """The kernel needs something that the emulator does not model. It may well be right on a GPU."""
