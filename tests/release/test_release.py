"""What each release promised still holds. make.py wrote each one's folder with that release's code."""

import html
import inspect
import json
import logging
import re
import shutil
import subprocess
import sys
from enum import EnumType
from importlib import import_module, metadata

import pytest
import torch

from tests.release import program, program_2, surface
from tests.release.make import HERE, MEASURED_WITH, RACE, RELEASES, ROWS
from tests.release.reports import REPORTS, missing_keys
from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.main import _parser
from vllm_kimi_plugin.formats.dialects.compressed_tensors import KIMI_K3
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.integration.loading.ledger import Ledger
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.kernels.config import Tile
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.selection.attention import AttentionRequest
from vllm_kimi_plugin.selection.memory import Sizer
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.tools.analysis.static import KernelReport
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tools.compare.page import render_page
from vllm_kimi_plugin.tools.compare.record import SavedResults
from vllm_kimi_plugin.tools.compare.report import make_report
from vllm_kimi_plugin.tools.compare.steps import plan_steps
from vllm_kimi_plugin.tools.planner.planner import Planner
from vllm_kimi_plugin.tuning import profile
from vllm_kimi_plugin.tuning.aiter_tables.table import BLOCK_SCALE, imported_path
from vllm_kimi_plugin.tuning.attempts import read_attempt

DELETED = {
    "comparison.run": "Progress",
    "demo.quantize": "save_quantized",
    "demo.server": "parse_choices",
    "dryrun.parallel": "add_uneven_collectives allow_eplb route_to_replicas time_events",
    "integration.decisions": "forget",
    "integration.describe": "left_to_auto",
}
"""No release promised these. What does their work now has another shape, so the table cannot map them to it."""


@pytest.fixture(params=RELEASES)
def release(request):
    return HERE / request.param


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def as_released(now, released):
    """Without the keys that have been added since."""
    return {key: as_released(now[key], one) for key, one in released.items()} if isinstance(released, dict) else now


def takes_the_same_calls(released, now):
    """Each argument keeps its name and place, none becomes required, and new ones are optional."""
    (old, old_named), (new, new_named) = (
        ([name for name in part.split(", ") if name] for part in text.partition("*, ")[::2]) for text in (released, now)
    )
    in_place = len(new) >= len(old) and all(b in (a, f"{a}=") for a, b in zip(old, new, strict=False))
    added = {*new[len(old) :], *new_named}
    by_name = all({name, f"{name}="} & added for name in old_named)
    return in_place and by_name and all(name.endswith("=") or "*" in name for name in added - set(old_named))


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("a, b=, d=, *, c, e=", True),
        ("a=, b=, c=", True),
        ("b=, a=, *, c", False),
        ("a, b, *, c", False),
        ("a, *, b=, c", False),
        ("a, b=", False),
        ("a, b=, *, c, d", False),
    ],
)
def test_what_counts_as_the_same_call(now, holds):
    assert takes_the_same_calls("a, b=, *, c", now) == holds


def objection_to(name, released):
    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    owner = import_module(f"vllm_kimi_plugin.{module}")
    for part in owners:
        owner = getattr(owner, part)
    if not hasattr(owner, last):
        # A field without a default is no attribute of the class.
        return None if owners and last in inspect.get_annotations(owner) else "is gone"
    # An enum's parameters are Python's own, and differ between its versions.
    if released is None or isinstance(getattr(owner, last), EnumType):
        return None
    now = surface.parameters(getattr(owner, last))
    return None if now is not None and takes_the_same_calls(released, now) else f"took ({released}), and takes ({now})"


def test_functions_classes_and_arguments(release):
    assert {
        name: why for name, released in read(release, "names").items() if (why := objection_to(name, released))
    } == {}


def test_every_old_path_is_the_module_at_the_new_one():
    """In a process of its own, where no module has been imported under its new path yet."""
    command = [sys.executable, HERE / "old_paths.py", *(HERE / release / "modules.json" for release in RELEASES)]
    lost = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    assert lost == {f"vllm_kimi_plugin.{module}": sorted(names.split()) for module, names in DELETED.items()}


