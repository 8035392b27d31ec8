"""Faults planted in the kernels. The self-check catches each."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.helpers.kernels.cases import PLAIN
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.hardware import GFX942
from vllm_kimi_plugin.kernels import pack
from vllm_kimi_plugin.kernels.gemm import lookup, step
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe import gate_up
from vllm_kimi_plugin.kernels.selfcheck import layers as selfcheck
from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape


def check(activation):
    layout, shape = Layout(MXFP4, "w4a8", GFX942), MoEShape(2, 2, 128, 128, activation)
    return selfcheck.check_layer(layout, shape, [PLAIN], torch.bfloat16, "cpu")


def dropped_clamp(patch):
    patch.setattr(gate_up, "activation_constants", lambda _activation: dict.fromkeys(("LIMIT", "BETA", "LINEAR_BETA")))


def swapped_gate_and_up(patch, arrange=pack._arrange_rows):
    patch.setattr(pack, "_arrange_rows", lambda rows, layout, gated: arrange(rows.roll(128 * gated, 1), layout, gated))


def wrong_fp8_flavour(patch):
    patch.setattr(step, "fp8_unit", lambda _dtype: 1.0)


def wrong_lookup_selector(patch, permute=lookup.permute):
    patch.setattr(lookup, "permute", lambda low, high, selectors, *rest: permute(low, high, selectors ^ 1, *rest))


each_activation = pytest.mark.parametrize(
    "activation", [Activation(limit=10.0), Activation(beta=4.0, linear_beta=25.0)], ids=["v4", "k3"]
)


@each_activation
def test_right_kernels_pass(activation):
    assert check(activation) < 0.01


@each_activation
@pytest.mark.parametrize("plant", [dropped_clamp, swapped_gate_and_up, wrong_fp8_flavour, wrong_lookup_selector])
def test_a_planted_fault_is_caught(monkeypatch, plant, activation):
    plant(monkeypatch)
    with pytest.raises(selfcheck.MismatchError):
        check(activation)


ONE_LAYER = """
from vllm_kimi_plugin.cli import main
from vllm_kimi_plugin.tools import check
check._LAYERS = dict(int4=(), mxfp4=(), nvfp4=("k2-mlp-down-tp8",))
raise SystemExit(main.main())
"""


@pytest.mark.parametrize(
    ("program", "kernels"),
    [(["-c", ONE_LAYER], 3), pytest.param(["-m", "vllm_kimi_plugin.cli.main"], 18, marks=pytest.mark.slow)],
    ids=["one-layer", "all"],
)
def test_the_report_holds_no_secret(program, kernels):
    command = [sys.executable, *program, "check", "--json"]
    environment = {
        **os.environ,
        "HF_TOKEN": "hush",
        "VLLM_API_KEY": "hush",
        "VLLM_KIMI_RECEIPT": "/hush",
        "VLLM_KIMI_BACKEND": "w4a8",
    }
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    report = json.loads(output)
    assert "hush" not in output
    assert (report["passed"], report["settings"], len(report["kernels"])) == (
        True,
        {"VLLM_KIMI_BACKEND": "w4a8"},
        kernels,
    )
    assert {"vllm", "torch", "triton"} <= set(report["versions"])
    assert report["gpu"].endswith("as mi300x")
    assert {one["state"] for one in report["overlays"]} == {"applied"}
