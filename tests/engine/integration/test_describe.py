"""What the config alone says about a layer is what a worker finds when it builds the layer."""

import pytest

from tests.helpers.engine.engines import engine_config
from tests.helpers.rehearsal.stage import on_stage

WIDE = ["-dp=8", "--enable-expert-parallel"]


def _described(folder, flags):
    from vllm_kimi_plugin.integration import preflight, takeover
    from vllm_kimi_plugin.integration.describe import configured_layers
    from vllm_kimi_plugin.tools.rehearsal.run import rehearse_here

    seen, predicted = [], []
    describe, note_size = takeover.describe_layer, preflight.note_size
    takeover.describe_layer = lambda *arguments: seen.append(describe(*arguments)) or seen[-1]
    preflight.note_size = lambda *arguments: (
        predicted.extend(configured_layers(*arguments[:2])) or note_size(*arguments)
    )
    report = rehearse_here("h200", [str(folder), *flags], folder)
    assert seen, report.error
    return set(predicted), set(seen)


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        (["-tp=8", "--moe-backend=triton"], "user_kernel", "triton"),
        (["-tp=8", "--load-format=sharded_state"], "uncovered_feature", "weights saved in another kernel's layout"),
        ([*WIDE, "--all2all-backend=deepep_low_latency"], "padded_dispatch", "deepep_low_latency"),
    ],
    ids=["kernel", "load-format", "dispatch"],
)
def test_the_config_and_the_worker_agree(model, flags, field, value):
    predicted, built = on_stage("h200", _described, model("k2-int4"), flags)
    assert predicted == built
    assert [getattr(layer, field) for layer in built] == [value]


def _features_with_elastic_ep(folder):
    from vllm_kimi_plugin.integration.deployment import sizer_of
    from vllm_kimi_plugin.integration.describe import configured_layers

    config = engine_config(folder, *WIDE)
    config.parallel_config.enable_elastic_ep = True
    return {(layer.is_moe, layer.uncovered_feature) for layer in configured_layers(config, sizer_of(config))}


def test_elastic_expert_parallelism_sends_only_the_experts_to_stock(model):
    """From the config alone, since a rehearsal of it would wait for the other ranks."""
    found = on_stage("h200", _features_with_elastic_ep, model("k2-nvfp4"))
    assert found - {(False, None)} == {(True, "elastic expert parallelism")}
