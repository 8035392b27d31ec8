"""Over HTTP from the real `vllm serve`, on checkpoints that compressed-tensors packed."""

import re

import pytest

from tests.helpers.engine.engines import EXACT, PROMPT, backends, parse_choices, served
from tests.helpers.engine.rounding import with_w4a8_rounding
from vllm_kimi_plugin.tools.check import server_report
from vllm_kimi_plugin.tools.demo.compare import ask


def check_gauges(gauges, gpu, workers):
    assert set(gauges) - {"overlay"} == {"active", "choice", "fallback", "self_check_error"}
    for samples in gauges.values():
        assert {(one["engine"], one["rank"]) for one in samples} == {("0", str(rank)) for rank in range(workers)}
    assert {(one["dry_run"], one["value"]) for one in gauges["active"]} == {(gpu, 1)}
    assert {one["value"] for one in gauges["fallback"]} == {0}
    assert all(0 < one["value"] < EXACT for one in gauges["self_check_error"])


@pytest.mark.parametrize(
    ("number_format", "gpu", "arguments", "workers", "start_method"),
    [
        pytest.param("mxfp4", "mi355x", [], 1, "fork", marks=pytest.mark.slow),
        pytest.param("nvfp4", "mi300x", ["-tp=2", "--api-server-count=2"], 2, "fork", marks=pytest.mark.slow),
        pytest.param("nvfp4", "h100", ["--tensor-parallel-size=2"], 2, "spawn", marks=pytest.mark.slow),
        ("int4", "mi300x", ["--tensor-parallel-size=2", "--enable-expert-parallel", "--disable-log-stats"], 2, "fork"),
    ],
    ids=["mxfp4", "two-api-servers", "nvfp4-tp2", "int4-ep2"],
)
def test_w4a16_equals_transformers_on_every_worker(tiny, number_format, gpu, arguments, workers, start_method):
    checkpoint = tiny(number_format)
    settings = {"gpu": gpu, "backend": " W4A16 ", "start_method": start_method}
    with served(checkpoint.folder, *arguments, "--fail-on-environ-validation", **settings) as server:
        for prompt in ("a", "ab", PROMPT):
            assert ask(server, prompt, new_tokens=2).gaps(checkpoint.model).max() < EXACT
        log, gauges, choices = server.log(), server.gauges(), server.choices()
        report = server_report(server.url)
    check_gauges(gauges, gpu, workers)
    # Only a forked worker has the overlay's target imported, which w4a16 does not use.
    overlays = {(one["name"], one["state"], one["value"]) for one in gauges.get("overlay", [])}
    assert start_method == "spawn" or ("nvfp4-global-scales", "applied", 1) in overlays
    assert [sample["workers"] for sample in report["choice"]] == [workers] * 2
    assert {tuple(choice.values()) for choice in choices} == {tuple(one.values()) for one in parse_choices(log)}
    assert backends(choices) == {(kind, number_format, "w4a16") for kind in ("MoE experts", "linear layers")}
    assert all("Triton kernels" in choice["why"] for choice in choices)
    assert len(choices) == 2 * workers
    assert len(set(re.findall(r"pid=(\d+).*vllm-kimi: MoE experts", log))) == workers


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
