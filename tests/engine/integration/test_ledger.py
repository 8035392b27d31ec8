from pathlib import Path
from unittest import mock

import pytest
import torch

from vllm_kimi_plugin.formats.dialects.compressed_tensors import KIMI_K3
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.integration.loading import ledger
from vllm_kimi_plugin.selection.request import Layer
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("path", [".", "..", "file/receipt.json", "x" * 300])
def test_a_receipt_that_cannot_be_written_is_one_warning(tmp_path, monkeypatch, path, rank):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
    with mock.patch.object(ledger, "logger") as logger:
        record = ledger.Ledger(Path(path)).expect(Layer(KIMI_K3, WORKLOADS["k3-tp8"]), "w4a8", "layers.1")
        record(Receipt.compare(torch.ones(1, 2), torch.ones(1, 2)))
    [warning] = logger.warning.call_args_list
    assert "cannot write" in str(warning.args[-1])
    assert logger.info.call_count == 1
    assert [one.name for one in tmp_path.iterdir()] == ["file"]
