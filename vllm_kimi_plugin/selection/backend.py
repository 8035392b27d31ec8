"""Choose a layer's backend. docs/selection.md lists the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import MXFP8
from vllm_kimi_plugin.hardware import GFX942
from vllm_kimi_plugin.selection.obstacles import obstacle, uncovered
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.stock import fp8_kernel, is_tuned, stock_kernel, switchable_kernel
from vllm_kimi_plugin.settings import AUTO, NVFP4_BACKEND, OWN_BACKENDS, STOCK_NVFP4_KERNELS, Backend

_TUNE = "`vllm-kimi tune` may find a faster one"


@dataclass(frozen=True)
class Candidate:
    backend: Backend
    kernel: str
    accepted: bool
    reason: str
    steered: bool = False
    """The backend is stock, with a kernel that it would not pick itself."""

    @property
    def name(self) -> str:
        """As profiles record it."""
        return self.kernel if self.backend == Backend.STOCK else self.backend


@dataclass(frozen=True)
class Selection:
    candidates: tuple[Candidate, ...]
    """In order of preference. The last is accepted."""
    required: bool = False
    """The user named the backend, so nothing may stand in for it."""

    @property
    def chosen(self) -> Candidate:
        return self.candidates[-1]


@dataclass(frozen=True)
class _Options:
    layer: Layer
    deployment: Deployment
    refused: Mapping[str, str]

    def ours(self, backend: Backend, reason: str, objection: str | None = None) -> Candidate:
        objection = obstacle(backend, self.layer, self.deployment) or objection or self.refused.get(backend)
        is_fp8 = backend == Backend.FP8_COMPUTE and self.deployment.gpu is not None
        kernel = fp8_kernel(self.layer, self.deployment) if is_fp8 else "plugin"
        return Candidate(backend, kernel, not objection, objection or reason)

    def stock(self, reason: str) -> Candidate:
        return Candidate(Backend.STOCK, stock_kernel(self.layer, self.deployment), True, reason)

    def switched(self, reason: str, objection: str | None = None) -> Iterator[Candidate]:
        if found := switchable_kernel(self.layer, self.deployment):
            objection = found[1] or objection or self.refused.get(found[0])
            yield Candidate(Backend.STOCK, found[0], not objection, objection or reason, steered=True)


def _too_large(deployment: Deployment) -> str | None:
    if deployment.expanded_bytes is None:
        return "the size of this model's expanded weights is not known"
    if 2 * deployment.expanded_bytes > deployment.memory_bytes:
        return f"its {deployment.expanded_bytes / 1e9:.1f} GB of weights are over half of the GPU's memory"
    return None


def _contenders(options: _Options, reason: str) -> list[Candidate]:
    converted = options.ours(Backend.FP8_COMPUTE, reason, _too_large(options.deployment))
    return [options.stock(reason), *options.switched(reason), converted, options.ours(Backend.W4A8, reason)]


def contenders(layer: Layer, deployment: Deployment, reason: str = "") -> list[Candidate]:
    """Everything that a measurement may choose, with stock's default first."""
    return _contenders(_Options(layer, deployment, {}), reason)


def _by_rule(options: _Options) -> Iterator[Candidate]:
    layer, deployment = options.layer, options.deployment
    if layer.user_choice or uncovered(layer, deployment):
        reason = options.ours(Backend.W4A8, "").reason
        yield from (options.ours(Backend.W4A8, ""), options.stock(reason))
        return
    assert deployment.gpu is not None
    arch = deployment.gpu.arch
    has_tuned_default = is_tuned(stock_kernel(layer, deployment), layer, arch)

    if not layer.scheme.four_bit:
        if not has_tuned_default:
            yield options.ours(Backend.FP8_COMPUTE, "vLLM would multiply these 8-bit weights in 16 bits")
        yield options.stock("the weights are 8-bit already")
        return

    if not has_tuned_default:
        # Only this plugin reaches FlyDSL on gfx942, so nobody vouches for it there.
        is_ours_alone = arch == GFX942 and layer.format == "int4"
        objection = "on gfx942 it needs --moe-backend=flydsl or a measurement" if is_ours_alone else None
        yield from options.switched(f"vLLM has this vendor kernel and leaves it off; {_TUNE}", objection)
        for backend in (Backend.W4A8, Backend.W4A16):
            yield options.ours(backend, f"vLLM has no tuned kernel for it on {arch.name}")
        yield options.stock("no backend of the plugin's may run it")
        return

    yield options.ours(Backend.W4A8, "", "it is not measured to be faster on this GPU")
    if layer.format == "nvfp4":
        cost = (
            f"FP8 weights fit: {(deployment.expanded_bytes or 0) / 1e9:.1f} GB on this GPU in all, the converted ones "
            f"1.8 times their 4-bit size and about 2.7% off; {NVFP4_BACKEND}=stock turns it off"
        )
        yield options.ours(Backend.FP8_COMPUTE, cost, _too_large(deployment))
    yield from options.switched(f"FP8 activations, which vLLM leaves off; {_TUNE}")
    yield options.stock(f"vLLM's own kernel; {_TUNE}")


