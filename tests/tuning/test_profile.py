import json
from dataclasses import replace

import pytest

from tests.helpers.profiles import GPU, LAYERS, MEASUREMENT, SHAPE, VERSION_1
from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.hopper import assemblers
from vllm_kimi_plugin.kernels.schedule import AdaptiveSchedule
from vllm_kimi_plugin.tools.profiles import record_measurement
from vllm_kimi_plugin.tuning import profile
from vllm_kimi_plugin.tuning.profile import load_profile, profile_path

VERSION_2 = """{"format": "mxfp4", "shape": [256, 6, 4096, 256, [10.0, null, null], 1], "tokens": 4,
"config": [[16, 64, 4, 5, 1, 8, 1, null, 0, 1, false], [16, 128, 4, 3, 2, 1, 1, null, 0, 1, false], false, false],
"us": {"w4a8": 2.0, "humming": 3.0}}"""


@pytest.fixture
def saved(tmp_path):
    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    return profile_path(tmp_path, GPU)


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(profile.logger, "warning", lambda message, *values: messages.append(message % values))
    return messages


def test_round_trip(tmp_path, saved):
    stored = json.loads(saved.read_text())
    added = {"exact_config": None, "variant": profile.variant_for(GPU)}
    assert (stored["version"], stored["measurements"]) == (3, [json.loads(VERSION_2) | added])
    assert load_profile(tmp_path, GPU).layers == LAYERS
    assert load_profile(tmp_path, Gpu(GPU.arch, 114)).layers == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"measurements"', '"'),
        ('"kernel_revision": 4', '"kernel_revision": 0'),
        ("[16, 64,", "[16, 48,"),
        ("2.0", "NaN"),
        (json.dumps(profile.variant_for(GPU)), "[]"),
        ('"version": 3', '"version": 4'),
        ('"exact_config": null', '"exact_config": [16, 48, 4, 2]'),
        ('"exact_config": null', '"exact_config": [[16, 64, 4, 2], [16, 64, 4, 2], true]'),
        ("false], false, false", 'false], "false", false'),
        ("false], false, false", "false], false, 0"),
        ("1, null, 0", "1, false, 0"),
        ("[16, 64,", f"[{2**40}, 64,"),
        ("2.0", "true"),
        ("2.0", "9" * 400),
        ('"tokens": 4', '"tokens": 4.0'),
        ("null, 0, 1, false], false", "null, 0, 2, false], false"),
        ("[16, 128, 4, 3, 2, 1, 1, null, 0, 1, false], false, false", "[16, 16, 4, 3, 1, 2], false, true"),
    ],
)
def test_a_corrupt_or_foreign_profile_is_ignored_and_kept(tmp_path, saved, warnings, old, new):
    text = saved.read_text().replace(old, new)
    saved.write_text(text)
    assert load_profile(tmp_path, GPU).layers == {}
    assert str(saved) in warnings[0]
    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    assert saved.with_suffix(".ignored").read_text() == text


def test_no_profile_that_was_set_aside_is_ever_lost(tmp_path, saved):
    texts = [saved.read_text().replace('"version": 3', f'"version": {version}') for version in (4, 5, 6)]
    for text in texts:
        saved.write_text(text)
        record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    assert sorted(path.read_text() for path in saved.parent.glob("*.ignored")) == texts


@pytest.mark.parametrize("damage", ["empty", "huge", "folder", "dangling"])
def test_a_file_that_cannot_be_read_is_a_warning(tmp_path, saved, warnings, damage):
    saved.unlink()
    if damage == "folder":
        saved.mkdir()
    elif damage == "dangling":
        saved.symlink_to("gone")
    else:
        with saved.open("w") as file:
            file.truncate(2**34 * (damage == "huge"))
    assert load_profile(tmp_path, GPU).layers == {}
    assert [str(saved) in warning for warning in warnings] == [True]


def test_a_data_folder_that_cannot_be_listed_has_no_profile(tmp_path):
    assert load_profile(tmp_path / ("x" * 300), GPU).layers == {}


