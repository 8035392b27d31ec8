"""Hook the plugin into vLLM. Runs in every process, so it imports nothing heavy."""

from functools import cache, partial
from importlib import import_module

from vllm import envs

from vllm_kimi_plugin import __version__, settings
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.after_import import after_import

# The stock module of a quantization config, and ours, which registers a subclass under the same name.
_TAKEOVERS = {
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors": (
        "vllm_kimi_plugin.integration.compressed_tensors"
    ),
}


@cache
def install() -> None:
    # Known variables pass vLLM's validation, reach Ray workers, and key the compile cache.
    for name in settings.CHOICES:
        envs.environment_variables[name] = partial(settings.read_variable, name)
    # Not read from the environment: a compiled graph is good only for the kernels it was traced with.
    envs.environment_variables["VLLM_KIMI_RESOLVED"] = lambda: f"{__version__} {decisions.fingerprint()}"

    for stock, ours in _TAKEOVERS.items():
        after_import(stock, lambda _module, ours=ours: import_module(ours))  # type: ignore[misc]
