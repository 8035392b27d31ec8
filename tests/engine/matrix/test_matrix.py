"""Deployments on vLLM's GPU classes. A test has many cells, because a process pays for importing vLLM once a GPU.

built.txt records what each cell of the default run builds. KIMI_RECORD=1 rewrites it; see docs/dev/upgrading.md.
"""

import difflib
import itertools
import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers.data import real_configs
from tests.helpers.rehearsal import compose
from tests.helpers.rehearsal.cells import (
    AXES,
    GPUS,
    Cell,
    all_cells,
    all_models,
    pairs_of,
    pairs_tried_by,
    pairwise_cells,
)
from tests.helpers.rehearsal.configs import COMMUNITY, checkpoint, write
from tests.helpers.rehearsal.rules import can_plan, log_faults, plan_faults, run_cell, start_faults
from tests.helpers.rehearsal.stage import rehearse
from vllm_kimi_plugin.hardware import NAMED_GPUS

RECORD = Path(__file__).with_name("built.txt")


def outcome(report):
    if not report.starts:
        return f"refused: {report.error.splitlines()[0][:100]}"
    kernels = {
        f"{layer['kind']}={layer['kernel'] if layer['kernel'] != 'plugin' else layer['backend']}"
        for layer in report.layers
        if layer["kernel"] != "unquantized"
    }
    return " ".join([*sorted(kernels), f"block={report.block_size}", *map("=".join, report.environment.items())])


def changes_from_record(gpu, lines):
    recorded = RECORD.read_text().splitlines()
    others = [line for line in recorded if not line.startswith(f"{gpu} ")]
    if os.environ.get("KIMI_RECORD"):
        RECORD.write_text("".join(f"{line}\n" for line in sorted(others + lines)))
        return []
    before = [line for line in recorded if line not in others]
    return list(difflib.unified_diff(before, sorted(lines), "built.txt", "now", n=0, lineterm=""))


def run_compose_file(name, model):
    """`model` is a folder with every layer, for it has to fit."""
    (_, *arguments), variables = compose.SERVERS[name]
    report = rehearse(compose.gpu_of(name), model, *arguments, **variables)
    warnings = [line for line in report.warnings if "`auto` lowers precision" not in line]
    faults = [*log_faults(report), *warnings] if report.starts else [report.traceback]
    if report.starts and report.max_concurrency < compose.fewest_requests(name):
        faults.append(f"its KV cache holds only {report.max_concurrency:.2f} requests")
    return report, [f"{name}: {fault}" for fault in faults]


def test_the_default_cells_cover_every_pair():
    cells = pairwise_cells()
    assert set().union(*map(pairs_tried_by, cells)) == set().union(*map(pairs_of, itertools.product(*AXES)))
    assert {cell.backend for cell in cells if can_plan(cell)} >= {"auto", "stock"}


def test_the_rules_catch_planted_faults(tmp_path):
    cell = Cell("mi300x", "k2-int4")
    arguments, variables = cell.command(tmp_path)
    report, faults = run_cell(cell, tmp_path)
    without = rehearse(cell.gpu, *arguments, VLLM_PLUGINS="")
    assert (faults, without.starts, without.log, without.environment) == ([], True, [], {})
    assert {layer["backend"] for layer in without.layers} == {"stock"}
    assert "did not load it" in "".join(without.cannot_show)

    def kinds(planted):
        faults = [*log_faults(planted), *plan_faults(cell, planted, arguments[0], variables)]
        return {" ".join(fault.split()[:2]) for fault in faults}

    lying = [line.replace("backend=adaptive", "backend=w4a16") for line in report.log]
    assert kinds(replace(report, log=lying)) == {"MoE experts:", "plan has"}
    assert kinds(replace(report, log=[])) == {"MoE experts:"}
    assert kinds(replace(report, layers=without.layers)) == {"MoE experts:", "attention: logged", "plan has"}
    assert kinds(replace(report, environment={})) == {"plan sets"}
    broken = replace(report, starts=False, error="KeyError: w2")
    assert list(start_faults(broken, arguments, variables)) == ["it starts only without the plugin: KeyError: w2"]


@pytest.mark.parametrize("gpu", GPUS)
def test_every_pair_and_compose_file(gpu, tmp_path):
    results = {str(cell): run_cell(cell, tmp_path) for cell in pairwise_cells() if cell.gpu == gpu}
    for name, ((model, *_), _) in compose.SERVERS.items():
        if NAMED_GPUS[compose.gpu_of(name)] == NAMED_GPUS[gpu]:
            folder = write(tmp_path / "whole" / model, {"config.json": compose.OWN_CONFIGS[model]})
            results[f"{gpu} {name}"] = run_compose_file(name, folder)
    faults = [fault for _, found in results.values() for fault in found]
    faults += changes_from_record(gpu, [f"{name}: {outcome(report)}" for name, (report, _) in results.items()])
    assert not faults, "\n".join(faults)


@pytest.mark.slow
@pytest.mark.parametrize("name", compose.SERVERS)
def test_compose_file_with_the_real_config(name, tmp_path):
    model = compose.real_config_of(name)
    if model not in real_configs():
        pytest.skip("set KIMI_TEST_DATA; see CONTRIBUTING.md")
    assert run_compose_file(name, checkpoint(model, tmp_path, short=False))[1] == []


@pytest.mark.slow
@pytest.mark.parametrize("model", COMMUNITY)
@pytest.mark.parametrize("gpu", ["h200", "mi300x"])
def test_the_other_dialects_with_zero_points_or_float16_scales(gpu, model, tmp_path):
    cells = [Cell(gpu, model), Cell(gpu, model, "stock", "tp8-ep")]
    (report, faults), (_, others) = (run_cell(cell, tmp_path) for cell in cells)
    assert not faults + others, "\n".join(faults + others)
    is_refused = model in ("k2-gptq-zp", "k2-auto-round-zp")
    expected = "adaptive" if gpu == "mi300x" or is_refused else "stock"
    assert {layer["backend"] for layer in report.layers if layer["kind"] == "moe"} == {expected}, report.error


@pytest.mark.sweep
@pytest.mark.parametrize("model", all_models())
@pytest.mark.parametrize("gpu", GPUS)
def test_every_cell(gpu, model, tmp_path):
    faults = [fault for cell in all_cells(gpu, model) for fault in run_cell(cell, tmp_path)[1]]
    assert not faults, "\n".join(faults)
