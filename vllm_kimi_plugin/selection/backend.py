"""Choose a layer's backend."""

from dataclasses import dataclass

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered
from vllm_kimi_plugin.hardware import GFX950, Gpu
from vllm_kimi_plugin.kernels.operand import MAX_COLUMNS
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import BACKEND, STOCK_NVFP4_KERNELS


@dataclass(frozen=True)
class Candidate:
    backend: str
    accepted: bool
    reason: str


@dataclass(frozen=True)
class Selection:
    candidates: tuple[Candidate, ...]
    """In order of preference. The last is accepted."""
    required: bool = False
    """The user named the backend, so nothing may stand in for it."""
    stock_kernel: str | None = None
    """A value of `--linear-backend` that a setting of ours stands for."""

    @property
    def chosen(self) -> Candidate:
        return self.candidates[-1]


def _obstacle(layer: Layer, gpu: Gpu | None) -> str | None:
    """Why no backend of ours can run this layer."""
    if layer.user_choice:
        return f"{layer.user_choice} chooses vLLM's kernel"
    if gpu is None:
        return "this device is not an sm90, gfx942 or gfx950 GPU"
    if isinstance(layer.scheme, Uncovered):
        return layer.scheme.reason
    if layer.uncovered_feature:
        return f"the kernels do not cover {layer.uncovered_feature}"
    shape, group_size = layer.shape, layer.scheme.format.group_size
    for width in (shape.hidden, shape.intermediate) if isinstance(shape, MoEShape) else (shape.inputs,):
        if width % group_size:
            return f"a width of {width} on this rank cuts through scale groups of {group_size}"
        if width > MAX_COLUMNS:
            return f"a width of {width} on this rank is over the kernels' limit of {MAX_COLUMNS}"
    return None


def _precision_obstacle(backend: str, dialect: Dialect, deployment: Deployment) -> str | None:
    if deployment.strict_precision and not (backend == "w4a16" and dialect.weight_only):
        return "VLLM_STRICT_QUANT_SCHEME=1 forbids changing the checkpoint's precision"
    return None


def _vendor_kernel(layer: Layer, gpu: Gpu, aiter_installed: bool) -> str | None:
    """A tuned kernel that vLLM can reach for the checkpoint's own weights."""
    if not gpu.arch.is_amd:
        return "its own Hopper kernels"
    if gpu.arch == GFX950 and aiter_installed:
        if layer.is_moe and layer.format == "int4":
            return "AITER's FlyDSL kernel (--moe-backend flydsl)"
        if not layer.is_moe and layer.format == "mxfp4":
            return "AITER's MXFP4 kernel"
    return None


def _stock(reason: str, *rejected: Candidate, kernel: str | None = None) -> Selection:
    return Selection((*rejected, Candidate("stock", True, reason)), stock_kernel=kernel)


def _select_named(layer: Layer, deployment: Deployment, variable: str, backend: str) -> Selection:
    setting = f"{variable}={backend}"
    if backend == "stock":
        return _stock(setting)
    if backend in STOCK_NVFP4_KERNELS:
        return _stock(layer.user_choice or setting, kernel=None if layer.is_moe or layer.user_choice else backend)
    obstacle = _obstacle(layer, deployment.gpu)
    if isinstance(layer.scheme, Dialect):
        obstacle = obstacle or _precision_obstacle(backend, layer.scheme, deployment)
    if backend == "fp8-compute":
        obstacle = "this version of the plugin does not have that backend"
    if obstacle:
        raise PluginError(f"{setting} cannot be met for the {layer.format} {layer.kind}: {obstacle}.")
    return Selection((Candidate(backend, True, setting),), required=True)


def select_backend(layer: Layer, deployment: Deployment) -> Selection:
    """Raises if the user named a backend that cannot run the layer."""
    if isinstance(layer.scheme, Uncovered) and not layer.scheme.four_bit:
        return _stock(layer.scheme.reason)
    variable, request = deployment.settings.request_for(layer.format)
    if request != "auto":
        return _select_named(layer, deployment, variable, request)

    gpu = deployment.gpu
    if obstacle := _obstacle(layer, gpu):
        return _stock(obstacle, Candidate("w4a8", False, obstacle))
    assert gpu is not None
    assert isinstance(layer.scheme, Dialect)
    if vendor_kernel := _vendor_kernel(layer, gpu, deployment.aiter_installed):
        unmeasured = Candidate("w4a8", False, "it is not measured to be faster on this GPU")
        return _stock(f"vLLM has {vendor_kernel}; {BACKEND} selects the plugin's", unmeasured)

    rejected: list[Candidate] = []
    for backend in ("w4a8", "w4a16"):
        if obstacle := _precision_obstacle(backend, layer.scheme, deployment):
            rejected.append(Candidate(backend, False, obstacle))
        else:
            reason = f"vLLM has no tuned kernel for it on {gpu.arch.name}"
            return Selection((*rejected, Candidate(backend, True, reason)))
    return _stock(rejected[0].reason, *rejected)
