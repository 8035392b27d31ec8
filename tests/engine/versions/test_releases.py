"""What must hold on every supported release of vLLM. `.ci/other-vllm` runs it on the oldest and the newest."""

import json

import pytest

from tests.helpers.models.configs import checkpoint
from tests.helpers.rehearsal.planted import experts, said
from tests.helpers.rehearsal.stage import on_stage, rehearse
from vllm_kimi_plugin.integration.patches import probes, versions
from vllm_kimi_plugin.selection.features import SERVING, Feature
from vllm_kimi_plugin.settings import data_folder
from vllm_kimi_plugin.tools.planner import installed_vllm


@pytest.mark.parametrize("gpu", ["h200", "mi300x"])
def test_plan_knows_what_the_probe_finds(gpu):
    found = on_stage(gpu, probes.gaps, (*SERVING, Feature.REHEARSE))
    assert set(found) == set(installed_vllm.installed_gaps()), found
    assert set(found) <= {Feature.FLYDSL}


@pytest.mark.parametrize(
    ("gpu", "name", "backend", "kernel"),
    [
        ("mi300x", "k2-int4", "adaptive", "plugin"),
        ("mi300x", "k2-nvfp4", "adaptive", "plugin"),
        ("mi300x", "k3-mxfp4", "adaptive", "plugin"),
        ("mi300x", "v4-nvfp4", "adaptive", "plugin"),
        ("mi300x", "v4-mxfp4", "stock", "aiter"),
        ("h200", "k2-int4", "stock", "humming"),
        ("h200", "k3-mxfp4", "stock", "humming"),
        ("h200", "v4-nvfp4", "fp8-compute", "deep-gemm"),
    ],
)
def test_kimi_and_v4_get_their_kernels(gpu, name, backend, kernel, model):
    report = rehearse(gpu, model(name), "-tp=8", *["--kv-cache-dtype=fp8"] * name.startswith("v4"))
    assert {(one, versions.kernel_of_class(built)) for one, built in experts(report)} == {(backend, kernel)}
    assert not said(report, "stepping aside")
    assert not said(report, "does without")
    assert ("VLLM_ROCM_USE_AITER" in report.environment) == (gpu == "mi300x")


def test_plan_probes_an_untested_vllm_once_and_follows_the_answer(monkeypatch, cli, model):
    monkeypatch.setattr(installed_vllm, "installed_versions", lambda: {"vllm": "0.99.0.dev1"})
    assert set(installed_vllm.installed_gaps()) <= {Feature.FLYDSL}
    [kept] = (data_folder() / "probes").iterdir()
    kept.write_text(json.dumps({**json.loads(kept.read_text()), "gaps": {"EXPERTS": "vLLM lacks a name"}}))
    report = cli("plan", model("k2-int4"), "--gpu=mi300x", "--gpus=8")
    assert (report["moe_backend"], report["layers"][0]["rejected"]["adaptive"]) == ("stock", "vLLM lacks a name")
    assert "vLLM lacks a name, so the plugin does without its kernels for experts." in report["notes"]


@pytest.mark.parametrize("stages", [1, 2])
def test_what_would_fail_after_loading_is_refused_before(tmp_path, stages):
    """vLLM 0.36 has lifted DSpark's limit on pipeline stages, but not the one that the error names."""
    draft = json.dumps({"method": "dspark", "num_speculative_tokens": 7})
    layout = f"-tp={8 // stages}", f"-dcp={8 // stages}", f"-pp={stages}"
    report = rehearse("mi300x", checkpoint("v4-dspark", tmp_path, short=True), *layout, "-sc", draft)
    assert "this deployment would fail after loading: vLLM has no DCP" in report.error
