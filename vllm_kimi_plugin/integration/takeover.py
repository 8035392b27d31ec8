"""Give a layer our method or stock's."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.asking import around_creation, read_back, try_building
from vllm_kimi_plugin.integration.deployment import describe_deployment
from vllm_kimi_plugin.integration.describe import describe_layer
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.loading.exact_layers import ExactLayers, Settle, keep_kernel
from vllm_kimi_plugin.integration.loading.ledger import Ledger
from vllm_kimi_plugin.integration.loading.spot_check import SpotChecks
from vllm_kimi_plugin.integration.loading.watch import watch_experts, watch_linear
from vllm_kimi_plugin.integration.methods.build import Recorder, fp8_method, plugin_method, stock_method
from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.integration.patches.temporary import undoer
from vllm_kimi_plugin.integration.precision import PrecisionWarning
from vllm_kimi_plugin.integration.ranks import Ranks
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.integration.verified import refuse_fallback, times_that_hold, verified_kernel
from vllm_kimi_plugin.kernels.schedule import describe_switch
from vllm_kimi_plugin.selection.backend import Candidate, Selection, depends_on_stock, select_backend
from vllm_kimi_plugin.selection.downgrades import downgrade, what_auto_would_run
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.stock import REFUSES, stock_kernel
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel, is_same_library
from vllm_kimi_plugin.settings import TRITON_BACKENDS, Backend


class _Choice(NamedTuple):
    candidate: Candidate
    kernel: Any
    """None if it is vLLM's."""
    is_fallback: bool = False

    @property
    def is_ours(self) -> bool:
        return self.kernel is not None or self.candidate.backend != Backend.STOCK

    @property
    def is_untouched(self) -> bool:
        return not self.is_ours and not self.candidate.steered

    def method(
        self, layer: Layer, module: Any, recorder: Recorder, build_stock: Callable[[], Any], settle: Settle
    ) -> Any:
        if self.kernel is not None:
            return plugin_method(layer, module, self.kernel, recorder, settle)
        if self.candidate.backend == Backend.STOCK:
            return stock_method(layer, module, self.candidate, build_stock)
        return fp8_method(layer, module, self.candidate.kernel, recorder)[0]


def _refusal(choice: _Choice, layer: Layer, module: Any, build_stock: Callable[[], Any]) -> str | None:
    """Why vLLM would not build what was chosen."""
    build = partial(choice.method, layer, module, lambda _: lambda *_: None, build_stock, keep_kernel)
    trial = try_building(module, layer, build, choice.candidate.steered)
    # Asked for a kernel that it lacks, vLLM may take another.
    is_another = not choice.is_ours and not is_same_library(trial.kernel, choice.candidate.kernel)
    if trial.refusal or is_another:
        return trial.refusal or f"it built {trial.kernel} in its place"
    trial.release_log()
    return None


def _say_on_first_rank(level: int, cause: str, line: str) -> None:
    """Log one line for a cause, from the first rank of each pipeline stage."""
    parallel = get_current_vllm_config().parallel_config
    if parallel.rank % parallel.tensor_parallel_size == 0 and not parallel.data_parallel_rank_local:
        decisions.say_once(level, cause, line)


