import subprocess
import sys

import pytest

from tests.helpers.engine.checkpoints import changed, packed_by_its_tool
from tests.helpers.engine.engines import engine
from vllm_kimi_plugin.integration.state import state

REGISTER = """
import sys, torch, vllm
before = set(sys.modules)
import vllm_kimi_plugin
vllm_kimi_plugin.register()
vllm_kimi_plugin.register()
new = set(sys.modules) - before
assert not torch.cuda.is_initialized()
assert not [name for name in new if name.startswith(("vllm.", "triton", "torch"))], new
assert not [name for name in new if ".tools" in name or ".kernels" in name], new
"""


def test_registering_imports_nothing_heavy():
    assert not subprocess.run([sys.executable, "-c", REGISTER]).returncode


@pytest.fixture
def moved(dry_run, monkeypatch):
    """A vLLM that lacks something that the plugin relies on."""
    from vllm_kimi_plugin.integration.patches import compat, probes

    monkeypatch.setattr(state, "stepped_aside", False)
    monkeypatch.setattr(probes, "probe_layers", lambda: compat.vllm.renamed_long_ago)


def test_what_is_not_covered_gives_stocks_logits(tmp_path, monkeypatch):
    """An 8-bit checkpoint runs on a CPU with no help from the plugin's configs."""
    from vllm.model_executor.layers import quantization

    folder = packed_by_its_tool(tmp_path, "quark-w8a8").folder
    with engine(folder, {"dtype": "bfloat16"}, backend="w4a8") as running:
        with_plugin = running.ask()
        assert {choice["backend"] for choice in running.choices()} == {"stock"}
    monkeypatch.setattr(quantization, "_CUSTOMIZED_METHOD_TO_QUANT_CONFIG", {})
    with engine(folder, {"dtype": "bfloat16"}) as running:
        assert running.ask() == with_plugin
        assert not running.choices()


def test_steps_aside_with_one_warning(tmp_path, moved):
    with engine(packed_by_its_tool(tmp_path, "quark-w8a8").folder) as running:
        assert running.log().count("WARNING vllm-kimi: stepping aside") == 1
        assert "renamed_long_ago" in running.log()
        assert not running.choices()
        assert running.gauges()["active"][0]["value"] == 0


def test_stops_if_our_backend_was_asked_for(tiny, moved):
    with (
        pytest.raises(ValueError, match=r"was asked for cannot run.*renamed_long_ago"),
        engine(tiny("int4").folder, backend="w4a8"),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "settings", "fix"),
    [
        ({"block_size": 1}, {"VLLM_ROCM_USE_AITER": "0"}, "multiple of 16"),
        ({}, {"backend": "w4a4"}, "Use one of: auto, w4a8"),
    ],
)
def test_a_bad_setting_fails_before_any_weight_is_read(tiny, tmp_path, options, settings, fix):
    folder = changed(tiny("int4").folder, tmp_path, lambda _config, tensors: tensors.clear())
    with pytest.raises(ValueError, match=fix), engine(folder, options, **settings):
        pass
