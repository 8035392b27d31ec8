import json

import pytest

from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile
from vllm_kimi_plugin.tuning import profile
from vllm_kimi_plugin.tuning.profile import Measurement, load_profile, profile_path, record_measurement
from vllm_kimi_plugin.tuning.workloads import WORKLOADS

GPU, SHAPE = NAMED_GPUS["h100"], WORKLOADS["v4-tp8"]
MEASUREMENT = Measurement(
    MoEConfig(Tile(16, 64, 4, 5, 1, 8), Tile(16, 128, 4, 3, 2), False), {"w4a8": 2.0, "humming": 3.0}
)
# As format version 1 stores it. Every later version must read this.
VERSION_1 = """{"format": "mxfp4", "shape": [256, 6, 4096, 256, [10.0, null, null], 1], "tokens": 4,
"config": [[16, 64, 4, 5, 1, 8, 1, null], [16, 128, 4, 3, 2, 1, 1, null], false],
"us": {"w4a8": 2.0, "humming": 3.0}}"""
LAYERS = {("mxfp4", SHAPE): {4: MEASUREMENT}}


@pytest.fixture
def saved(tmp_path):
    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    return profile_path(tmp_path, GPU)


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(profile.logger, "warning", lambda message, *values: messages.append(message % values))
    return messages


def test_round_trip_in_format_1(tmp_path, saved):
    stored = json.loads(saved.read_text())
    assert (stored["version"], stored["measurements"]) == (1, [json.loads(VERSION_1)])
    assert load_profile(tmp_path, GPU).layers == LAYERS
    assert load_profile(tmp_path, Gpu(GPU.arch, 114)).layers == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"measurements"', '"'),
        ('"kernel_revision": 1', '"kernel_revision": 0'),
        ("[16, 64,", "[16, 48,"),
        ("2.0", "NaN"),
        ('"version": 1', '"version": 2'),
    ],
)
def test_a_corrupt_or_foreign_profile_is_ignored_and_kept(tmp_path, saved, warnings, old, new):
    text = saved.read_text().replace(old, new)
    saved.write_text(text)
    assert load_profile(tmp_path, GPU).layers == {}
    assert str(saved) in warnings[0]
    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    assert saved.with_suffix(".ignored").read_text() == text


def test_other_versions_void_the_users_profile_but_not_a_shipped_one(tmp_path, saved, warnings, monkeypatch):
    monkeypatch.setattr(profile, "installed_versions", lambda: {"torch": "9"})
    assert load_profile(tmp_path, GPU).layers == {}
    assert "its versions is" in warnings[0]
    monkeypatch.setattr(profile, "SHIPPED", saved.parent)
    assert load_profile(tmp_path / "another user", GPU).layers == LAYERS
