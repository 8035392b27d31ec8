import json

import pytest
import torch

from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.engines import engine
from vllm_kimi_plugin.tools.catalog import MEMORY_BYTES


@pytest.mark.parametrize(
    ("scheme", "settings", "kernels", "exact"),
    [
        ("nvfp4-w4a4", {"gpu": "h200"}, {"deep-gemm", "cutlass"}, False),
        ("mxfp4", {"gpu": "mi300x", "backend": "fp8-compute"}, {"aiter"}, True),
        ("mxfp8", {"gpu": "mi300x", "VLLM_ROCM_USE_AITER": "0"}, {"triton"}, False),
    ],
    ids=["auto-on-hopper", "mxfp4", "mxfp8"],
)
def test_serves_and_gives_a_receipt(tiny, tmp_path, scheme, settings, kernels, exact):
    checkpoint, path = tiny(scheme), tmp_path / "new folder" / "receipt.json"
    with engine(
        checkpoint.folder,
        {"dtype": "bfloat16"} if "h200" in settings.values() else {},
        VLLM_KIMI_RECEIPT=str(path),
        **settings,
    ) as running:
        assert running.ask().gaps(checkpoint.model).median() < 0.15
        assert {(choice["backend"], choice["kernel"]) for choice in running.choices()} == {
            ("fp8-compute", name) for name in kernels
        }
        experts = running.model.model.layers[1].mlp.experts.routed_experts
        assert "receipt for MoE experts" in running.log()
    # Without the places for tensors that loading discards.
    held = [one for name, one in experts.named_parameters() if name.startswith("w2")]
    held = [one for one in held if getattr(one, "weight_loader_numel", one.numel()) > 1]
    assert sorted(map(id, held)) == sorted(map(id, (experts.w2_weight, experts.w2_weight_scale_inv)))
    assert (experts.w2_weight.dtype, experts.w2_weight_scale_inv.dtype) == (torch.float8_e4m3fn, torch.float32)

    receipts = {one["kind"]: one for one in json.loads(path.read_text())["conversions"]}
    assert (receipts["MoE experts"]["values"], receipts["linear layers"]["layers"]) == (8 * 3 * 256 * 128, 4)
    for receipt in receipts.values():
        assert receipt["exact"] == exact == (receipt["worst_layer"] is None)
        assert receipt["relative_error"] <= receipt["worst_relative_error"] < 0.035


def test_what_cannot_fit_is_refused_before_loading(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(MEMORY_BYTES, "h100", 2 * 10**9)
    folder = changed(tiny("int4").folder, tmp_path, lambda config, _: config.update(n_routed_experts=24000))
    message = r"would take 2\.4 GB on each GPU.*1\.8 of its 2\.0 GB.*adaptive backend they take 1\.6 GB, which fits"
    with pytest.raises(ValueError, match=message), engine(folder, gpu="h100", backend="fp8-compute"):
        pass


def test_a_receipt_that_cannot_be_written_does_not_stop_it(tiny):
    with engine(tiny("mxfp4").folder, backend="fp8-compute", VLLM_KIMI_RECEIPT=".") as running:
        assert running.log().count("cannot write .: it is a folder") == 1
        assert "receipt for MoE experts" in running.log()