def test_other_versions_void_the_users_profile_but_not_a_shipped_one(tmp_path, saved, warnings, monkeypatch):
    monkeypatch.setattr(profile, "installed_versions", lambda: {"torch": "9"})
    assert load_profile(tmp_path, GPU).layers == {}
    assert "its versions is" in warnings[0]
    monkeypatch.setattr(profile, "SHIPPED", saved.parent)
    assert load_profile(tmp_path / "another user", GPU).layers == LAYERS


def test_exact_configs_are_stored_and_used(tmp_path):
    exact = MEASUREMENT.config._replace(unsorted=True)
    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT._replace(exact_config=exact))
    defaults = AdaptiveSchedule(TOKEN_BUCKETS, TOKEN_BUCKETS, 682)
    schedule = load_profile(tmp_path, GPU).schedule("mxfp4", SHAPE, defaults)
    assert (schedule.exact[1:4], schedule.fp8[2], schedule.exact_tokens) == ((2, exact, 8), MEASUREMENT.config, 682)


@pytest.mark.parametrize(("version", "row"), [(1, VERSION_1), (2, VERSION_2)], ids=["1", "2"])
def test_a_released_profile_opens_whole_and_its_w4a8_decides_nothing(tmp_path, warnings, version, row):
    times = {"w4a8": 2.0, "marlin": 4.0, "humming": 3.0}
    rows = [{**json.loads(row), "tokens": tokens, "us": times} for tokens in TOKEN_BUCKETS]
    versions = profile.installed_versions()
    key = {"arch": "sm90", "kernel_revision": version, "units": 132, "versions": versions}
    path = tmp_path / "profiles" / f"sm90-132-r{version}-{'-'.join(map(''.join, versions.items()))}.json"
    path.parent.mkdir()
    race = {"format": "mxfp4", "shape": rows[0]["shape"], "precision": "fp8", "us": {"16": times}}
    races = {"races": [race]} if version > 1 else {}
    path.write_text(text := json.dumps({"version": version, **key, "measurements": rows, **races}))

    loaded, defaults = load_profile(tmp_path, GPU), tuple(TOKEN_BUCKETS)
    assert loaded.layers == {("mxfp4", SHAPE): dict.fromkeys(TOKEN_BUCKETS, MEASUREMENT._replace(microseconds=times))}
    assert list(loaded.races.values()) == [{16: times}] * len(races)
    assert loaded.raced_times("mxfp4", SHAPE, "fp8") == ({16: {"marlin": 4.0, "humming": 3.0}} if races else {})
    assert loaded.ranking("mxfp4", SHAPE) == ["humming", "marlin"]
    assert loaded.schedule("mxfp4", SHAPE, defaults) == defaults
    assert profile.user_profile(tmp_path, GPU).layers == {}
    assert ["kernels have changed" in warning for warning in warnings] == [True]

    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    assert path.read_text() == text
    assert load_profile(tmp_path, GPU) == replace(loaded, layers=LAYERS, outdated=set())


def test_times_of_another_variant_decide_nothing_and_are_not_mixed_with_new_ones(tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(assemblers, "_driver_loads", lambda _ptxas: True)
    times, race = {"adaptive": 2.0, "humming": 3.0}, ("mxfp4", SHAPE, "fp8")
    for tokens in TOKEN_BUCKETS:
        record_measurement(tmp_path, GPU, "mxfp4", SHAPE, tokens, MEASUREMENT)
    profile.record_race(tmp_path, GPU, "", race, {1: times})
    loaded = load_profile(tmp_path, GPU)
    assert (loaded.raced_times(*race), loaded.ranking("mxfp4", SHAPE), warnings) == (
        {1: times},
        ["w4a8", "humming"],
        [],
    )

    monkeypatch.setattr(assemblers, "_driver_loads", lambda _ptxas: False)
    loaded = load_profile(tmp_path, GPU)
    assert loaded.raced_times(*race)[1] == loaded.tuned_times("mxfp4", SHAPE)[1] == {"humming": 3.0}
    assert 'as "overlapping, ptxas 13.3", and here they run as "waiting after each step' in warnings[0]

    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT)
    profile.record_race(tmp_path, GPU, "", race, {1: times})
    loaded = load_profile(tmp_path, GPU)
    assert (loaded.layers, loaded.outdated, loaded.raced_times(*race), len(warnings)) == (LAYERS, set(), {1: times}, 1)
