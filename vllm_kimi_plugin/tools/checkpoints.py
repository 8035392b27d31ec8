"""Read single matrices from a checkpoint's files, with the server's checks and conversions but without vLLM."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.checks import bad_values, check_unused, checked
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Packing
from vllm_kimi_plugin.formats.dialects.lookup import check_quantization
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.models.builder import scheme_in_layer
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.files import shard_paths
from vllm_kimi_plugin.models.parts import Experts
from vllm_kimi_plugin.storage import expand_home
from vllm_kimi_plugin.tools.configs import read_config

_RENAMED = {"weight": "weight_packed", "weight_scale": "scale"}
"""A dialect has vLLM's names. Kimi K3's and DeepSeek-V4's files have these in their place."""
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def _size(dialect: Dialect, codes: Tensor) -> tuple[int, int]:
    rows, columns = torch.atleast_2d(codes).shape[-2:][:: -1 if dialect.is_transposed else 1]
    return (8 * rows, columns) if dialect.packing == Packing.AWQ else (rows, columns * dialect.codes_per_element)


def _joined(weights: list[QuantizedWeight]) -> QuantizedWeight:
    parts = zip(*(weight.tensors for weight in weights), strict=True)
    return QuantizedWeight(weights[0].format, *map(torch.cat, parts))


class Checkpoint:
    """A folder with a config and safetensors files. Only the shards that hold what is read have to be there."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = expand_home(folder)
        self.config = read_config(self.folder / "config.json")
        check_quantization(self.config)
        self._files: dict[str, safe_open] = {}
        for path in filter(Path.is_file, shard_paths(self.folder)):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise PluginError(f"cannot read {path}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def _tensor(self, module: str, name: str) -> Tensor:
        for key in filter(self._files.__contains__, (f"{module}.{name}", f"{module}.{_RENAMED.get(name)}")):
            return self._files[key].get_tensor(key)
        raise PluginError(f"{module}.{name} is missing from {self.folder}")

    def matrix(self, module: str, size: tuple[int, int] | None = None) -> QuantizedWeight:
        """Return the weight of the module that has this name in the files. Without `size`, its codes tell that."""
        parent, _, part = re.sub(r".*?(?=layers\.)", "", module, count=1).rpartition(".")
        dialect = scheme_in_layer(self.config, parent, part, part, ".experts." in module)
        if not isinstance(dialect, Dialect) or not dialect.four_bit:
            reason = getattr(dialect, "reason", "the weights are not 4-bit")
            raise PluginError(f"the kernels cannot run {module}: {reason}")
        tensors = {name: self._tensor(module, name) for name in dialect.needed}
        rows, columns = size or _size(dialect, tensors[dialect.codes])
        for name, tensor in tensors.items():
            tensors[name] = checked(tensor, f"{module}.{name}", dialect, name, rows, columns)
            if name != dialect.codes and bad_values(tensors[name], dialect, name).any():
                raise PluginError(f"{module}.{name} holds a scale that is not finite")
        for name in (*dialect.unused, "bias"):
            if f"{module}.{name}" in self._files:
                check_unused(self._tensor(module, name), f"{module}.{name}", name)
        in_order = (torch.arange(columns) // dialect.group_size).tolist()
        if f"{module}.g_idx" in self._files and self._tensor(module, "g_idx").tolist() != in_order:
            raise PluginError(f"{module}.g_idx reorders the columns, and the config has no desc_act that would say so")
        return read_weight(dialect, tensors, [rows])

    def experts(self, layer: int) -> tuple[QuantizedWeight, QuantizedWeight, MoEShape]:
        """Return a layer's gate and up weights, its down weights, and its shape."""
        blocks = describe_model(self.config).layers
        if type(layer) is not int or not 0 <= layer < len(blocks):
            raise PluginError(f"layer must be a whole number from 0 to {len(blocks) - 1}, and is {layer!r}")
        experts = next((part for part in blocks[layer] if isinstance(part, Experts)), None)
        first = re.compile(rf"(.*\blayers\.{layer}\..*\.experts)\.0\.(gate_proj|w1)\.")
        found = next(filter(None, map(first.match, self._files)), None)
        if experts is None or found is None:
            raise PluginError(f"layer {layer} has no experts in {self.folder}")
        if reason := getattr(experts.scheme, "reason", None):
            raise PluginError(f"the kernels cannot run {found[1]}: {reason}")
        shape, (gate, up, down) = experts.whole, _PROJECTIONS[found[2] == "w1"]
        modules, size = [f"{found[1]}.{expert}" for expert in range(shape.experts)], shape.down[::-1]
        w13 = _joined([_joined([self.matrix(f"{one}.{part}", size) for part in (gate, up)])[None] for one in modules])
        return w13, _joined([self.matrix(f"{one}.{down}", shape.down)[None] for one in modules]), shape
