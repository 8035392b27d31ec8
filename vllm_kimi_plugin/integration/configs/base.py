"""What every config shares. These modules are imported while vLLM may still be importing its layers."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from vllm_kimi_plugin.errors import StockRefusalError
from vllm_kimi_plugin.formats.dialects import gptq
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme
from vllm_kimi_plugin.formats.dialects.lookup import one_scheme
from vllm_kimi_plugin.integration.patches import compat, probes
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.settings import dry_run_requested


class Takeover:
    """Goes before a stock config among the bases."""

    feature: Feature
    packed_modules_mapping: dict[str, list[str]]

    def linear_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the scheme of a linear layer or a language model's head. None leaves it to stock without a word."""
        if not is_head(layer):
            return self.projection_scheme(layer, prefix)
        # A tied head is given the embedding's weight.
        if getattr(_model_config().hf_text_config, "tie_word_embeddings", False):
            return None
        # vLLM sets this only once the head has its method.
        vars(layer).setdefault("params_dtype", torch.get_default_dtype())
        return self.head_scheme(layer, prefix)

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return None

    def head_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the scheme of the model's head. Only configs whose stock method quantizes a head override this."""
        return None

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return None

    def fused_scheme(self, prefix: str, scheme_of: Callable[[str], Scheme | None]) -> Scheme | None:
        """vLLM says whether the parts agree, since one may be absent. Its error names none of them."""
        try:
            return scheme_of(prefix)
        except ValueError:
            parent, _, name = prefix.rpartition(".")
            parts = [f"{parent}.{part}" for part in self.packed_modules_mapping.get(name, ())]
            one_scheme({part: scheme_of(part) for part in parts} or {prefix: None})
            raise

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        # Only in float32 can a dry run tell a fault from rounding.
        stock: list[torch.dtype] = super().get_supported_act_dtypes()  # type: ignore[misc]
        return [*stock, torch.float32] if dry_run_requested() else stock

    def build_stock(self, layer: Any, prefix: str) -> Any:
        """Return the method that vLLM would build for a layer without the plugin."""
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """Return the method that the selector chooses for a layer, or vLLM's own if the plugin has stepped aside."""
        build: Callable[[], Any] = partial(self.build_stock, layer, prefix)
        if compat.usable():
            with compat.or_step_aside():
                probes.probe_layers()
                if not probes.gap(self.feature):
                    from vllm_kimi_plugin.integration.takeover import method_builder

                    build = method_builder(self, layer, prefix, build)
        return build()


class QweightTakeover(Takeover):
    """For GPTQ's kin, whose overrides name the checkpoint's modules. vLLM matches them only against its fused ones."""

    source: str
    quantization: Callable[[], Mapping[str, Any]]
    """Returns the quantization config, with what vLLM has added to it."""
    last_schemes: Mapping[str, set[Scheme | None]] = {}
    """The schemes of the modules in the layer that is being built, under its prefix."""
    _telling_experts: list[int] | None = None

    def _common_scheme(self, prefix: str, modules: Iterable[str]) -> Scheme | None:
        config = self.quantization()
        parts = {name: gptq.scheme_of(self.source, config, [name, prefix]) for name in modules}
        self.last_schemes = {prefix: set(parts.values())}
        return one_scheme(parts)

    def projection_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the scheme that the parts of a fused layer share, or None to leave the layer to vLLM."""
        # These models' loaders cut a fused tensor themselves, and would take a transposed one the wrong way.
        if model_type().startswith(("falcon", "RefinedWeb", "step3")) or _model_config().using_transformers_backend():
            return None
        name = prefix.rpartition(".")[2]
        parts = self.packed_modules_mapping.get(name, [name])
        return self._common_scheme(prefix, (prefix.removesuffix(name) + part for part in parts))

    def head_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the scheme of the model's output layer."""
        return self._common_scheme(prefix, [prefix])

    def experts_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Return the scheme that a layer's experts share. Only those experts that could differ are looked at."""
        self._telling_experts = self._telling_experts or gptq.telling_experts(self.quantization())
        experts = [one for one in self._telling_experts if one < layer.global_num_experts]
        return self._common_scheme(prefix, (name for one in experts for name in expert_modules(layer, prefix, one)))


class RefusingLater(QweightTakeover):
    """Goes before a stock config that refuses, as it is read, a checkpoint which the plugin's kernels can run.

    vLLM reads a config that it accepts. It sees the real one as soon as a layer would get its kernel. Such a layer is
    also refused if it has overrides that vLLM does not see, since zero points would then be dropped without an error.
    """

    stored: dict[str, Any]
    stock_overrides: Callable[[Any, str, Any], dict[str, Any]]
    """From a layer, its prefix and its method to the settings that vLLM has used in place of the config's."""
    acceptable: Any
    """From a config to the fields that make vLLM accept it."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Let vLLM read a config that it accepts, and keep the real one."""
        instance = super().from_config(config | cls.acceptable(config))  # type: ignore[misc]
        instance.stored = config
        return instance

    def build_stock(self, layer: Any, prefix: str) -> Any:
        """Return vLLM's method for a layer, or raise if vLLM refuses the real config or would misread the layer."""
        method = super().build_stock(layer, prefix)
        if method is not None and not type(method).__name__.startswith("Unquantized"):
            super().from_config(self.stored)  # type: ignore[misc]
            ours = self.last_schemes.get(prefix)
            theirs = ours and gptq.classify(self.source, self.stored | self.stock_overrides(layer, prefix, method))
            if ours and all(isinstance(scheme, Dialect) for scheme in ours) and ours != {theirs}:
                raise StockRefusalError(f"vLLM would ignore the config's overrides for {prefix}, and misread it")
        return method


def expert_modules(layer: Any, prefix: str, expert: int = 0) -> list[str]:
    """Return the checkpoint's names for the matrices of one expert."""
    projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    return [f"{prefix}.{expert}.{name}" for name in projections if name]


def _model_config() -> Any:
    from vllm.config import get_current_vllm_config

    return get_current_vllm_config().model_config


def model_type() -> str:
    return str(_model_config().hf_config.model_type)


def is_head(layer: Any) -> bool:
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    return isinstance(layer, ParallelLMHead)
