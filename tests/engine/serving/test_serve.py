"""Over HTTP from the real `vllm serve`, on checkpoints that compressed-tensors packed."""

import re

import pytest

from tests.helpers.engine.engines import EXACT, PROMPT, backends, parse_choices, served
from tests.helpers.engine.rounding import with_w4a8_rounding
from tests.helpers.engine.updates import check_update_over_http, served_for_rl
from vllm_kimi_plugin.tools.check import server_report
from vllm_kimi_plugin.tools.demo.compare import ask


def check_gauges(gauges, gpu, workers):
    assert set(gauges) - {"overlay"} == {"active", "choice", "fallback", "self_check_error"}
    for samples in gauges.values():
        assert {(one["engine"], one["rank"]) for one in samples} == {("0", str(rank)) for rank in range(workers)}
    assert {(one["dry_run"], one["value"]) for one in gauges["active"]} == {(gpu, 1)}
    assert {one["value"] for one in gauges["fallback"]} == {0}
    assert all(0 < one["value"] < EXACT for one in gauges["self_check_error"])


def check_w4a16(server, checkpoint, number_format, gpu, workers, start_method="fork"):
    for prompt in ("a", "ab", PROMPT):
        assert ask(server, prompt, new_tokens=2).gaps(checkpoint.model).max() < EXACT
    log, gauges, choices = server.log(), server.gauges(), server.choices()
    check_gauges(gauges, gpu, workers)
    # Only a forked worker has the overlay's target imported, which w4a16 does not use.
    overlays = {(one["name"], one["state"], one["value"]) for one in gauges.get("overlay", [])}
    assert start_method == "spawn" or ("nvfp4-global-scales", "applied", 1) in overlays
    assert [sample["workers"] for sample in server_report(server.url)["choice"]] == [workers] * 2
    assert {tuple(choice.values()) for choice in choices} == {tuple(one.values()) for one in parse_choices(log)}
    assert backends(choices) == {(kind, number_format, "w4a16") for kind in ("MoE experts", "linear layers")}
    assert all("Triton kernels" in choice["why"] for choice in choices)
    assert len(choices) == 2 * workers
    assert len(set(re.findall(r"pid=(\d+).*vllm-kimi: MoE experts", log))) == workers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number_format", "gpu", "arguments", "workers", "start_method"),
    [
        ("mxfp4", "mi355x", [], 1, "fork"),
        ("nvfp4", "mi300x", ["-tp=2", "--api-server-count=2"], 2, "fork"),
        ("nvfp4", "h100", ["--tensor-parallel-size=2"], 2, "spawn"),
    ],
    ids=["mxfp4", "two-api-servers", "nvfp4-tp2"],
)
def test_w4a16_equals_transformers_on_every_worker(tiny, number_format, gpu, arguments, workers, start_method):
    checkpoint = tiny(number_format)
    with served(checkpoint.folder, *arguments, gpu=gpu, backend="w4a16", start_method=start_method) as server:
        check_w4a16(server, checkpoint, number_format, gpu, workers, start_method)


def test_expert_parallel_ranks_equal_transformers_and_then_take_an_update(tiny, tmp_path):
    checkpoint, settings = tiny("int4"), {"gpu": "mi300x", "backend": " W4A16 "}
    flags = "-tp=2", "--enable-expert-parallel", "--disable-log-stats", "--fail-on-environ-validation"
    with served_for_rl(checkpoint.folder, *flags, **settings) as server:
        check_w4a16(server, checkpoint, "int4", "mi300x", 2)
        check_update_over_http(server, checkpoint.folder, tmp_path, **settings)


@pytest.mark.slow
def test_w4a8_has_the_references_rounding(tiny):
    checkpoint = tiny("nvfp4-w4a4")
    with served(checkpoint.folder, gpu="mi300x", backend="w4a8") as server:
        answer, choices = ask(server, PROMPT, new_tokens=2), server.choices()
    assert backends(choices) == {("MoE experts", "nvfp4", "w4a8"), ("linear layers", "nvfp4", "w4a8")}
    assert all("Triton kernels for gfx942" in choice["why"] for choice in choices)
    # Another order of summing now and then tips a value to the next FP8 number, so the largest gap says little.
    gaps = answer.gaps(with_w4a8_rounding(checkpoint, "nvfp4", fnuz=True))
    assert gaps.median() < 0.005
    assert answer.gaps(checkpoint.model).median() > 10 * gaps.median()
