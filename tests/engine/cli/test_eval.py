import json
import math
import os
import re

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks import granite
from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import MAX_FILE_BYTES

TEXT = "Keep the weights 4-bit in memory,\nand multiply them in FP8."


@pytest.mark.slow
def test_perplexity_equals_transformers(cli, tiny, tmp_path):
    checkpoint, path = tiny("mxfp4"), tmp_path / "text"
    path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    baseline, w4a8 = cli("eval", checkpoint.folder, "--text", path, "--backend", "w4a8", "--window", 30)["backends"]

    ids = torch.tensor([AutoTokenizer.from_pretrained(checkpoint.folder).encode(TEXT)])
    losses = [checkpoint.model(window, labels=window).loss.item() for window in (ids[:, :30], ids[:, 29:])]
    assert baseline["tokens"] == 58
    assert baseline["perplexity"] == pytest.approx(torch.tensor(losses).mean().exp().item(), rel=1e-4)
    assert (baseline["kl"], baseline["top1_agreement"]) == (0, 1)
    assert 0 < w4a8["kl"] < 0.1
    assert (baseline["answer_kl"], baseline["answer_tokens"]) == (0, 12)
    assert 0 < w4a8["answer_kl"] < 0.1


@pytest.mark.slow
def test_adaptive_rounds_a_long_prompt_and_not_its_answer(cli, tiny, tmp_path):
    (tmp_path / "text").write_text(TEXT * 4)
    command = "eval", tiny("int4").folder, "--text", tmp_path / "text", "--backend", "adaptive"
    report = cli(*command, "w4a8", "--window=224", "--tokens=223")
    _, adaptive, w4a8 = report["backends"]
    assert 0 < adaptive["answer_kl"] < w4a8["answer_kl"] / 2
    assert adaptive["kl"] == pytest.approx(w4a8["kl"])
    assert report["notes"] == []

    report = cli(*command, "--window=40", "--tokens=39")
    _, adaptive = report["backends"]
    assert adaptive["answer_kl"] == 0 < adaptive["kl"]
    assert ["Pass --window" in note for note in report["notes"]] == [True]


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b" \n", "is empty"), (b"\xff\xfe\x00", "UTF-8")]
)
def test_a_bad_text(cli, tmp_path, content, cause):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert cause in cli("eval", tmp_path, "--text", tmp_path / "text", fails=True)