@dataclass
class Takeovers:
    """Chooses and builds the quantization methods of one model's layers in this worker."""

    model_config: Any
    deployment: Deployment
    is_loaded: bool
    """The first weights come through vLLM's loaders, where the checks see them."""
    ledger: Ledger
    exact_layers: ExactLayers
    spot_checks: SpotChecks = field(default_factory=SpotChecks)
    precision_warning: PrecisionWarning = field(default_factory=PrecisionWarning)
    _resolved: dict[tuple[object, ...], _Choice] = field(default_factory=dict)
    _verified: dict[tuple[Layer, str], Any] = field(default_factory=dict)
    _explained: set[Layer] = field(default_factory=set)

    def _with_kernel(
        self, layer: Layer, module: Any, selection: Selection, deployment: Deployment, ranks: Ranks
    ) -> _Choice:
        chosen, device = selection.chosen, Device.current
        kernel = device.stand_in(layer, chosen.backend, deployment)
        if kernel is not None or chosen.backend not in TRITON_BACKENDS:
            return _Choice(chosen, kernel)
        key = layer, chosen.backend
        if key not in self._verified:
            self._verified[key] = verified_kernel(layer, selection, deployment, module.params_dtype, ranks)
        if self._verified[key] is not None:
            return _Choice(chosen, self._verified[key], self._verified[key].layout.portable)
        reason = "the plugin's kernels failed their self-check"
        chosen = Candidate(Backend.STOCK, stock_kernel(layer, deployment), True, reason)
        return _Choice(chosen, device.stand_in(layer, Backend.STOCK, deployment), is_fallback=True)

    def _resolve(self, layer: Layer, module: Any, build_stock: Callable[[], Any]) -> _Choice:
        """The first candidate that every rank can build."""
        ranks = Ranks(layer.is_moe and module.moe_config.dp_size * module.moe_config.pcp_size > 1)
        # Nodes may differ in their profiles and libraries.
        deployment, stock, refused = ranks.first(self.deployment), None, dict[str, str]()
        if depends_on_stock(layer, deployment) and not deployment.settings.dry_run:
            stock = try_building(module, layer, build_stock)
            layer = replace(layer, stock=ranks.first(stock.kernel))
        notes: list[str] = []
        while True:
            selection = select_backend(layer, deployment, refused)
            choice = self._with_kernel(layer, module, selection, deployment, ranks)
            chosen = choice.candidate
            untimed = times_that_hold(deployment.profile, layer, self._verified.get((layer, chosen.backend)))
            if select_backend(layer, replace(deployment, profile=untimed), refused).chosen != selection.chosen:
                deployment = replace(deployment, profile=untimed)
                notes.append("the plugin's kernels cannot run as they were timed")
                continue
            if chosen.backend == Backend.STOCK and (choice.kernel is not None or not chosen.steered):
                break
            refusal = next(filter(None, ranks.gather(_refusal(choice, layer, module, build_stock)).values()), None)
            if refusal is None:
                break
            if selection.required:
                raise PluginError(f"{chosen.reason} cannot be met for the {layer.format} {layer.kind}: {refusal}")
            refuse_fallback(deployment, f"vLLM refused {chosen.name} for the {layer.format} {layer.kind}: {refusal}")
            refused[chosen.name] = refusal
        if stock and choice.is_untouched:
            stock.release_log()
        notes += (f"vLLM refused {name}: {refusal}" for name, refusal in refused.items())
        reason = "; ".join([chosen.reason, *notes])
        return _Choice(replace(chosen, reason=reason), choice.kernel, choice.is_fallback or bool(notes))

    def _choice(self, layer: Layer, module: Any, build_stock: Callable[[], Any]) -> _Choice:
        # vLLM's oracles also look at the router, and V4's first layers have another.
        # But EPLB moves all layers' experts through buffers that are shaped like the first layer's.
        may_differ = layer.is_moe and not module.moe_config.moe_parallel_config.enable_eplb
        routing = (module.moe_config.has_hash_routing, module.moe_config.routing_method) if may_differ else ()
        key = layer, *routing
        if key not in self._resolved:
            self._resolved[key] = self._resolve(layer, module, build_stock)
        return self._resolved[key]

    def _announce(self, choice: _Choice, layer: Layer, module: Any) -> None:
        chosen = choice.candidate
        kernel, reason = chosen.kernel, chosen.reason
        if choice.kernel is not None:
            reason += f"; {choice.kernel.description}"
            if chosen.backend == Backend.ADAPTIVE:
                reason += f"; {describe_switch(choice.kernel.exact_tokens)}"
        elif not self.deployment.settings.dry_run:
            with compat.or_step_aside():
                built = read_back(module)
                decisions.record_choice(layer.kind, layer.format, built.class_name)
                # For INT4, Humming learns of its activations only when it converts the weights.
                is_pending = chosen.steered and (kernel, built.kernel) == (VllmKernel.HUMMING_FP8, VllmKernel.HUMMING)
                kernel, reason = kernel if is_pending else built.kernel, f"{reason}; {built.class_name}"
        slow = downgrade(layer, self.deployment, kernel) if chosen.backend == Backend.STOCK else None
        decisions.announce(
            layer.kind, layer.format, chosen.backend, kernel, reason, fallback=choice.is_fallback or bool(slow),
            speedup=chosen.speedup, exact_tokens=choice.kernel and choice.kernel.exact_tokens,
        )  # fmt: skip
        if slow:
            refuse_fallback(self.deployment, slow[1])
            _say_on_first_rank(logging.WARNING, *slow)
        elif layer.user_kernel and layer not in self._explained and chosen.backend == Backend.STOCK:
            self._explained.add(layer)
            if line := what_auto_would_run(layer, self.deployment):
                _say_on_first_rank(logging.INFO, line, line)
        self.precision_warning.consider(layer, chosen, self.deployment)

    @contextmanager
    def _announcing(self, choice: _Choice, layer: Layer, module: Any = None) -> Iterator[None]:
        """Log that vLLM refused the layer in this block, or else, given the module, what it built."""
        try:
            yield
        except Exception:
            decisions.announce(layer.kind, layer.format, choice.candidate.backend, REFUSES, choice.candidate.reason)
            raise
        if module is not None:
            self._announce(choice, layer, module)

    def _equip(self, method: Any, choice: _Choice, layer: Layer, module: Any) -> Any:
        chosen = choice.candidate
        if layer.is_moe and layer.uncovered_feature:
            # vLLM may refuse the feature before it creates any weight. Experts have their kernel by now.
            module.quant_method = method
            self._announce(choice, layer, module)
        else:
            around_creation(method, partial(self._announcing, choice, layer, module))
        # AITER's MXFP4 kernel becomes stock's default once we switch AITER on.
        is_switched_on = chosen.kernel == VllmKernel.AITER and layer.source in ("kimi-k3", "deepseek-v4")
        is_steered = chosen.steered or is_switched_on
        is_changed = choice.is_ours or (is_steered and self.deployment.settings.backend != Backend.STOCK)
        if is_changed and isinstance(layer.scheme, Dialect):
            self._watch(method, choice, layer, module)
        return method

    def _watch(self, method: Any, choice: _Choice, layer: Layer, module: Any) -> None:
        """Have the layer's first load and its updates checked."""
        assert isinstance(layer.scheme, Dialect)
        name = module.layer_name if layer.is_moe else module.prefix
        steps: list[Callable[[], None]] = [partial(self.ledger.expect_again, name)]
        if self.deployment.settings.self_check and layer.is_moe:
            spot_check = self.spot_checks.enroll(module, layer, choice.kernel)
            steps.append(watch_experts(method, module, layer, spot_check, self.is_loaded))
        elif self.deployment.settings.self_check and choice.is_ours:
            steps.append(watch_linear(method, module, layer.scheme, self.is_loaded))
        # A kernel that the user named, or that vLLM chose for a feature that we lack, is vLLM's to update.
        if choice.is_untouched and (layer.uncovered_feature or layer.user_choice):
            return
        state.converted[module] = steps
        if choice.kernel is None and choice.candidate.steered and choice.candidate.kernel == VllmKernel.AITER:
            state.update_refusal = (
                f"AITER's kernel keeps the weights of {name} where an update cannot replace them. With "
                "--enable-sleep-mode or --weight-transfer-config, `auto` chooses another."
            )

    def build(self, layer: Layer, module: Any, build_stock: Callable[[], Any]) -> Any:
        """Return the chosen method for a layer, which is vLLM's own if the choice leaves the layer to vLLM."""
        undo, choice = undoer(module), None
        with compat.or_step_aside():
            choice = self._choice(layer, module, build_stock)
            if not choice.is_untouched:
                recorder = partial(self.ledger.expect, layer, choice.candidate.backend)
                settle = partial(self.exact_layers.kernel_for, layer, module)
                return self._equip(choice.method(layer, module, recorder, build_stock, settle), choice, layer, module)
        if choice is None or not compat.usable():
            undo()
            return build_stock()
        # Stock's own errors are no reason to step aside.
        with self._announcing(choice, layer):
            method = build_stock()
        return method and self._equip(method, choice, layer, module)


