"""Where `auto` has a real choice and no measurement, race the candidates once, before the workers take memory."""

import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.hardware import NAMED_GPUS, Architecture, Gpu, usual_gpu
from vllm_kimi_plugin.integration.deployment import configured_deployment
from vllm_kimi_plugin.integration.describe import configured_layers
from vllm_kimi_plugin.integration.device import Device
from vllm_kimi_plugin.integration.measure import race_process
from vllm_kimi_plugin.integration.measure.race_process import Race
from vllm_kimi_plugin.integration.pending import Changes
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.backend import unmeasured_choice
from vllm_kimi_plugin.selection.memory import Sizer
from vllm_kimi_plugin.selection.request import AITER, Deployment, Layer
from vllm_kimi_plugin.settings import LOOPBACK, MEASURE, data_folder
from vllm_kimi_plugin.storage import locked
from vllm_kimi_plugin.tuning.attempts import Attempt, attempt_path, read_attempt, write_attempt
from vllm_kimi_plugin.tuning.profile import card_of, load_profile, mean_times, profile_path, record_race

_LOCK_SECONDS = 185
"""Longer than another server's measurement can take."""


def _can_race(layer: Layer) -> bool:
    """The lone layer's INT4 is weight-only, and vLLM has other kernels for INT4 with FP8 activations."""
    return isinstance(layer.scheme, Dialect) and (layer.format != "int4" or layer.scheme.weight_only)


def _races(layers: list[Layer], deployment: Deployment) -> list[Race]:
    choices = ((layer, unmeasured_choice(layer, deployment)) for layer in layers)
    precision = deployment.settings.precision
    races = (Race(layer.format, layer.shape, precision, tuple(map(str, names))) for layer, names in choices if names)
    return list(dict.fromkeys(races))


def _layers_of(race: Race) -> str:
    shape = race.shape
    if isinstance(shape, MoEShape):
        return f"{race.format} experts of {shape.local_experts} x {shape.hidden} x {shape.intermediate}"
    return f"{race.format} linear layers of {shape.outputs} x {shape.inputs}"


def _child_variables(config: Any, pending: Changes) -> dict[str, str | None]:
    # VLLM_DP_SIZE and its kin would have the lone layer wait for other ranks.
    variables: dict[str, str | None] = {name: None for name in os.environ if name.startswith("VLLM_DP_")}
    variables |= {**LOOPBACK, MEASURE: "off", AITER: str(int(envs.VLLM_ROCM_USE_AITER)), **pending.environment}
    if assigned := config.parallel_config.assigned_physical_gpu_ids:
        # vLLM refuses to start if ROCm's two variables differ.
        names = {current_platform.device_control_env_var, *({"HIP_VISIBLE_DEVICES"} & os.environ.keys())}
        variables |= dict.fromkeys(names, str(assigned[0]))
    return variables


