"""The error that users are meant to read."""


class PluginError(ValueError):
    """Bad input, or a request that cannot be met. The message names the cause."""


class UnknownModelError(PluginError):
    """The plugin cannot size this architecture or quantization method. vLLM may well run it."""