def _can_watch(load_format: str) -> bool:
    if load_format == "tensorizer":
        logger.warning(
            "vllm-kimi: the load checks cannot run with --load-format=tensorizer, which bypasses vLLM's weight loaders"
        )
    return load_format not in ("dummy", "tensorizer")


def _takeovers() -> Takeovers:
    config = get_current_vllm_config()
    if state.takeovers is None or state.takeovers.model_config is not config.model_config:
        deployment = describe_deployment(config, Device.current.gpu())
        is_loaded = deployment.settings.self_check and _can_watch(config.load_config.load_format)
        is_dummy = config.load_config.load_format == "dummy"
        exact_layers = ExactLayers(deployment.settings.self_check, is_dummy, config.model_config.enforce_eager)
        state.ledger = state.ledger or Ledger(deployment.settings.receipt)
        state.takeovers = Takeovers(config.model_config, deployment, is_loaded, state.ledger, exact_layers)
    return state.takeovers


def method_builder(quant_config: Any, module: Any, prefix: str, build_stock: Callable[[], Any]) -> Callable[[], Any]:
    """Return what builds this layer's method. Nothing has changed yet, so the plugin can still step aside."""
    if isinstance(module, RoutedExperts):
        scheme = quant_config.experts_scheme(module, prefix)
    else:
        scheme = quant_config.linear_scheme(module, prefix) if isinstance(module, LinearBase | ParallelLMHead) else None
    if scheme is None:
        return build_stock
    return partial(_takeovers().build, describe_layer(quant_config, module, prefix, scheme), module, build_stock)
