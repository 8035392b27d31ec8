"""Search tile configs for a model on this GPU, race the winner against vLLM, and save the result for `auto`."""

import argparse

from vllm_kimi_plugin.cli.output import print_json, progress
from vllm_kimi_plugin.cli.peers import SOURCES, open_peers
from vllm_kimi_plugin.cli.planning import add_model_arguments, choose_fit, find_machine, make_planner
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.models.files import find_config, read_config
from vllm_kimi_plugin.selection.obstacles import obstacle
from vllm_kimi_plugin.settings import data_folder
from vllm_kimi_plugin.tuning.profile import profile_path, record_measurement, user_profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--peers", choices=SOURCES, default="vllm", help="default: %(default)s")
    parser.add_argument("--again", action="store_true", help="measure anew what the profile already has")


def run(arguments: argparse.Namespace) -> int:
    from vllm_kimi_plugin.tuning.timing.clock import Clock
    from vllm_kimi_plugin.tuning.timing.problem import Problem
    from vllm_kimi_plugin.tuning.timing.search import Tuner

    config, clock, machine = read_config(find_config(arguments.model)), Clock(), find_machine(None)
    planner, folder = make_planner(config, machine, backend="auto"), data_folder()
    parallelism = choose_fit(planner, machine, arguments).parallelism
    layers = [
        plan.layer for plan in planner.layers(parallelism) if not obstacle("w4a8", plan.layer, planner.deployment)
    ]
    if not layers:
        raise PluginError("this model has no layer that the w4a8 kernels can run")

    profile = user_profile(folder, clock.gpu)
    with open_peers(arguments.peers, clock.device, all_kernels=False) as peers_of:
        for layer in layers:
            done = profile.layers.setdefault((layer.format, layer.shape), {})
            problem = Problem(FORMATS[layer.format], layer.shape, clock.device)
            tuner = Tuner(clock, problem, peers_of(problem))
            waiting = [tokens for tokens in TOKEN_BUCKETS if arguments.again or tokens not in done]
            for tokens in progress(waiting, f"{layer.format} {layer.kind}"):
                done[tokens] = tuner.measure(tokens, done[tokens // 2].config if tokens // 2 in done else None)
                record_measurement(folder, clock.gpu, layer.format, layer.shape, tokens, done[tokens])

    results = [
        {"kind": one.kind, "format": one.format, "shape": one.shape, "ranking": profile.ranking(one.format, one.shape)}
        for one in layers
    ]
    path = profile_path(folder, clock.gpu)
    if arguments.json:
        print_json({"profile": str(path), "layout": str(parallelism), "layers": results})
        return 0
    for layer in layers:
        ranking = ", then ".join(profile.ranking(layer.format, layer.shape)) or "tuned, with no peer to race"
        print(f"{layer.format} {layer.kind} {layer.shape}: {ranking}")
    print(f"Saved {path}. `vllm serve` follows it with {parallelism}.")
    return 0
