from unittest import mock

import pytest
import torch

from tests.helpers.selection import deployment, layer, select
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.kernels.config import Tile
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.tuning.profile import Measurement, Profile

DENSE, TUNED = layer(shape=LinearShape(128, 128)), Tile(512, 128, 4, 9)
PROFILE = Profile({(DENSE.format, DENSE.shape): {512: Measurement(TUNED, {"w4a8": 1.0})}})


class OneRank:
    def check(self, function, *arguments):
        return {0: function(*arguments)}


@pytest.fixture
def verified(dry_run, monkeypatch):
    """The module, with a self-check that passes and remembers what it was asked."""
    from vllm_kimi_plugin.integration import verified

    monkeypatch.setattr(verified, "check_layer", mock.Mock(return_value=0.0))
    monkeypatch.setattr(verified, "decisions", mock.Mock())
    monkeypatch.setattr(verified, "Device", mock.Mock(**{"current.configs_to_check": tuple}))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    return verified


def test_batch_invariance_takes_no_tuned_tile(verified):
    repeatable = deployment(profile=PROFILE, repeatable=True)
    kernel = verified.verified_kernel(DENSE, select(DENSE, backend="w4a8"), repeatable, torch.bfloat16, OneRank())
    assert len(set(kernel.schedule)) == 1
    assert TUNED not in kernel.schedule


@pytest.mark.parametrize("dispatch", [None, "deepep_v2", "deepep_low_latency"])
def test_the_self_check_covers_the_batched_format_where_it_will_serve(verified, dispatch):
    experts = layer(padded_dispatch=dispatch)
    verified.verified_kernel(experts, select(experts), deployment(), torch.bfloat16, OneRank())
    checked = [(call.args[0].backend, call.args[-1]) for call in verified.check_layer.call_args_list]
    assert sorted(checked) == [(backend, dispatch == "deepep_low_latency") for backend in ("w4a16", "w4a8")]


@pytest.mark.parametrize(
    ("failing", "has_tuned"), [(lambda _: False, True), (TUNED.__eq__, False), (lambda _: True, None)]
)
def test_a_profiles_config_that_fails_does_not_stop_a_named_backend(verified, failing, has_tuned):
    def check_layer(_layout, _shape, schedule, *_others):
        if any(map(failing, schedule)):
            raise RuntimeError("out of shared memory")
        return 0.0

    verified.check_layer.side_effect = check_layer
    arguments = DENSE, select(DENSE, backend="w4a8"), deployment(profile=PROFILE), torch.bfloat16, OneRank()
    if has_tuned is None:
        with pytest.raises(PluginError, match="cannot be met"):
            verified.verified_kernel(*arguments)
    else:
        kernel = verified.verified_kernel(*arguments)
        assert (TUNED in kernel.schedule, kernel.layout.portable) == (has_tuned, False)
