"""Groups far below their row's largest are ruined by FP8, and too small to show in the relative error."""

import json

import pytest

from tests.engine.checkpoints import changed
from tests.engine.engines import engine


@pytest.mark.parametrize("backend", ["w4a8", "fp8-compute", "w4a16"])
def test_the_receipt_warns(tiny, tmp_path, backend):
    def plant(_config, tensors):
        tensors["model.layers.1.mlp.experts.5.up_proj.weight_scale"][:3, 1] *= 2.0**-24

    folder, receipt = changed(tiny("int4").folder, tmp_path, plant), tmp_path / "receipt.json"
    with engine(folder, backend=backend, kernels="reference", VLLM_KIMI_RECEIPT=str(receipt)) as running:
        warnings = [line for line in running.log().splitlines() if "groups of weights" in line]
    lost = {one["kind"]: one["lost_groups"] for one in json.loads(receipt.read_text())["conversions"]}
    assert lost == {"MoE experts": 0 if backend == "w4a16" else 3, "linear layers": 0}
    assert len(warnings) == (backend != "w4a16")
    assert all(line.startswith("WARNING") and "lost 3 groups" in line and "layers.1.mlp" in line for line in warnings)
