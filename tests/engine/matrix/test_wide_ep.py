"""EPLB and the padded all-to-all backends, on vLLM's GPU classes."""

import pytest

from tests.helpers.rehearsal.configs import OWN, checkpoint
from tests.helpers.rehearsal.rules import log_faults, logged, start_faults
from tests.helpers.rehearsal.stage import rehearse

EPLB = "--enable-eplb --eplb-config.num_redundant_experts=32"
FLAGS = {
    "eplb": EPLB,
    "v2": "--all2all-backend=deepep_v2",
    "one-sided": "--all2all-backend=flashinfer_nvlink_one_sided",
    "mori": "--all2all-backend=mori_high_throughput",
    "mori-ll": "--all2all-backend=mori_low_latency",
    "batched": "--all2all-backend=deepep_low_latency",
    "batched-eplb": f"--all2all-backend=deepep_low_latency {EPLB}",
    "two-sided": "--all2all-backend=flashinfer_nvlink_two_sided",
}
ON = {"h200": ("eplb", "v2", "one-sided", "batched"), "mi300x": ("eplb", "mori")}


def experts(gpu, model, flags, backend, folder):
    """What was built for them, and the log's reasons."""
    arguments = [checkpoint(model, folder), "-dp=8", "-ep", *FLAGS[flags].split()]
    variables = {"VLLM_KIMI_BACKEND": backend}
    report = rehearse(gpu, *arguments, **variables)
    if not report.starts:
        return [*start_faults(report, arguments, variables)], report.traceback
    assert list(log_faults(report)) == []
    built = {layer["backend"] for layer in report.layers if layer["kind"] == "moe"}
    return built, " ".join(choice["why"] for choice in logged(report) if choice["kind"] == "MoE experts")


@pytest.mark.parametrize(
    ("gpu", "model", "flags", "backend"),
    [
        ("h200", "k2-int4", "eplb", "auto"),
        ("h200", "k2-int4", "v2", "w4a16"),
        ("h200", "v4-mxfp4", "one-sided", "w4a8"),
        ("h200", "k3-mxfp4", "batched", "w4a8"),
        ("h200", "k2-nvfp4", "batched-eplb", "w4a8"),
        ("mi300x", "k2-nvfp4", "mori", "auto"),
        ("mi300x", "k2-int4", "mori-ll", "auto"),
        ("mi300x", "k2-int4", "eplb", "auto"),
    ],
)
def test_our_experts_are_built(gpu, model, flags, backend, tmp_path):
    built, why = experts(gpu, model, flags, backend, tmp_path)
    assert built == {"adaptive" if backend == "auto" else backend}, why


def test_another_backend_goes_to_stock_and_the_log_says_why(tmp_path):
    built, why = experts("h200", "k2-int4", "two-sided", "auto", tmp_path)
    assert built == {"stock"}, why
    assert "do not cover --all2all-backend=flashinfer_nvlink_two_sided" in why


@pytest.mark.slow
@pytest.mark.parametrize("model", OWN)
@pytest.mark.parametrize(("gpu", "flags"), [(gpu, flags) for gpu in ON for flags in ON[gpu]])
def test_every_model_starts(gpu, flags, model, tmp_path):
    built, why = experts(gpu, model, flags, "auto", tmp_path)
    assert isinstance(built, set), why
    assert len(built) == 1 or flags != "eplb"
