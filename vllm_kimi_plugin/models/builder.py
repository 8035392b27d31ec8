"""Turn a config's numbers into parts."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any, Literal

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.formats.dialects.gptq import telling_experts
from vllm_kimi_plugin.formats.dialects.lookup import one_scheme, quantization_of, scheme_of
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.models.parts import Block, Experts, Matrix, Plain
from vllm_kimi_plugin.schema import MAX_SIZE, refusal

_MAX_LAYERS = 1024
_VOCABULARY_MULTIPLE = 64
_ALIASES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_VISION_DEFAULTS = {
    "kimi_k25": {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304},
    "kimi_k3": {"num_hidden_layers": 27, "hidden_size": 1024, "intermediate_size": 4096, "qkv_hidden_size": 1536},
}
"""What vLLM's config classes take for a size that is left out."""


def scheme_in_layer(
    config: Mapping[str, Any], parent: str, part: str, fused: str, is_expert: bool = False
) -> Scheme | None:
    """Return a module's scheme. `parent` starts at "layers", since exporters differ in what comes before that."""
    prefixes = ["", "model."]
    if config.get("text_config"):
        prefixes += ["language_model.", "language_model.model.", "model.language_model."]
    leaves = dict.fromkeys((part, _ALIASES.get(part, part), fused))
    return scheme_of(config, [f"{prefix}{parent}.{leaf}" for prefix in prefixes for leaf in leaves], is_expert)


class Builder:
    """Makes a model's parts from its config, each with the scheme that the config gives it."""

    def __init__(self, config: Mapping[str, Any], is_amd: bool = False) -> None:
        """vLLM's classes for AMD's GPUs share some layers out in another way."""
        self.config, self.is_amd = config, is_amd
        self.text: Mapping[str, Any] = config.get("text_config") or config
        self.hidden = self.size("hidden_size")
        self.heads = self.size("num_attention_heads")
        self.layers = self.size("num_hidden_layers", limit=_MAX_LAYERS)
        self._experts = telling_experts(quantization_of(config))

    def size(
        self, key: str, default: int | None = None, limit: int = MAX_SIZE, within: Mapping[str, Any] | None = None
    ) -> int:
        """Return a size from the config. Without a default it must be present and positive."""
        value = (self.text if within is None else within).get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or not (default is None) <= value <= limit:
            raise refusal(key, f"an integer from {int(default is None)} to {limit}", value)
        return value

    def needed(self, key: str) -> Any:
        """Return a field other than a size, which this family cannot do without."""
        if not self.text.get(key):
            raise PluginError(f"the config's {key} is missing or empty")
        return self.text[key]

    def of_layer(self, key: str, index: int) -> Any:
        if len(self.needed(key)) < self.layers:
            raise refusal(key, f"a list as long as num_hidden_layers, which is {self.layers}", self.text[key])
        return self.text[key][index]

    def draft_layers(self) -> range:
        return range(self.layers, self.layers + self.size("num_nextn_predict_layers", 0, _MAX_LAYERS))

    def matrix(
        self,
        parent: str,
        name: str,
        rows: int | Mapping[str, int],
        columns: int,
        split: Literal["rows", "columns"] | None,
        kv_heads: int = 0,
    ) -> Matrix:
        """Return a linear layer. For a fused one, `rows` gives the rows of each part by its name."""
        parts = {name: rows} if isinstance(rows, int) else rows
        scheme = one_scheme({f"{parent}.{part}": scheme_in_layer(self.config, parent, part, name) for part in parts})
        return Matrix(name, scheme, tuple(parts.values()), columns, split, kv_heads, parent.rpartition(".")[2])

    def mlp(
        self, parent: str, width: int, names: tuple[str, ...] = tuple(_ALIASES.values()), splits_tokens: bool = False
    ) -> Block:
        if not width:
            return ()
        matrices = (
            self.matrix(parent, "gate_up_proj", dict.fromkeys(names[:2], width), self.hidden, "rows"),
            self.matrix(parent, "down_proj", {names[2]: self.hidden}, width, "columns"),
        )
        return tuple(replace(matrix, splits_tokens=splits_tokens) for matrix in matrices)

    def experts(
        self, parent: str, shape: MoEShape, names: tuple[str, ...] = tuple(_ALIASES.values()), stock_min_width: int = 0
    ) -> Experts:
        """Return a layer of experts, with the scheme that their projections share."""
        modules = product((f"{parent}.experts.{expert}" for expert in self._experts if expert < shape.experts), names)
        schemes = {f"{one}.{name}": scheme_in_layer(self.config, one, name, name, True) for one, name in modules}
        return Experts(one_scheme(schemes), shape, stock_min_width)

    def rotary_values(self) -> int:
        return self.size("max_position_embeddings", 0) * self.size("qk_rope_head_dim", 0)

    def vocabulary(self) -> Plain:
        """Return an embedding or output layer, with its rows padded as vLLM pads them."""
        rows = -(-self.size("vocab_size") // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        return Plain(rows * self.hidden, split=True)

    def output(self) -> Block:
        return (Plain(self.hidden), *(() if self.config.get("tie_word_embeddings") else (self.vocabulary(),)))

    def vision_tower(self) -> Block:
        """Return the tower's large matrices. They count on every rank, as with `--mm-encoder-tp-mode data`."""
        if (vision := self.config.get("vision_config")) is None:
            return ()
        defaults = _VISION_DEFAULTS.get(str(self.config.get("model_type")), {})

        def size(key: str) -> int:
            return self.size(f"vt_{key}", 0, within=vision) or self.size(key, defaults.get(key, 0), within=vision)

        width, mlp, depth = size("hidden_size"), size("intermediate_size"), size("num_hidden_layers") or size("depth")
        block = 4 * width * (size("qkv_hidden_size") or width) + 2 * width * mlp
        return (Plain(depth * block + 4 * width * (4 * width + self.hidden)),)
