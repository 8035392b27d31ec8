"""Choose a layer's backend. docs/dev/selection.md lists the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import MXFP8
from vllm_kimi_plugin.hardware import GFX942
from vllm_kimi_plugin.selection.measured import measurements, verdicts
from vllm_kimi_plugin.selection.obstacles import obstacle, uncovered
from vllm_kimi_plugin.selection.precision import adds_rounding
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.stock import UNKNOWN, fp8_kernel, is_tuned, stock_kernel, switchable_kernel
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel
from vllm_kimi_plugin.settings import AUTO, NVFP4_BACKEND, OWN_BACKENDS, PRECISION, STOCK_NVFP4_KERNELS, Backend
from vllm_kimi_plugin.tuning.profile import Times, mean_times

_TUNE = "`vllm-kimi tune` may find a faster one"


@dataclass(frozen=True)
class Candidate:
    backend: Backend
    kernel: str
    accepted: bool
    reason: str
    steered: bool = False
    """The backend is stock, with a kernel that it would not pick itself."""
    speedup: float | None = None
    """Over stock's own kernel, if a measurement decided and timed both."""
    lowers_precision: bool = False
    """`auto` chose it, and it rounds more than the checkpoint asks for."""

    @property
    def name(self) -> str:
        """Return the name under which profiles record the candidate."""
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
    is_automatic: bool = True

    def too_coarse(self, name: str) -> str | None:
        is_exact = self.is_automatic and self.deployment.is_exact
        is_ruled_out = is_exact and adds_rounding(name, self.layer, self.deployment)
        return f"{PRECISION}=exact rules out its rounding" if is_ruled_out else None

    def ours(self, backend: Backend, reason: str, objection: str | None = None) -> Candidate:
        objection = obstacle(backend, self.layer, self.deployment) or self.too_coarse(backend) or objection
        objection = objection or self.refused.get(backend)
        is_fp8 = backend == Backend.FP8_COMPUTE and self.deployment.gpu is not None
        kernel = fp8_kernel(self.layer, self.deployment) if is_fp8 else "plugin"
        return Candidate(backend, kernel, not objection, objection or reason)

    def stock(self, reason: str) -> Candidate:
        return Candidate(Backend.STOCK, stock_kernel(self.layer, self.deployment), True, reason)

    def switched(self, reason: str, objection: str | None = None) -> Iterator[Candidate]:
        if found := switchable_kernel(self.layer, self.deployment):
            if dispatch := self.layer.padded_dispatch:
                # vLLM pairs it with the dispatch only once the weights are loaded, too late for another choice.
                objection = f"it is not known to take --all2all-backend={dispatch}"
            objection = found[1] or self.too_coarse(found[0]) or objection or self.refused.get(found[0])
            yield Candidate(Backend.STOCK, found[0], not objection, objection or reason, steered=True)


def _too_large(deployment: Deployment) -> str | None:
    if deployment.expanded_bytes is None:
        return "the size of this model's expanded weights is not known"
    if 2 * deployment.expanded_bytes > deployment.memory_bytes:
        return f"its {deployment.expanded_bytes / 1e9:.1f} GB of weights are over half of the GPU's memory"
    return None


def _own_kernels(deployment: Deployment) -> Backend:
    return Backend.W4A16 if deployment.is_exact else Backend.ADAPTIVE


def _contenders(options: _Options, reason: str) -> list[Candidate]:
    stock, converted = options.stock(reason), options.ours(Backend.FP8_COMPUTE, reason, _too_large(options.deployment))
    if objection := options.too_coarse(stock.name):
        stock = replace(stock, accepted=False, reason=objection)
    return [stock, *options.switched(reason), converted, options.ours(_own_kernels(options.deployment), reason)]


def contenders(layer: Layer, deployment: Deployment, reason: str = "") -> list[Candidate]:
    """Everything that a measurement may choose, with stock's default first."""
    return _contenders(_Options(layer, deployment, {}), reason)


