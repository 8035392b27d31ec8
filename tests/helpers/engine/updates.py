"""Other weights for a running engine, as a trainer would send them."""

import json

import torch
from safetensors.torch import load_file

from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.engines import EXACT, backends, engine, served
from vllm_kimi_plugin.tools.demo.compare import ask
from vllm_kimi_plugin.tools.server import fetch

EXTENSION = "tests.helpers.fakes.transport.Extension"


def train(_config, tensors):
    """Every matrix changes, and stays a valid one."""
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            tensors[name] = tensor.view(torch.uint8).roll(2, 0).view(tensor.dtype)


def chunks(folder, leave_out=lambda _name: False, size=7):
    """Scales that the kernels do not use come last, when their layer has been converted."""
    path = folder / "model.safetensors"
    names = sorted((name for name in load_file(path) if not leave_out(name)), key=lambda name: ("input_" in name, name))
    return [{"path": str(path), "names": names[start : start + size]} for start in range(0, len(names), size)]


def largest_gap(first, second):
    assert first.tokens == second.tokens
    return max(
        abs(one[token] - other[token])
        for one, other in zip(first.logprobs, second.logprobs, strict=True)
        for token in one
    )


def served_for_rl(folder, *arguments, **settings):
    flags = ["--weight-transfer-config", json.dumps({"backend": "ipc"}), f"--worker-extension-cls={EXTENSION}"]
    return served(folder, *flags, "--enable-sleep-mode", *arguments, VLLM_SERVER_DEV_MODE="1", **settings)


def check_update_over_http(server, folder, scratch, gpu, backend):
    """Sleep, send other weights and wake. The answers then equal those of an engine that started with them."""

    def post(route, **body):
        fetch(server.url + route, body)

    trained, before = changed(folder, scratch, train), ask(server, "4 b", new_tokens=1)
    post("/sleep?level=1")
    post("/wake_up")
    assert ask(server, "4 b", new_tokens=1) == before
    post("/sleep?level=2")
    post("/wake_up?tags=weights")
    post("/init_weight_transfer_engine", init_info={})
    post("/start_weight_update")
    for update in chunks(trained):
        post("/update_weights", update_info=update)
    post("/finish_weight_update")
    post("/wake_up?tags=kv_cache")
    after = ask(server, "4 b", new_tokens=1)
    assert {name for *_, name in backends(server.choices())} == {backend.strip().lower() or "adaptive"}
    assert {one["value"] for one in server.gauges()["fallback"]} == {0}
    assert after != before
    with engine(trained, gpu=gpu, backend=backend) as running:
        assert largest_gap(after, running.ask("4 b", new_tokens=1)) < EXACT