def _automatic(options: _Options) -> Iterator[Candidate]:
    layer, deployment = options.layer, options.deployment
    ruled = list(_by_rule(options))
    is_open = layer.scheme.four_bit and not (layer.user_choice or uncovered(layer, deployment) or deployment.repeatable)
    if is_open and (ranking := deployment.profile.ranking(layer.format, layer.shape)):
        default = next(one for one in ruled if one.accepted)
        if default.name in ranking:
            measured = {one.name: one for one in _contenders(options, "measured fastest on this GPU")}
            yield from (measured[name] for name in ranking if name in measured)
        else:
            reason = f"{default.reason}; the measurement did not time {default.name}, so it decides nothing"
            ruled[ruled.index(default)] = replace(default, reason=reason)
    yield from ruled


def _named(options: _Options, variable: str, backend: str) -> Selection:
    layer, setting = options.layer, f"{variable}={backend}"
    if backend in OWN_BACKENDS:
        candidate = options.ours(Backend(backend), setting)
        if not candidate.accepted:
            raise PluginError(f"{setting} cannot be met for the {layer.format} {layer.kind}: {candidate.reason}.")
        return Selection((candidate,), required=True)
    if backend in STOCK_NVFP4_KERNELS and not layer.is_moe and not layer.user_choice:
        return Selection((Candidate(Backend.STOCK, backend, True, setting, steered=True),), required=True)
    return Selection((options.stock(setting),))


def _requested_flydsl(options: _Options) -> Candidate | None:
    """vLLM would refuse this request on gfx942."""
    layer, gpu = options.layer, options.deployment.gpu
    if layer.user_kernel not in ("flydsl", "aiter") or layer.format != "int4" or gpu is None or gpu.arch != GFX942:
        return None
    candidate = next(options.switched(str(layer.user_choice)), None)
    if candidate and not candidate.accepted:
        raise PluginError(f"{layer.user_choice} cannot be met for the int4 experts: {candidate.reason}.")
    return candidate


def _is_for_others(layer: Layer, request: str) -> bool:
    """The 4-bit backends say nothing about MXFP8, and no backend about wider weights in none of our formats."""
    if layer.scheme.four_bit or request not in OWN_BACKENDS:
        return False
    return not layer.scheme.has_format or (request != Backend.FP8_COMPUTE and layer.format == MXFP8.name)


def depends_on_stock(layer: Layer, deployment: Deployment) -> bool:
    """Whether it is worth asking vLLM what it would pick."""
    request = deployment.settings.request_for(layer.format)[1]
    is_automatic = request == AUTO or _is_for_others(layer, request)
    return is_automatic and not layer.user_choice and not uncovered(layer, deployment)


def select_backend(layer: Layer, deployment: Deployment, refused: Mapping[str, str] | None = None) -> Selection:
    """Raises if the user named a backend that cannot run the layer.

    `refused` has the candidates that vLLM would not build, by name, with the reasons.
    """
    options = _Options(layer, deployment, refused or {})
    variable, request = deployment.settings.request_for(layer.format)
    if request != AUTO and not _is_for_others(layer, request):
        return _named(options, variable, request)
    if flydsl := _requested_flydsl(options):
        return Selection((flydsl,), required=True)

    candidates: dict[str, Candidate] = {}
    for candidate in _automatic(options):
        candidates.pop(candidate.name, None)
        candidates[candidate.name] = candidate
        if candidate.accepted:
            break
    if request != AUTO:
        reason = f"{candidate.reason}; {variable}={request} is for 4-bit layers"
        candidates[candidate.name] = replace(candidate, reason=reason)
    return Selection(tuple(candidates.values()))
