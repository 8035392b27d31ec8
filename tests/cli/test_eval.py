import json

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


def test_a_failed_backend_costs_its_row_and_a_stand_in_is_named(tmp_path, monkeypatch, capsys):
    def score(folder, request, backend, _dry_run):
        assert len(request["text"]) < 4096
        if backend == "fp8-compute":
            raise PluginError("fp8-compute does not fit")
        folder.mkdir()
        torch.save((torch.arange(4), torch.eye(4)), folder / "0.pt")
        experts = ("stock", "humming-fp8") if backend == "auto" else (backend, "plugin")
        layers = [("int4", *experts), ("fp8", "stock", "cutlass")]
        return [dict(zip(("format", "backend", "kernel"), layer, strict=True)) for layer in layers]

    monkeypatch.setattr("vllm_kimi_plugin.evaluation.runs.score", score)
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
        "from vllm_kimi_plugin import hardware\nhardware.MEMORY_BYTES['h100'] = 1"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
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
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4"])
def test_granite_stays_near_w4a16(cli, tmp_path, name):
    folder = granite.quantize(name, tmp_path)
    _, *others = cli("eval", folder, "--text", folder / granite.TEXT)["backends"]
    assert [(row["backend"], row["tokens"] >= 4000, row["kl"] < 0.012) for row in others] == [
        ("w4a8", True, True),
        ("fp8-compute", True, True),
    ]
