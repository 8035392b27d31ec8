"""The errors and the log that users are meant to read."""

import logging

# Under vLLM's logger, for its handlers and format.
logger = logging.getLogger("vllm.kimi_plugin")


class PluginError(ValueError):
    """Bad input, or a request that cannot be met. The message names the cause."""


class UnknownModelError(PluginError):
    """The plugin cannot size this architecture or quantization method. vLLM may well run it."""


class StockRefusalError(PluginError):
    """The plugin refuses a layer on behalf of vLLM's kernels, which would misread it."""
