"""Groups far below their row's largest are ruined by FP8, and too small to show in the relative error."""

import json
import re

import pytest

from tests.helpers.engine.checkpoints import changed
from tests.helpers.engine.engines import engine


@pytest.mark.parametrize("backend", ["w4a8", "fp8-compute", "w4a16", "adaptive"])
def test_the_receipt_warns(tiny, tmp_path, backend):
    def plant(_config, tensors):
        tensors["model.layers.1.mlp.experts.5.up_proj.weight_scale"][:3, 1] *= 2.0**-24

    folder, receipt = changed(tiny("int4").folder, tmp_path, plant), tmp_path / "receipt.json"
    with engine(folder, backend=backend, kernels="reference", VLLM_KIMI_RECEIPT=str(receipt)) as running:
        warnings = [line for line in running.log().splitlines() if re.search(r"lost \d+ groups", line)]
    lost = {one["kind"]: one["lost_groups"] for one in json.loads(receipt.read_text())["conversions"]}
    keeps_them = backend in ("w4a16", "adaptive")
    assert lost == {"MoE experts": 0 if keeps_them else 3, "linear layers": 0}
    assert len(warnings) == (not keeps_them)
    assert all(line.startswith("WARNING") and "lost 3 groups" in line and "layers.1.mlp" in line for line in warnings)
