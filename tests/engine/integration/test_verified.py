from unittest import mock

import pytest
import torch

from tests.helpers.selection import deployment, layer, select
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.kernels.config import Tile
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.tuning.profile import Measurement, Profile

DENSE, TUNED = layer(shape=LinearShape(128, 128)), Tile(512, 128, 4, 9)


class OneRank:
    def check(self, function, *arguments):
        return {0: function(*arguments)}


@pytest.mark.parametrize(
    ("failing", "has_tuned"), [(lambda _: False, True), (TUNED.__eq__, False), (lambda _: True, None)]
)
def test_a_profiles_config_that_fails_does_not_stop_a_named_backend(dry_run, monkeypatch, failing, has_tuned):
    from vllm_kimi_plugin.integration import verified

    def check_layer(_layout, _shape, schedule, *_others):
        if any(map(failing, schedule)):
            raise RuntimeError("out of shared memory")
        return 0.0

    monkeypatch.setattr(verified, "check_layer", check_layer)
    monkeypatch.setattr(verified, "decisions", mock.Mock())
    monkeypatch.setattr(verified, "Device", mock.Mock(**{"current.configs_to_check": tuple}))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    profile = Profile({(DENSE.format, DENSE.shape): {512: Measurement(TUNED, {"w4a8": 1.0})}})
    arguments = DENSE, select(DENSE, backend="w4a8"), deployment(profile=profile), torch.bfloat16, OneRank()
    if has_tuned is None:
        with pytest.raises(PluginError, match="cannot be met"):
            verified.verified_kernel(*arguments)
    else:
        kernel = verified.verified_kernel(*arguments)
        assert (TUNED in kernel.schedule, kernel.layout.portable) == (has_tuned, False)
