import pytest
import torch
from transformers import AutoTokenizer

from benchmarks import granite

TEXT = "Keep the weights 4-bit in memory,\nand multiply them in FP8."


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4"])
def test_granite_stays_near_w4a16(cli, tmp_path, name):
    folder = granite.quantize(name, tmp_path)
    _, *others = cli("eval", folder, "--text", folder / granite.TEXT)["backends"]
    assert [(row["backend"], row["tokens"] >= 4000, row["kl"] < 0.012) for row in others] == [
        ("w4a8", True, True),
        ("fp8-compute", True, True),
    ]