def _by_rule(options: _Options) -> Iterator[Candidate]:
    layer, deployment = options.layer, options.deployment
    if layer.user_choice or uncovered(layer, deployment):
        reason = options.ours(Backend.ADAPTIVE, "").reason
        yield from (options.ours(Backend.ADAPTIVE, ""), options.stock(reason))
        return
    assert deployment.gpu is not None
    arch = deployment.gpu.arch
    has_tuned_default = is_tuned(stock_kernel(layer, deployment), layer, arch)

    if not layer.scheme.four_bit:
        if not has_tuned_default:
            yield options.ours(Backend.FP8_COMPUTE, "vLLM would multiply these 8-bit weights in 16 bits")
        yield options.stock("the weights are 8-bit already")
        return

    if has_tuned_default and options.too_coarse(stock := stock_kernel(layer, deployment)):
        yield options.ours(Backend.W4A16, f"{PRECISION}=exact rules out the rounding of {stock}")
        yield options.stock("no backend of the plugin's may run it")
        return

    if not has_tuned_default:
        # Only this plugin reaches FlyDSL on gfx942, so nobody vouches for it there.
        is_ours_alone = arch == GFX942 and layer.format == "int4"
        objection = "on gfx942 it runs only if a first start times it as the faster" if is_ours_alone else None
        yield from options.switched(f"vLLM has this vendor kernel and leaves it off; {_TUNE}", objection)
        for backend in (Backend.ADAPTIVE, Backend.W4A16):
            yield options.ours(backend, f"vLLM has no tuned kernel for it on {arch.name}")
        yield options.stock("no backend of the plugin's may run it")
        return

    yield options.ours(_own_kernels(deployment), "", "it is not measured to be faster on this GPU")
    if layer.format == "nvfp4":
        cost = (
            f"FP8 weights fit: {(deployment.expanded_bytes or 0) / 1e9:.1f} GB on this GPU in all, the converted ones "
            f"1.8 times their 4-bit size and about 2.7% off; {NVFP4_BACKEND}=stock turns it off"
        )
        yield options.ours(Backend.FP8_COMPUTE, cost, _too_large(deployment))
    yield from options.switched(f"FP8 activations, which vLLM leaves off; {_TUNE}")
    yield options.stock(f"vLLM's own kernel; {_TUNE}")


def _is_open(layer: Layer, deployment: Deployment) -> bool:
    """Whether a measurement may decide. None is of tokens that come batched by expert."""
    is_settled = layer.user_choice or uncovered(layer, deployment) or deployment.repeatable or layer.is_batched
    return layer.scheme.four_bit and not is_settled and not layer.has_wide_groups


def _deciding_times(layer: Layer, deployment: Deployment, default: str) -> Times:
    """Of those that timed the rules' choice, the first that timed our kernels too, else the first."""
    found = (times for times in measurements(layer, deployment) if default in mean_times(times))
    return min(found, key=lambda times: _own_kernels(deployment) not in mean_times(times), default={})


def _by_measurement(options: _Options, times: Times) -> Iterator[Candidate]:
    candidates, means = _contenders(options, ""), mean_times(times)
    stock_time = means.get(candidates[0].name)
    yield from (one for one in candidates if not one.accepted and one.name in means)
    allowed = {one.name: one for one in candidates if one.accepted}
    for name, accepted, reason in verdicts(times, allowed, options.layer, options.deployment):
        yield replace(allowed[name], accepted=accepted, reason=reason, speedup=stock_time and stock_time / means[name])


def _automatic(options: _Options) -> Iterator[Candidate]:
    layer, deployment = options.layer, options.deployment
    ruled = list(_by_rule(options))
    if _is_open(layer, deployment) and measurements(layer, deployment):
        default = next(one for one in ruled if one.accepted)
        if times := _deciding_times(layer, deployment, default.name):
            yield from _by_measurement(options, times)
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
    is_asked = layer.user_kernel in (VllmKernel.FLYDSL, VllmKernel.AITER) and layer.format == "int4"
    if not is_asked or gpu is None or gpu.arch != GFX942:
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


def unmeasured_choice(layer: Layer, deployment: Deployment) -> list[str]:
    """Return the contenders that a first start should race, with the rules' choice first, or none if all is known."""
    if deployment.settings.request_for(layer.format)[1] != AUTO or not _is_open(layer, deployment):
        return []
    assert deployment.gpu is not None
    options, arch = _Options(layer, deployment, {}), deployment.gpu.arch
    default = next(one.name for one in _by_rule(options) if one.accepted)
    names = [one.name for one in _contenders(options, "") if one.accepted and one.name != UNKNOWN]
    # Emulation stands no chance, but vLLM's generic Triton kernel does.
    names = [name for name in names if name in (*OWN_BACKENDS, VllmKernel.TRITON) or is_tuned(name, layer, arch)]
    ours, timed = _own_kernels(deployment), mean_times(_deciding_times(layer, deployment, default))
    if len(names) < 2 or not {default, ours} <= set(names) or ours in timed:
        return []
    return sorted(names, key=lambda name: name != default)


def depends_on_stock(layer: Layer, deployment: Deployment) -> bool:
    """Return whether it is worth asking vLLM what it would pick."""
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
        return _named(replace(options, is_automatic=False), variable, request)
    if flydsl := _requested_flydsl(options):
        return Selection((flydsl,), required=True)

    candidates: dict[str, Candidate] = {}
    for candidate in _automatic(options):
        candidates.pop(candidate.name, None)
        candidates[candidate.name] = candidate
        if candidate.accepted:
            break
    reason = candidate.reason + (f"; {variable}={request} is for 4-bit layers" if request != AUTO else "")
    is_ours_to_say = not (layer.user_choice or uncovered(layer, deployment))
    lowers = is_ours_to_say and adds_rounding(candidate.name, layer, deployment)
    candidates[candidate.name] = replace(candidate, reason=reason, lowers_precision=lowers)
    return Selection(tuple(candidates.values()))