def test_commands_and_flags(release):
    flags, now = (
        {name: one for name, one in read(release, "interface").items() if name.startswith("vllm-kimi")},
        surface.flags(_parser()),
    )
    for name, (count, is_required, choices) in flags.items():
        assert now[name][0] == count, name
        assert now[name][1] <= is_required, name
        assert not now[name][2] or (choices and set(choices) <= set(now[name][2])), name
    commands = {name.rpartition(" ")[0] for name in flags}
    assert [name for name in now.keys() - flags if now[name][1] and name.rpartition(" ")[0] in commands] == []


def test_variables_and_their_values(release):
    for name, values in read(release, "interface")["variables"].items():
        assert name in settings.VARIABLES
        for value in values:
            assert settings.read_variable(name, {name: value}) == value
    overlays = read(release, "interface")["overlays"]
    assert settings.read_settings({"VLLM_KIMI_DISABLED_OVERLAYS": ",".join(overlays)}).disabled_overlays == set(
        overlays
    )


def test_entry_points(release):
    installed = metadata.distribution("vllm-kimi-plugin").entry_points
    for group, entries in read(release, "interface")["entry points"].items():
        for name, target in entries.items():
            [entry] = installed.select(group=group, name=name)
            assert (entry.value, callable(entry.load())) == (target, True)


def test_the_log_line(monkeypatch, caplog):
    monkeypatch.setattr(decisions, "logger", logging.getLogger(__name__))
    caplog.set_level(logging.INFO)
    state.release()
    decisions.announce("MoE experts", "int4", settings.Backend.W4A8, "plugin", "why")
    state.release()
    assert caplog.messages == ["vllm-kimi: MoE experts: format=int4 backend=w4a8 kernel=plugin (why)"]


def test_json_keys(cli):
    """The fixture checks these, and those of every other test that runs a command."""
    assert cli("plan", HERE / "config.json", "--gpu=mi300x")["layers"]
    assert missing_keys(inspect.signature(KernelReport).parameters, REPORTS["bench --static"]) == []
    assert missing_keys({"layers": [{"kind": 0}]}, {"layers": REPORTS["plan"]["layers"]})[0] == "layers.format"


def leaves(value):
    return re.findall(r'"[^"]*"|[\w.+-]+', json.dumps(value))


@pytest.mark.parametrize("case", program.CASES, ids="-".join)
def test_the_programs_layers(case, release):
    now, released = (
        [json.loads(leaf) for leaf in leaves(one)]
        for one in (program.layers(*case), read(release, "results")["-".join(case)])
    )
    assert now == pytest.approx(released, abs=2e-4)


def test_the_programs_planning(release):
    now = json.loads(json.dumps(program.planning(HERE / "config.json")))
    now["workloads"] = {name: now["workloads"][name] for name in read(release, "results")["planning"]["workloads"]}
    # `auto` has since learnt to read the same weights exactly in small batches.
    assert now == read(release, "results")["planning"] | {
        "backends": ["adaptive", *read(release, "results")["planning"]["backends"][1:]]
    }


def test_a_planner_learns_of_aiter_from_its_attention_request():
    """The first release's program tells it nowhere else."""
    model, gpu = describe_model(read(HERE, "config")), NAMED_GPUS["mi355x"]
    attention = AttentionRequest(gpu.arch, model.attention, model.heads, aiter_installed=True)
    planner = Planner(Sizer(model), Deployment(gpu, settings.Settings(), memory_bytes=2**38), attention)
    assert planner.deployed(Parallelism(8)).aiter_moe
    assert planner.as_stock().deployment.aiter_moe


@pytest.fixture
def data(monkeypatch, release):
    """A data folder as the release left it."""
    monkeypatch.setattr(profile, "installed_versions", lambda: MEASURED_WITH)
    return shutil.copytree(release / "stored", settings.data_folder())


