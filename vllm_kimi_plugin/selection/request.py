"""What the selector is told."""

from dataclasses import dataclass, field

from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape
from vllm_kimi_plugin.settings import Settings
from vllm_kimi_plugin.tuning.profile import Profile


@dataclass(frozen=True)
class Layer:
    scheme: Scheme
    shape: Shape
    uncovered_feature: str | None = None
    """Something it uses that only stock has, such as "LoRA"."""
    user_choice: str | None = None
    """An option of vLLM's with which the user chose how it runs, such as "--moe-backend=marlin"."""
    user_kernel: str | None = None
    """The value of that option, if it names a kernel."""

    @property
    def is_moe(self) -> bool:
        return isinstance(self.shape, MoEShape)

    @property
    def kind(self) -> str:
        return "MoE experts" if self.is_moe else "linear layers"

    @property
    def format(self) -> str:
        return self.scheme.name

    @property
    def source(self) -> str | None:
        return self.scheme.source


@dataclass(frozen=True)
class Deployment:
    gpu: Gpu | None
    """None if it is none of ours."""
    settings: Settings
    aiter_installed: bool = False
    aiter_moe: bool = False
    aiter_linear: bool = False
    """Installed, and switched on by the user or by us."""
    deep_gemm: bool = True
    strict_precision: bool = False
    """VLLM_STRICT_QUANT_SCHEME"""
    repeatable: bool = False
    """VLLM_BATCH_INVARIANT"""
    bfloat16: bool = True
    memory_bytes: int = 0
    expanded_bytes: int | None = None
    """The weights on the fullest GPU if `fp8-compute` converted them. None for a model that we cannot size."""
    profile: Profile = field(default_factory=Profile, compare=False)

    def aiter_for(self, layer: Layer) -> bool:
        return self.aiter_moe if layer.is_moe else self.aiter_linear