class _FirstStart:
    """Finds the layers that lack a measurement, and races their kernels unless an earlier start failed to."""

    def __init__(self, config: Any, arch: Architecture, sizer: Sizer, pending: Changes) -> None:
        self.arch, self.name, self.folder = arch, Device.current.name(), data_folder()
        self.variables = _child_variables(config, pending)
        visible = {**os.environ, **self.variables}.get(current_platform.device_control_env_var) or ""
        self.place = f"{socket.gethostname()}:{visible.partition(',')[0] or 0}"
        # Counting this device's units would initialize it, so they are those of its name until a race has told.
        self.usual = NAMED_GPUS.get(str(card_of(self.name))) or usual_gpu(arch)
        self.deployment = configured_deployment(config, self.usual, pending)
        # No measurement applies to a layer with more experts than its model has.
        has_copies = config.parallel_config.eplb_config.num_redundant_experts
        layers = configured_layers(config, sizer)
        self.layers = [layer for layer in layers if _can_race(layer) and not (layer.is_moe and has_copies)]

    def unmeasured(self, units: int | None) -> list[Race]:
        gpu = Gpu(self.arch, units or self.usual.units)
        return _races(self.layers, replace(self.deployment, profile=load_profile(self.folder, gpu, self.name)))

    def _race(self, races: list[Race], path: Path) -> Attempt:
        logger.info(
            "vllm-kimi: measuring kernels on this GPU, once and for up to 3 minutes (%s=off skips it): %s",
            MEASURE, "; ".join(f"{', '.join(race.names)} for {_layers_of(race)}" for race in races),
        )  # fmt: skip
        outcome = race_process.race_apart(str(Device.current.racer), races, self.variables, path.with_suffix(".log"))
        for failure in outcome.left_out:
            logger.info("vllm-kimi: left out of the measurement: %s", failure)
        for noise in outcome.noisy:
            logger.warning(
                "vllm-kimi: %s. The rules decide for those layers, and the next start measures again.", noise
            )
        gpu = Gpu(self.arch, outcome.units or self.usual.units)
        for race, times in outcome.times.items():
            record_race(self.folder, gpu, self.name, (race.format, race.shape, race.precision), times)
            means = ", ".join(f"{name} {mean:.0f}" for name, mean in mean_times(times).items())
            logger.info("vllm-kimi: measured %s, in microseconds on average: %s", _layers_of(race), means)
        if outcome.times:
            logger.info("vllm-kimi: saved %s", profile_path(self.folder, gpu, device_name=self.name))
        return Attempt(outcome.units, outcome.failure, self.place if outcome.is_busy else None)

    def _attempt(self, path: Path) -> None:
        """With the lock, so what another server has just measured is there."""
        earlier = read_attempt(path)
        if not (races := self.unmeasured(earlier.units)):
            return
        retry = f"Delete {path} to try again, or run `vllm-kimi tune`"
        if earlier.failure and earlier.busy_gpu in (None, self.place):
            logger.info("vllm-kimi: not measuring, since an earlier start could not: %s. %s.", earlier.failure, retry)
            return
        # It stays if this server is killed, as by a health check that would then kill the next one too.
        write_attempt(path, Attempt(earlier.units, "the server was stopped while it measured"))
        try:
            attempt = self._race(races, path)
        except KeyboardInterrupt as interrupt:
            # vLLM turns a SIGTERM into one too, with a message.
            if not interrupt.args:
                write_attempt(path, earlier)
            raise
        except Exception as error:  # As in `measure_once`, but this one is remembered.
            attempt = Attempt(earlier.units, race_process.cause_of(error))
        write_attempt(path, attempt)
        if attempt.failure:
            logger.warning(
                "vllm-kimi: the measurement failed: %s. The rules decide what it left open. %s; %s has its output.",
                attempt.failure, retry, path.with_suffix(".log").name,
            )  # fmt: skip

    def run(self, is_on_ray: bool) -> None:
        if not (wanted := _races(self.layers, self.deployment)):
            return
        path = attempt_path(self.folder, card_of(self.name) or self.name, wanted)
        if not self.unmeasured(read_attempt(path).units):
            return
        if is_on_ray:
            logger.info("vllm-kimi: not measuring, since Ray has yet to assign the GPUs; `vllm-kimi tune` measures")
            return
        with locked(path, _LOCK_SECONDS, lambda _: logger.info("vllm-kimi: waiting for another server's measurement")):
            self._attempt(path)


def measure_once(config: Any, arch: Architecture, sizer: Sizer, pending: Changes) -> None:
    """Measure as the engine will run once `pending` is applied. The workers find the result in the profile."""
    try:
        parallel = config.parallel_config
        _FirstStart(config, arch, sizer, pending).run(parallel.use_ray or parallel.data_parallel_backend == "ray")
    except Exception as error:  # Nothing that goes wrong here is worth a server, or the plugin's stepping aside.
        logger.warning(
            "vllm-kimi: nothing is measured, and the rules decide: %s",
            race_process.cause_of(error), exc_info=not isinstance(error, PluginError),
        )  # fmt: skip
