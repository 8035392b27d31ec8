"""The `vllm serve` command for a plan."""

import json
import shlex
from collections.abc import Mapping, Sequence

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.parts import Matrix, Model, Parallelism
from vllm_kimi_plugin.tools.planner.fit import Fit
from vllm_kimi_plugin.tools.planner.layouts import nodes_for

HEAD_NODE = "HEAD_NODE_IP"
"""Stands for the address of the first node."""
_OFFLOAD_GIB = 64
OFFLOADING, SPECULATION = f"{_OFFLOAD_GIB} GiB of KV cache in CPU memory", "speculative decoding"
_READY_SECONDS = 3600
"""With data parallelism, an API server waits only 600 seconds for its engines, which must first load their weights."""
_SIZE_FLAGS = ("tensor", "pipeline", "data", "decode-context")
_DENSE_PARENTS = ("self_attn", "shared_experts")


def serve_arguments(
    location: str, model: Model | None, layout: Parallelism, options: Sequence[str], node: int = 0
) -> list[str]:
    """Return the words that follow `vllm serve` on that node."""
    sizes = zip(_SIZE_FLAGS, (layout.tensor, layout.pipeline, layout.data, layout.context), strict=True)
    words = [location, *(f"--{name}-parallel-size={size}" for name, size in sizes if size > 1)]
    words += ["--enable-expert-parallel"] * layout.expert
    if (nodes := nodes_for(layout)) > 1:
        words += [f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={HEAD_NODE}"]
        words += ["--headless"] * (node > 0)
    # The cache may hold less than the model's longest sequence, which vLLM would refuse.
    words += ["--max-model-len=auto"] * (not any(option.startswith("--max-model-len") for option in options))
    words += options
    if model:
        words += ["--mm-encoder-tp-mode=data"] * model.has_vision + list(model.parsers)
        words += ["--enable-auto-tool-choice"] * any("tool-call-parser" in option for option in model.parsers)
    return words


def serve_command(
    location: str, model: Model | None, fit: Fit, options: Sequence[str], variables: Mapping[str, str], node: int = 0
) -> str:
    """Return the shell command for that node, with its variables and with every word quoted."""
    words = ["vllm", "serve", *serve_arguments(location, model, fit.parallelism, options, node)]
    if fit.parallelism.data > 1:
        variables = {**variables, "VLLM_ENGINE_READY_TIMEOUT_S": str(_READY_SECONDS)}
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(words)])


def speculation_option(model: Model) -> str:
    config = {"method": model.speculative_method, "num_speculative_tokens": model.speculative_tokens}
    return f"--speculative-config={json.dumps(config | dict(model.speculative_options))}"


def dense_parents(model: Model) -> tuple[str, ...]:
    """Attention and shared experts, where they are 16-bit. vLLM would round quantized ones a second time."""
    matrices = [part for part in model.weights if isinstance(part, Matrix)]
    schemes = {parent: {part.scheme for part in matrices if part.parent == parent} for parent in _DENSE_PARENTS}
    parents = tuple(parent for parent, found in schemes.items() if found == {None})
    if not parents:
        raise PluginError("--fp8-dense has nothing to do: this checkpoint has no 16-bit attention or shared experts")
    return parents


def fp8_option(parents: Sequence[str]) -> str:
    """Only a parent's own matrices, which leaves out indexers, and none in a vision tower."""
    targets = {rf"re:(?!.*vis(ion|ual)).*\.{parent}\.\w+$": "fp8_per_channel" for parent in parents}
    return f"--quantization-config={json.dumps({'targets': targets})}"


def further_options(model: Model | None, is_speculative: bool) -> dict[str, str]:
    """Return the flags for a KV cache in CPU memory and for the model's draft, by their purposes."""
    options = {OFFLOADING: f"--kv-offloading-size={_OFFLOAD_GIB}"}
    if model and model.speculative_method and not is_speculative:
        options[SPECULATION] = shlex.quote(speculation_option(model))
    return options
