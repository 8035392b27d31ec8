"""What the selector is told."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Scheme
from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape
from vllm_kimi_plugin.models.parts import Experts, Matrix, Parallelism
from vllm_kimi_plugin.selection.features import Gaps
from vllm_kimi_plugin.settings import EXACT, Settings
from vllm_kimi_plugin.tuning.profile import Profile

AITER = "VLLM_ROCM_USE_AITER"
SWITCHES = (AITER, f"{AITER}_MOE", f"{AITER}_LINEAR", "VLLM_STRICT_QUANT_SCHEME", "VLLM_BATCH_INVARIANT")
"""The variables of vLLM's that a deployment depends on."""
PREFILL, DECODE = "prefill", "decode"


@dataclass(frozen=True)
class Layer:
    """Describes one quantized layer to the selector, as one rank has it."""

    scheme: Scheme
    shape: Shape
    uncovered_feature: str | None = None
    """Something it uses that only stock has, such as "LoRA"."""
    user_choice: str | None = None
    """An option of vLLM's with which the user chose how it runs, such as "--moe-backend=marlin"."""
    user_kernel: str | None = None
    """The value of that option, if it names a kernel."""
    stock: str | None = None
    """The kernel that vLLM picked when it was asked. Without a GPU it cannot be, and the kernel is predicted."""
    padded_dispatch: str | None = None
    """The all-to-all backend, if it hands the experts padded buffers."""
    way_out: str | None = None
    """What the user can do about `uncovered_feature`."""

    def __post_init__(self) -> None:
        if isinstance(self.scheme, Dialect):
            object.__setattr__(self, "scheme", self.scheme.for_widths(*self.shape.widths))

    @property
    def is_batched(self) -> bool:
        return self.padded_dispatch == "deepep_low_latency"

    @property
    def is_moe(self) -> bool:
        return isinstance(self.shape, MoEShape)

    @property
    def has_situ(self) -> bool:
        return isinstance(self.shape, MoEShape) and self.shape.activation.beta is not None

    @property
    def has_wide_groups(self) -> bool:
        """Wider than the format's own, on which `tune` and a first start time vLLM's kernels."""
        return isinstance(self.scheme, Dialect) and self.scheme.scale_repeats > 1

    @property
    def kind(self) -> str:
        return "MoE experts" if self.is_moe else "linear layers"

    @property
    def format(self) -> str:
        return self.scheme.name

    @property
    def source(self) -> str | None:
        return self.scheme.source


def layers_of(parts: Iterable[Matrix | Experts], parallelism: Parallelism) -> list[Layer]:
    """Return each distinct quantized layer among a model's parts, as one rank has it. Experts come first."""
    layers = dict.fromkeys(Layer(part.scheme, part.shape(parallelism)) for part in parts if part.scheme)
    return sorted(layers, key=lambda layer: not layer.is_moe)


@dataclass(frozen=True)
class Deployment:
    """Holds what the selector knows beyond the layer: the GPU, the libraries, the settings and the measurements."""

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
    fused_allreduce: bool = False
    """vLLM's `fuse_allreduce_rms` pass is on."""
    stored_bytes: int = 0
    """As `expanded_bytes`, with the weights as the checkpoint has them."""
    memory_share: float | None = None
    """`--gpu-memory-utilization`, if it is not the default."""
    phase: str | None = None
    """PREFILL or DECODE, for a server that leaves the other to another."""
    captures_routes: bool = False
    """`--enable-return-routed-experts`"""
    takes_updates: bool = False
    """`--weight-transfer-config` or `--enable-sleep-mode`"""
    gaps: Gaps = field(default_factory=dict, compare=False)

    @classmethod
    def of(
        cls, gpu: Gpu | None, settings: Settings, has_aiter: bool, switches: Mapping[str, bool], **facts: Any
    ) -> "Deployment":
        """Return the deployment that these switches make. Those of SWITCHES that are left out have vLLM's defaults."""
        strict = switches.get("VLLM_STRICT_QUANT_SCHEME", False)
        repeatable = switches.get("VLLM_BATCH_INVARIANT", False)
        deployment = cls(gpu, settings, has_aiter, strict_precision=strict, repeatable=repeatable, **facts)
        return deployment.with_aiter(has_aiter, switches)

    def with_aiter(self, is_installed: bool, switches: Mapping[str, bool]) -> "Deployment":
        """Return the deployment with AITER's experts and linear layers on or off, as these variables have them."""
        is_on = is_installed and switches.get(AITER, False)
        moe, linear = (is_on and switches.get(f"{AITER}_{kind}", True) for kind in ("MOE", "LINEAR"))
        return replace(self, aiter_moe=moe, aiter_linear=linear)

    @property
    def is_exact(self) -> bool:
        return self.settings.precision == EXACT

    def exact_tokens(self, layer: Layer) -> int | None:
        """Return the largest batch that `adaptive` reads exactly, or None if batch invariance keeps it exact."""
        return None if self.repeatable else self.profile.exact_tokens(layer.format, layer.shape)

    def aiter_for(self, layer: Layer) -> bool:
        return self.aiter_moe if layer.is_moe else self.aiter_linear
