"""What must hold on every supported release of vLLM. `.ci/other-vllm` runs it on the oldest and the newest."""

import pytest

from tests.helpers.rehearsal.planted import experts, said
from tests.helpers.rehearsal.stage import on_stage, rehearse
from vllm_kimi_plugin.integration.patches import probes, versions
from vllm_kimi_plugin.selection.features import SERVING, Feature
from vllm_kimi_plugin.tools.planner.installed_vllm import installed_gaps


@pytest.mark.parametrize("gpu", ["h200", "mi300x"])
def test_plan_knows_what_the_probe_finds(gpu):
    found = on_stage(gpu, probes.gaps, (*SERVING, Feature.REHEARSE))
    assert set(found) == set(installed_gaps()), found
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
