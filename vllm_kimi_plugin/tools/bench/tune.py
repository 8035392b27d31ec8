"""Tune each layer of a model on this GPU, and save the measurements in the user's profile."""

from dataclasses import replace
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.selection.backend import select_backend
from vllm_kimi_plugin.selection.obstacles import obstacle
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.selection.stock import REFUSES
from vllm_kimi_plugin.settings import FP8, Backend, data_folder
from vllm_kimi_plugin.tools.bench.peers import open_peers
from vllm_kimi_plugin.tools.bench.tile_search import Tuner
from vllm_kimi_plugin.tools.configs import find_config, read_config
from vllm_kimi_plugin.tools.planner.machine import choose_fit, find_machine, make_planner
from vllm_kimi_plugin.tools.profiles import record_measurement
from vllm_kimi_plugin.tools.progress import progress
from vllm_kimi_plugin.tuning.profile import Profile, profile_path, user_profile, variant_for
from vllm_kimi_plugin.tuning.timing import clock as timing
from vllm_kimi_plugin.tuning.timing.problem import Problem


def _result(layer: Layer, peers: list[str], profile: Profile, default: str) -> dict[str, Any]:
    """A peer that lacks a time at any token count is out of the ranking. `auto` follows none that lacks its default."""
    ranking, measurements = profile.ranking(layer.format, layer.shape), profile.layers[layer.format, layer.shape]
    timed = [name for name in peers if all(name in one.microseconds for one in measurements.values())]
    # vLLM may have another kernel for wide groups, which would not build for the layer that is timed.
    excused = (REFUSES, default) if layer.has_wide_groups else (REFUSES,)
    return {
        "kind": layer.kind,
        "format": layer.format,
        "shape": layer.shape,
        "ranking": ranking,
        "fp8_from_tokens": profile.exact_tokens(layer.format, layer.shape) + 1,
        "untimed": [name for name in peers if name not in (*timed, *excused)],
        "default": default,
        "decides": default in ranking and not layer.has_wide_groups,
    }


def tune(model: str, gpus: int | None, tensor: int | None, expert: bool, source: str, again: bool) -> dict[str, Any]:
    """Measure the token buckets that the profile lacks, or with `again` all, beside the peers from `source`."""
    config, clock, machine = read_config(find_config(model)), timing.Clock(), find_machine(None)
    planner, folder = make_planner(config, machine, backend="auto"), data_folder()
    # It tunes both readers, whatever precision this shell serves with.
    planner.deployment = replace(planner.deployment, settings=replace(planner.deployment.settings, precision=FP8))
    parallelism = choose_fit(planner, machine, gpus, tensor, expert).parallelism
    layers = [
        plan.layer
        for plan in planner.layers(parallelism)
        if not obstacle(Backend.ADAPTIVE, plan.layer, planner.deployment)
    ]
    if not layers:
        raise PluginError("this model has no layer that the plugin's kernels can run")

    profile, results = user_profile(folder, clock.gpu, clock.name), []
    unmeasured = replace(planner.deployed(parallelism), profile=Profile())
    defaults = {(layer.format, layer.shape): select_backend(layer, unmeasured).chosen.name for layer in layers}
    with open_peers(source, clock.device, all_kernels=False, defaults=defaults) as peers_of:
        for layer in layers:
            done = profile.measurements_of((layer.format, layer.shape), variant_for(clock.gpu))
            problem = Problem(KERNEL_FORMATS[layer.format], layer.shape, clock.device)
            tuner = Tuner(clock, problem, peers_of(problem))
            waiting = [tokens for tokens in TOKEN_BUCKETS if again or tokens not in done]
            for tokens in progress(waiting, f"{layer.format} {layer.kind}"):
                half = done.get(tokens // 2)
                done[tokens] = tuner.measure(tokens, *((half.config, half.exact_config) if half else (None, None)))
                record_measurement(folder, clock.gpu, layer.format, layer.shape, tokens, done[tokens], clock.name)
            peers = [peer.name for peer in tuner.peers]
            results.append(_result(layer, peers, profile, defaults[layer.format, layer.shape]))

    path = profile_path(folder, clock.gpu, device_name=clock.name)
    return {"profile": str(path), "layout": str(parallelism), "layers": results}