def test_a_profile_opens_whole_and_survives_more_tuning(data):
    gpu, shape, [path] = NAMED_GPUS["h100"], WORKLOADS["k3-tp8"], (data / "profiles").glob("sm90-132-r*")
    before, loaded = path.read_bytes(), profile.load_profile(data, gpu)
    assert sum(map(len, loaded.layers.values())) == len(json.loads(before)["measurements"]) == 16
    config, times, *_ = loaded.layers["mxfp4", shape][512]
    assert (config.down, config.fused_sum) == (Tile(16, 128, 4, 3, max_registers=128), True)
    assert times == {"w4a8": 522, "humming": 532, "marlin": 542}
    # The w4a8 kernels have changed since, so their times are void.
    assert loaded.ranking("mxfp4", shape) == ["humming", "marlin"]

    profile.record_measurement(data, gpu, "int4", shape, 512, profile.Measurement(config, times))
    assert path.read_bytes() == before
    assert profile.load_profile(data, gpu).layers.keys() == {*loaded.layers, ("int4", shape)}


def test_imported_tables_open_whole_and_take_more_rows(data, cli, tmp_path):
    header, first, second = ROWS.splitlines()
    assert imported_path(BLOCK_SCALE).read_text() == ROWS
    (tmp_path / "more.csv").write_text(f"{header}\n{(more := first.replace(',16,', ',32,'))}\n")
    cli("tables", "import", tmp_path / "more.csv")
    assert imported_path(BLOCK_SCALE).read_text().splitlines() == [header, first, more, second]


def test_a_receipt_says_what_the_releases_did(tmp_path, release):
    receipt = Receipt.compare(torch.tensor([[0.0, 4.0]]), torch.tensor([[3.0, 4.0]]))
    Ledger(tmp_path / "receipt.json").expect(Layer(KIMI_K3, WORKLOADS["k3-tp8"]), "w4a8", "layers.1")(receipt)
    now, released = (json.loads((folder / "receipt.json").read_text()) for folder in (tmp_path, release / "stored"))
    assert now["version"] == released["version"]
    assert now["conversions"][0].items() >= released["conversions"][0].items()


def test_the_second_program():
    released, layers = read(HERE / "c17994a", "results"), program_2.layers()
    assert program_2.planning(HERE / "config.json") == released["planning 2"]
    assert layers["recorded"] == released["layers 2"]["recorded"]
    torch.testing.assert_close(*(torch.tensor(one["outputs"]) for one in (layers, released["layers 2"])))


@pytest.mark.parametrize("release", [HERE / "c17994a"], ids=["c17994a"])
class TestWhatOnlyTheSecondReleaseStored:
    def test_a_first_starts_race_and_its_record(self, data):
        loaded = profile.load_profile(data, NAMED_GPUS["h200"], "NVIDIA H200")
        assert loaded.races == {("int4", WORKLOADS["k2-tp8"], "fp8"): RACE}
        assert read_attempt(data / "attempt.json") == (132, "the GPU is busy", "host:0")

    def test_exported_profiles_import_whole(self, data, cli):
        shutil.rmtree(data / "profiles")
        rows = cli("profile", "import", data / "exported.json")
        assert [(row["card"], row["tuned"], row["raced"]) for row in rows] == [("h200", 0, 1), (None, 2, 0)]
        assert sum(map(len, profile.load_profile(data, NAMED_GPUS["h100"]).layers.values())) == 16

    def test_compares_results_give_the_same_report(self, data):
        stored, released = (read(data / "compare", name) for name in ("results", "report"))
        record = SavedResults.open(data / "compare" / "results.json", stored["setup"])
        assert record.results == stored["results"]
        report = json.loads(json.dumps(make_report(record, plan_steps([1, 4], 1024, 256, "sums", None))))
        assert released == as_released(released | report, released)
        assert released["findings"][0] in html.unescape(render_page(released))
