"""The `vllm serve` command for a plan."""

import json
import shlex
from collections.abc import Mapping, Sequence

from vllm_kimi_plugin.models.parts import Model
from vllm_kimi_plugin.selection.layouts import GPUS_PER_NODE
from vllm_kimi_plugin.selection.plan import Fit

_OFFLOAD_GIB = 64


def serve_command(location: str, model: Model, fit: Fit, options: Sequence[str], variables: Mapping[str, str]) -> str:
    layout, words = fit.parallelism, ["vllm", "serve", location]
    words += [f"--tensor-parallel-size={layout.tensor}"] * (layout.tensor > 1)
    words += [f"--pipeline-parallel-size={layout.pipeline}"] * (layout.pipeline > 1)
    words += ["--enable-expert-parallel"] * layout.expert
    words += ["--distributed-executor-backend=ray"] * (layout.gpus > GPUS_PER_NODE)
    # The cache may hold less than the model's longest sequence, which vLLM would refuse.
    words += ["--max-model-len=auto", *options, *model.parsers]
    words += ["--enable-auto-tool-choice"] * any("tool-call-parser" in option for option in model.parsers)
    return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(words)])


def speculation_option(model: Model) -> str:
    return "--speculative-config=" + json.dumps(
        {"method": model.speculative_method, "num_speculative_tokens": model.speculative_tokens}
    )


def further_options(model: Model, is_speculative: bool) -> dict[str, str]:
    options = {f"{_OFFLOAD_GIB} GiB of KV cache in CPU memory": f"--kv-offloading-size={_OFFLOAD_GIB}"}
    if model.speculative_method and not is_speculative:
        options["speculative decoding"] = shlex.quote(speculation_option(model))
    return options