def test_a_text_over_the_limit(cli, tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert "limit of 64 MiB" in cli("eval", tmp_path, "--text", tmp_path / "text", fails=True)


def save_scores(folder, logits, answer_logits, gauges=None):
    (folder / "answers").mkdir(parents=True)
    (folder / "gauges.json").write_text(json.dumps([gauges or {}]))
    for place, saved in ((folder, logits), (folder / "answers", answer_logits)):
        torch.save((torch.zeros(len(saved), dtype=torch.long), saved), place / "0.pt")


@pytest.mark.parametrize(
    ("window", "tokens", "start", "advice"),
    [
        (1024, 4092, "The whole row of adaptive", "Pass --window 2049."),
        (2048, 4092, "The answer KL of adaptive", "Pass --window 2049."),
        (1024, 1000, "The whole row", "Pass --window 2049 and --tokens 2048 or more, with a text that long."),
        (4096, 2047, "The answer KL", "Pass --tokens 2048 or more, with a text that long."),
        (2049, 2048, None, None),
    ],
)
def test_the_answer_kl_and_a_prompt_too_short_for_fp8(cli, tmp_path, monkeypatch, window, tokens, start, advice):
    def score(folder, _request, backend, _dry_run):
        firsts = {"adaptive": {"MoE experts": 1537, "dense layers": 33}, "w4a8": {"MoE experts": 1}}.get(backend, {})
        samples = [{"kind": kind, "backend": backend, "value": float(first)} for kind, first in firsts.items()]
        answer = torch.tensor([[0.25, 0.75] if backend == "adaptive" else [0.5, 0.5]] * 3).log()
        save_scores(folder, torch.zeros(tokens, 2), answer, {"fp8_from_tokens": samples})
        return []

    monkeypatch.setattr("vllm_kimi_plugin.tools.evaluation.report.score", score)
    (tmp_path / "text").write_text(TEXT)
    command = "eval", "M", "--text", tmp_path / "text", f"--window={window}", f"--tokens={tokens}"
    report = cli(*command)
    assert [(row["backend"], row["kl"], row["answer_kl"], row["answer_tokens"]) for row in report["backends"]] == [
        ("w4a16", 0, 0, 3),
        ("adaptive", 0, pytest.approx(math.log(4 / 3) / 2), 3),
        ("w4a8", 0, 0, 3),
        ("fp8-compute", 0, 0, 3),
    ]
    assert {row["tokens"] for row in report["backends"]} == {tokens}
    assert [(note.startswith(start), note.endswith(advice)) for note in report["notes"]] == [(True, True)] * bool(start)
    assert re.search(r"Answer KL\n.*\nadaptive .* 0\.1438\n", cli(*command, as_json=False))


def test_a_failed_backend_costs_its_row_and_a_stand_in_is_named(tmp_path, monkeypatch, capsys):
    def score(folder, request, backend, _dry_run):
        assert len(request["text"]) < 4096
        if backend == "fp8-compute":
            raise PluginError("fp8-compute does not fit")
        save_scores(folder, torch.eye(4), torch.eye(4))
        experts = ("stock", "humming-fp8") if backend == "auto" else (backend, "plugin")
        layers = [("int4", *experts), ("fp8", "stock", "cutlass")]
        return [dict(zip(("format", "backend", "kernel"), layer, strict=True)) for layer in layers]

    monkeypatch.setattr("vllm_kimi_plugin.tools.evaluation.report.score", score)
    (tmp_path / "text").write_text(TEXT * 1000)
    assert main(["eval", "M", f"--text={tmp_path}/text", "--tokens=4", "--backend", "fp8-compute", "w4a8", "auto"]) == 1
    out, error = capsys.readouterr()
    *table, note = out.splitlines()
    assert [line.split()[0] for line in table[-3:]] == ["w4a16", "w4a8", "auto"]
    assert "auto leaves out the rounding of vLLM's kernels (humming-fp8)" in note
    assert error == "vllm-kimi: fp8-compute does not fit\n"


@pytest.mark.slow
def test_a_sharded_model_that_fp8_compute_does_not_fit(tiny, tmp_path, monkeypatch, capsys):
    checkpoint = tiny("int4")
    layout = "--pipeline-parallel-size=2", "--tensor-parallel-size=2", "--enable-expert-parallel"
    (tmp_path / "text").write_text(TEXT)
    (tmp_path / "sitecustomize.py").write_text(
        "from vllm_kimi_plugin.tools import catalog\ncatalog.MEMORY_BYTES['h100'] = 1"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    arguments = ["--text", tmp_path / "text", "--window=64", *layout, "--backend", "fp8-compute", "auto"]
    assert main(["eval", "--json", *map(str, [checkpoint.folder, *arguments])]) == 1
    report = json.loads(capsys.readouterr().out)
    ids = torch.tensor([AutoTokenizer.from_pretrained(checkpoint.folder).encode(TEXT)])
    perplexity = pytest.approx(checkpoint.model(ids, labels=ids).loss.exp().item(), rel=1e-4)
    assert [(row["backend"], row["perplexity"]) for row in report["backends"]] == [
        ("w4a16", perplexity),
        ("auto", perplexity),
    ]
    assert "fp8-compute does not fit" in report["failed"]["fp8-compute"]
    assert ["humming-fp8" in note for note in report["notes"]] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "others"), [("nvfp4", ["fp8-compute"]), ("mxfp4", []), ("int4", ["w4a8"]), ("int4-zp-g128", [])]
)
def test_granite_stays_near_w4a16_and_its_answers_on_adaptive_nearer_still(cli, granites, name, others):
    """`adaptive` reads a whole window as `w4a8` does."""
    folder = granites(name)
    report = cli("eval", folder, "--text", folder / granite.TEXT, "--tokens=1023", "--backend", "adaptive", *others)
    _, *rows = report["backends"]
    assert (report["notes"], [row["backend"] for row in rows]) == ([], ["adaptive", *others])
    assert all(0 < row["kl"] < 0.012 and (row["tokens"], row["answer_tokens"]) == (1023, 255) for row in rows), rows
    assert 0 < rows[0]["answer_kl"] <= 0.003
