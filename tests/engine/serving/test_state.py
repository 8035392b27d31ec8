"""What the plugin remembers about an engine, and for how long."""

from tests.helpers.engine.engines import engine
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.state import EngineState, state


def test_shutdown_releases_every_layer(tiny):
    with engine(tiny("int4").folder, kernels="reference") as running:
        assert state.takeovers.spot_checks.last.module is running.model.model.layers[-1].mlp.experts.routed_experts
        assert running.choices()
    assert state == EngineState()


def test_the_compile_caches_key_holds_choices_and_not_their_reasons():
    def key(kernel, reason):
        state.release()
        decisions.announce("MoE experts", "int4", "stock", kernel, reason)
        return decisions.fingerprint()

    assert key("humming", "1.05 times as fast") == key("humming", "1.06 times as fast") != key("marlin", "")
    state.release()
