"""Two processes behind the real `vllm serve`, as data-parallel replicas and as pipeline stages."""

import json
import re

import pytest

from tests.helpers.engine.engines import EXACT, PROMPT, served
from vllm_kimi_plugin.tools.demo.compare import ask

REPLICAS = ("-dp=2", "-ep", "--api-server-count=1")
PLANTED = "--worker-extension-cls=tests.helpers.engine.workers.Planted"


def exact_answers(checkpoint, *arguments, **settings):
    """Returns the log, and the gauges of the choices."""
    with served(checkpoint.folder, *arguments, **settings) as server:
        for prompt in ("a", "ab", PROMPT):
            assert ask(server, prompt, new_tokens=2).gaps(checkpoint.model).max() < EXACT
        log, choices = server.log(), server.gauges()["choice"]
    assert {choice["backend"] for choice in choices} == {"w4a16"}
    assert len({(one["engine"], one["rank"]) for one in choices if "Triton kernels" in one["why"]}) == 2
    return log, choices


@pytest.mark.slow
@pytest.mark.parametrize("layout", [REPLICAS, ["-pp=2"]], ids=["dp2-ep", "pp2"])
def test_two_processes_give_the_answers_of_one(tiny, layout):
    exact_answers(tiny("int4"), *layout, backend="w4a16")


@pytest.mark.slow
def test_eplb_moves_experts_between_replicas_while_they_serve(tiny):
    balancing = json.dumps({"num_redundant_experts": 2, "window_size": 2, "step_interval": 2})
    arguments = *REPLICAS, "--enable-eplb", f"--eplb-config={balancing}", PLANTED
    log, _ = exact_answers(tiny("nvfp4-w4a4"), *arguments, backend="w4a16")
    on_first_rank = {frozenset(json.loads(places)[0][:5]) for places in re.findall(r"placed (\[\[.*?\]\])", log)}
    assert len(on_first_rank) > 1


@pytest.mark.slow
def test_pipeline_stages_fall_back_together(tiny):
    """The fault shows only on the first stage's device, and only the second stage has experts."""
    log, choices = exact_answers(tiny("int4"), "-pp=2", PLANTED, VLLM_KIMI_PRECISION="exact")
    assert "MoE experts FAILED THEIR SELF-CHECK (rank 0:" in log
    portable = {(choice["kind"], "portable" in choice["why"]) for choice in choices}
    assert portable == {("MoE experts", True), ("linear layers", False)}
