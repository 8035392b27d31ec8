"""Profiles by card, and `vllm-kimi profile`."""

import json
import shutil

import pytest

from tests.helpers.profiles import GPU, LAYERS, MEASUREMENT, SHAPE, VERSION_1
from vllm_kimi_plugin.settings import DATA_DIR, data_folder
from vllm_kimi_plugin.tools.profiles import record_measurement
from vllm_kimi_plugin.tuning import profile
from vllm_kimi_plugin.tuning.profile import Profile, card_of, load_profile, record_race

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
RACE, TIMES = ("mxfp4", SHAPE, "fp8"), {1: {"w4a8": 1.0, "humming": 2.0}}


@pytest.mark.parametrize(
    ("card", "names"),
    [
        ("h100", ["h100", H100]),
        ("h100-nvl", ["NVIDIA H100 NVL"]),
        ("h100-pcie", ["NVIDIA H100 PCIe"]),
        ("h200", [H200]),
        ("gh200", ["NVIDIA GH200 480GB"]),
        ("mi300x", ["AMD Instinct MI300X", "AMD_Instinct_MI300X_HF", "AMD Instinct MI300X VF"]),
        ("mi325x", ["AMD Instinct MI325X", "AMD_Instinct_MI325X"]),
        (None, ["", "AMD Radeon Graphics"]),
    ],
)
def test_each_spelling_of_a_card(card, names):
    assert set(map(card_of, names)) == {card}


def test_a_profile_counts_for_its_card_and_one_with_none_for_all(tmp_path, monkeypatch):
    record_race(tmp_path, GPU, H100, RACE, TIMES)
    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, MEASUREMENT, H100)
    assert load_profile(tmp_path, GPU, "h100") == Profile(LAYERS, races={RACE: TIMES})
    assert load_profile(tmp_path, GPU, H200) == load_profile(tmp_path, GPU) == Profile()

    other = MEASUREMENT._replace(microseconds={"w4a8": 9.0})
    record_measurement(tmp_path, GPU, "mxfp4", SHAPE, 4, other)
    monkeypatch.setattr(profile, "SHIPPED", shutil.copytree(tmp_path / "profiles", tmp_path / "shipped"))
    for folder in (tmp_path, tmp_path / "another user"):
        assert [load_profile(folder, GPU, name).layers["mxfp4", SHAPE][4] for name in (H100, H200)] == [
            MEASUREMENT,
            other,
        ]


@pytest.fixture
def exported(cli, tmp_path, monkeypatch):
    """From one machine. The data folder is then another's."""
    record_race(data_folder(), GPU, H100, RACE, TIMES)
    record_measurement(data_folder(), GPU, "mxfp4", SHAPE, 4, MEASUREMENT, H200)
    path = tmp_path / "the fleet.json"
    assert [row["card"] for row in cli("profile", "export", path)] == ["h100", "h200"]
    monkeypatch.setenv(DATA_DIR, str(tmp_path / "another machine"))
    return path


def test_import_adds_to_what_is_there(cli, exported):
    record_measurement(data_folder(), GPU, "mxfp4", SHAPE, 8, MEASUREMENT, H200)
    text = json.dumps(json.loads(exported.read_text()), indent=1)
    exported.write_bytes(f"\ufeff{text}".replace("\n", "\r\n").encode())
    assert [row["outcome"] for row in cli("profile", "import", exported)] == ["added", "merged"]
    assert load_profile(data_folder(), GPU, H100) == Profile(races={RACE: TIMES})
    assert load_profile(data_folder(), GPU, H200) == Profile({("mxfp4", SHAPE): dict.fromkeys((4, 8), MEASUREMENT)})
    rows = cli("profile", "list")
    assert [(row["tuned"], row["raced"], row["problem"]) for row in rows] == [(0, 1, None), (1, 0, None)]


def test_times_of_another_variant_never_replace_those_that_hold_here(cli, exported):
    here = {1: {"adaptive": 7.0, "humming": 8.0}}
    record_race(data_folder(), GPU, H100, RACE, here)
    record_measurement(data_folder(), GPU, "mxfp4", SHAPE, 8, MEASUREMENT, H200)
    exported.write_text(exported.read_text().replace(profile.variant_for(GPU), "another"))
    assert [row["problem"] for row in cli("profile", "import", exported)] == ['it timed the kernels as "another"'] * 2
    assert load_profile(data_folder(), GPU, H100) == Profile(races={RACE: here})
    assert load_profile(data_folder(), GPU, H200) == Profile({("mxfp4", SHAPE): {8: MEASUREMENT}})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"card": "h200"', '"card": "../h200"', "its card is"),
        ('"torch": "', '"torch": "/../', "its versions are"),
        ('"units": 132', '"units": "132"', "out of range"),
        ('"arch": "sm90"', '"arch": "sm80"', "its arch is"),
        ('"humming": 3.0', '"humming": -3.0', "out of range"),
        ('"precision": "fp8"', '"precision": "fp4"', "unknown precision"),
        ('"measurements"', '"rows"', "it lacks 'measurements'"),
        ('{"version": 1,', '{"version": 2,', "its version is 2"),
        ("]}]}", "", "Expecting"),
    ],
)
def test_one_fault_and_nothing_is_imported(cli, exported, old, new, cause):
    exported.write_text(exported.read_text().replace(old, new))
    assert cause in cli("profile", "import", exported, fails=True)
    assert not data_folder().exists()


def test_a_released_profile_travels_whole(cli, tmp_path):
    key = {"arch": "sm90", "kernel_revision": 1, "units": 132, "versions": profile.installed_versions()}
    released, source = {"version": 1, **key, "measurements": [json.loads(VERSION_1)]}, tmp_path / "released.json"
    source.write_text(json.dumps(released))
    assert [cli("profile", "import", source)[0]["outcome"] for _ in range(2)] == ["added", "kept"]
    assert load_profile(data_folder(), GPU, H200).layers == LAYERS
    assert "other kernels" in cli("profile", "export", tmp_path / "out.json")[0]["problem"]
    assert json.loads((tmp_path / "out.json").read_text())["profiles"] == [released]


def test_what_cannot_be_listed_or_exported_is_named(cli, tmp_path):
    assert "has no profiles" in cli("profile", "list", as_json=False)
    assert "no profile to export" in cli("profile", "export", tmp_path / "out.json", fails=True)
    assert "cannot read" in cli("profile", "import", tmp_path / "missing.json", fails=True)
    record_race(data_folder(), GPU, H100, RACE, TIMES)
    broken = data_folder() / "profiles" / "broken.json"
    broken.write_text("[]")
    assert "it cannot be read" in cli("profile", "list", as_json=False)
    assert "is one of the profiles" in cli("profile", "export", broken, fails=True)
    assert len(cli("profile", "export", tmp_path / "out.json")) == 1
