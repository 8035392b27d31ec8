"""An MTP draft's experts run on the kernels too."""

from unittest import mock

import pytest

from tests.helpers.engine.checkpoints import add_mtp_layer, changed
from tests.helpers.engine.engines import EXACT, engine
from vllm_kimi_plugin.errors import PluginError

NEW_TOKENS = 8
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "disable_log_stats": False}


@pytest.mark.parametrize(
    ("dialect", "backend", "kernels"),
    [
        ("llmc-w4a16", "w4a16", "reference"),
        pytest.param("nvfp4", "adaptive", "reference", marks=pytest.mark.slow),
        pytest.param("mxfp4", "fp8-compute", "reference", marks=pytest.mark.slow),
        pytest.param("llmc-w4a16", "w4a16", "interpreter", marks=pytest.mark.slow),
    ],
)
def test_the_text_is_the_same_as_without_it(checkpoints, tmp_path, dialect, backend, kernels):
    folder = changed(checkpoints(dialect)[0], tmp_path, add_mtp_layer)
    with engine(folder, backend=backend, kernels="reference") as running:
        expected = running.ask(new_tokens=NEW_TOKENS)
    with engine(folder, MTP, backend=backend, kernels=kernels) as running:
        [draft] = running.llm.collective_rpc(lambda worker: worker.model_runner.get_draft_model())
        method = draft.model.layers["2"].mtp_block.mlp.experts.routed_experts.quant_method
        with mock.patch.object(method, "apply", wraps=method.apply) as apply:
            answer = running.ask(new_tokens=NEW_TOKENS)
        counts = {one.name: getattr(one, "value", None) for one in running.llm.get_metrics()}
        assert "layers.2.mlp.experts matches its checkpoint" in running.log()
    assert type(method).__name__ == ("KimiFp8MoEMethod" if backend == "fp8-compute" else "KimiMoEMethod")
    assert apply.called
    assert answer.tokens == expected.tokens
    assert backend != "w4a16" or answer.logprobs == [pytest.approx(top, abs=EXACT) for top in expected.logprobs]
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


def test_its_tensors_are_checked_like_the_targets(checkpoints, tmp_path):
    def plant(config, tensors):
        add_mtp_layer(config, tensors)
        del tensors["model.layers.2.mlp.experts.5.up_proj.weight_scale"]

    folder = changed(checkpoints("llmc-w4a16")[0], tmp_path, plant)
    with (
        pytest.raises(PluginError, match=r"layers\.2\.mlp\.experts: weight_scale of expert 5's .* is missing"),
        engine(folder, MTP, kernels="reference"),
    ):
        pass
