"""What the selector is told."""

from dataclasses import dataclass

from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered
from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.settings import Settings


@dataclass(frozen=True)
class Layer:
    scheme: Dialect | Uncovered
    shape: MoEShape | LinearShape
    uncovered_feature: str | None = None
    """Something it uses that only stock has, such as "LoRA"."""
    user_choice: str | None = None
    """An option of vLLM's with which the user chose its kernel, such as "--moe-backend=marlin"."""

    @property
    def is_moe(self) -> bool:
        return isinstance(self.shape, MoEShape)

    @property
    def kind(self) -> str:
        return "MoE experts" if self.is_moe else "linear layers"

    @property
    def format(self) -> str:
        return self.scheme.format.name if isinstance(self.scheme, Dialect) else self.scheme.format


@dataclass(frozen=True)
class Deployment:
    gpu: Gpu | None
    """None if it is none of ours."""
    settings: Settings
    aiter_installed: bool = False
    strict_precision: bool = False
    """VLLM_STRICT_QUANT_SCHEME"""
