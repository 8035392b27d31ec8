"""The tables of docs/support.md are what rehearsals build. KIMI_RECORD=1 with `-m "slow or not slow"` rewrites them."""

import json
import os
import re
import shlex

import pytest

from tests.helpers.models.configs import checkpoint
from tests.helpers.pages import ROOT
from tests.helpers.plans import rehearse_command
from tests.helpers.rehearsal.rules import log_faults, logged

PAGE = ROOT / "docs" / "support.md"
GPUS = ("mi325x", "mi355x", "h200")
FORMATS = {
    "Kimi K2.5, K2.6 (INT4)": "k2-int4", "Kimi K2.x (NVFP4)": "k2-nvfp4", "Kimi K2.x (AWQ)": "k2-awq",
    "Kimi K2.x (GPTQ)": "k2-gptq", "Kimi K2.x (AutoRound)": "k2-auto-round",
    "Kimi K2.x (Quark MXFP4)": "k2-quark-mxfp4", "Kimi K3 (MXFP4)": "k3-mxfp4", "DeepSeek-V4 (MXFP4)": "v4-mxfp4",
    "DeepSeek-V4 (NVFP4)": "v4-nvfp4",
}  # fmt: skip
KERNELS = {
    "triton": "Triton", "emulation": "emulation", "aiter": "AITER", "flydsl": "FlyDSL", "marlin": "Marlin",
    "humming": "Humming", "humming-fp8": "Humming FP8", "flashinfer": "FlashInfer",
}  # fmt: skip
MODELS = {"K2": "k2-int4", "K3": "k3-mxfp4", "V4": "v4-mxfp4"}
_PRODUCER = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_producer"})
FEATURES = {
    "Tensor parallelism": "",
    "Expert parallelism": "-ep",
    "Data parallelism": "-dp 2 -ep --nnodes 2 --master-addr 127.0.0.1",
    "Pipeline parallelism": "-pp 2 --nnodes 2 --master-addr 127.0.0.1",
    "Decode context parallelism": "-dcp 8",
    "FP8 KV cache": "--kv-cache-dtype=fp8",
    "Speculative decoding": None,
    "Weight updates and sleep": """--enable-sleep-mode --weight-transfer-config '{"backend": "nccl"}'""",
    "Prefill/decode disaggregation": f"--kv-transfer-config {shlex.quote(_PRODUCER)}",
    "LoRA": "--enable-lora",
}


def experts_of(report):
    if not report.starts:
        assert report.outcome == "does not start", report.error
        return "refused"
    built = {(one["backend"], one["kernel"]) for one in logged(report) if one["kind"] == "MoE experts"}
    assert list(log_faults(report)) == []
    return ", ".join(sorted(KERNELS[kernel] if backend == "stock" else f"**{backend}**" for backend, kernel in built))


def hold(title, gpu, found):
    page = PAGE.read_text()
    row = re.search(rf"^\| {re.escape(title)} \|.*", page, re.MULTILINE)[0]
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    if os.environ.get("KIMI_RECORD"):
        cells[1 + GPUS.index(gpu)] = found
        PAGE.write_text(page.replace(row, f"| {' | '.join(cells)} |"))
    assert cells[1 + GPUS.index(gpu)] == found


def _cases(rows):
    """By default, the first row for the GPU that gains most. test_matrix.py has the rest in other words."""
    pairs = [(gpu, row) for gpu in GPUS for row in rows]
    return [pytest.param(*pair, marks=[pytest.mark.slow] * (pair != pairs[0])) for pair in pairs]


@pytest.mark.parametrize(("gpu", "title"), _cases(FORMATS))
def test_formats(cli, tmp_path, gpu, title):
    # Whether NVFP4 is converted to FP8 depends on the size of the whole model.
    folder = checkpoint(FORMATS[title], tmp_path, short=(gpu, "NVFP4" in title) != ("h200", True))
    plans = (cli("plan", folder, f"--gpu={gpu}", "-tp=8", *flag) for flag in (["--backend=stock"], []))
    sides = (
        experts_of(rehearse_command(gpu, plan["command"], tmp_path)) if plan["command"] else "refused" for plan in plans
    )
    hold(title, gpu, " → ".join(dict.fromkeys(sides)))


@pytest.mark.parametrize(("gpu", "title"), _cases(FEATURES))
def test_features(cli, tmp_path, gpu, title):
    def works(model):
        flags, folder = FEATURES[title], checkpoint(model, tmp_path, short=True)
        plan = cli("plan", folder, f"--gpu={gpu}", "-tp=8", "--max-model-len=8K", *["--speculative"] * (flags is None))
        report = rehearse_command(gpu, f"{plan['command']} {flags or ''}", tmp_path)
        return not re.search("refused|Triton|emulation", experts_of(report))

    names = [name for name, model in MODELS.items() if works(model)]
    hold(title, gpu, "all" if len(names) == len(MODELS) else ", ".join(names) or "none")
