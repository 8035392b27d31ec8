"""V4.1, K3.1 and every kind of draft, built by vLLM's GPU classes."""

import copy
import itertools
import json

import pytest

from tests.helpers.fakes.quantization import CONFIGS, DENSE
from tests.helpers.models.configs import EAGLE3_MLA, MODELS
from tests.helpers.rehearsal.configs import EAGLE3, shorten, write
from tests.helpers.rehearsal.rules import log_faults, logged
from tests.helpers.rehearsal.stage import rehearse

GPUS = ("h200", "mi300x", "mi355x")
BACKENDS = ("adaptive", "w4a8", "w4a16", "fp8-compute")
_W4A16 = {**CONFIGS["int4-g128"], "ignore": [*DENSE, "re:.*shared_head.*", "re:.*indexer.*"]}
_MTP, _DSPARK = {"method": "mtp", "num_speculative_tokens": 1}, {"method": "dspark", "num_speculative_tokens": 5}


def _with_mtp(config):
    return {**config, "text_config": {**config["text_config"], "num_nextn_predict_layers": 1}}


_V3 = {**MODELS["k2-int4"]["text_config"], "model_type": "deepseek_v3", "num_nextn_predict_layers": 1}
# The target's config, the draft's options, and the formats of their experts.
CASES = {
    "v3-w4a16-mtp": ({**_V3, "quantization_config": _W4A16}, _MTP, {"int4"}),
    "v3.2-w4a16-mtp": (
        {**MODELS["v3.2"], "num_nextn_predict_layers": 1, "quantization_config": _W4A16},
        _MTP,
        {"int4"},
    ),
    "k3-mtp": (_with_mtp(MODELS["k3-mxfp4"]), _MTP, {"mxfp4"}),
    "k3.1": (MODELS["k3.1"], None, {"mxfp4"}),
    "v4-nvfp4-mtp": (MODELS["v4-nvfp4"], _MTP, {"nvfp4", "mxfp4"}),
    "v4-dspark": (MODELS["v4-dspark"], _DSPARK, {"mxfp4"}),
    "v4.1-dspark": (MODELS["v4.1"], _DSPARK, {"mxfp4"}),
}


def crossed(names):
    """The default run gives each name one GPU and one backend, in turn. `-m slow` runs the others."""
    return [
        pytest.param(name, gpu, backend, marks=[] if (j, k) == (i % 3, i % 2) else [pytest.mark.slow])
        for (j, gpu), (i, name), (k, backend) in itertools.product(*map(enumerate, (GPUS, names, BACKENDS)))
    ]


def built(folder, config, speculation, gpu, backend):
    config = copy.deepcopy(config)
    shorten(config)
    options = ["--speculative-config", json.dumps(speculation)] if speculation else []
    if config["model_type"].startswith("deepseek_v4"):
        options += ["--kv-cache-dtype=fp8"]
    report = rehearse(gpu, write(folder, {"config.json": config}), "-tp", 8, *options, VLLM_KIMI_BACKEND=backend)
    assert report.starts, report.traceback
    assert not list(log_faults(report))
    return report


def backends(report, kind):
    layers = (layer for layer in report.layers if layer["kind"] == kind and layer["kernel"] != "unquantized")
    return {(layer["model"], layer["backend"]) for layer in layers}


@pytest.mark.parametrize(("name", "gpu", "backend"), crossed(CASES))
def test_the_experts_of_target_and_draft(tmp_path, name, gpu, backend):
    config, speculation, formats = CASES[name]
    if (name, gpu) == ("k3.1", "mi300x"):
        with pytest.raises(AssertionError, match="fp8_ds_mla requires gfx950"):
            built(tmp_path, config, speculation, gpu, "stock")
        return
    report = built(tmp_path, config, speculation, gpu, backend)
    assert backends(report, "moe") == {("model", backend), *([("draft", backend)] if speculation else [])}
    assert {choice["format"] for choice in logged(report) if choice["kind"] == "MoE experts"} == formats


@pytest.mark.parametrize(("name", "gpu", "backend"), crossed(["gqa", "mla"]))
def test_a_quantized_eagle3_draft(tmp_path, name, gpu, backend):
    """It has no experts, and a quantization config of its own."""
    config = {**(EAGLE3 if name == "gqa" else EAGLE3_MLA), "quantization_config": CONFIGS["int4-g128"]}
    speculation = {"method": "eagle3", "model": str(write(tmp_path / "draft", {"config.json": config}))}
    report = built(tmp_path / "target", MODELS["k2-int4"], {**speculation, "num_speculative_tokens": 3}, gpu, backend)
    assert (backends(report, "moe"), backends(report, "linear")) == ({("model", backend)}, {("draft", backend)})
