"""Failing and resuming, and the probes' marking, against a scripted server."""

import contextlib
import re
from dataclasses import dataclass, field

import pytest

from tests.helpers.fakes.scripted_server import scripted, setup_of
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.compare import run
from vllm_kimi_plugin.tools.compare.command import Command, Side
from vllm_kimi_plugin.tools.compare.probes import measure_recall, measure_tools
from vllm_kimi_plugin.tools.compare.record import SavedResults
from vllm_kimi_plugin.tools.compare.session import NotApplicableError, Session
from vllm_kimi_plugin.tools.compare.steps import CompareStep
from vllm_kimi_plugin.tools.server import Server


@dataclass
class Stage:
    """`faults` says what a step does in place of its work."""

    path: object
    faults: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    kernel: str = "plugin"
    is_well: bool = True

    def answer(self, route, _request):
        metrics = f'vllm_kimi_choice{{kind="k",format="f",backend="b",kernel="{self.kernel}",why=""}} 1\n'
        return (200 if self.is_well else 503), metrics if route == "/metrics" else {
            "data": [{"id": "M", "max_model_len": 9}]
        }

    @contextlib.contextmanager
    def serve(self, _model, _arguments, _variables, _seconds, log_path):
        self.is_well = True
        log_path.write_text("OutOfMemoryError: planted\n")
        self.step("start")
        with scripted(self.answer) as url:
            yield Server(None, url, log_path)

    def step(self, name):
        self.events.append(name)
        fault = self.faults.get(name)
        if isinstance(fault, BaseException):
            raise fault
        self.is_well = fault != "dies"
        return {"name": name}

    def run(self, **faults):
        self.faults, self.events = faults, []
        record, steps = (
            SavedResults.open(self.path, setup_of()),
            [CompareStep("", name, lambda _, n=name: self.step(n)) for name in "abc"],
        )
        run.run_side("plugin", Side(Command.parse(["M"]), {}), steps, record)
        return {name: result.get("error") for name, result in record.results["plugin"].items() if "error" in result}


@pytest.fixture
def stage(tmp_path, monkeypatch):
    stage = Stage(tmp_path / "results.json")
    monkeypatch.setattr(run, "serve", stage.serve)
    return stage


@pytest.mark.parametrize(
    ("fault", "events", "error"),
    [
        (PluginError("planted"), "start a b c", "planted"),
        ("dies", "start a b start c", "the server died: OutOfMemoryError: planted"),
    ],
)
def test_a_failed_step_costs_only_its_row_and_is_tried_again(stage, fault, events, error):
    assert (stage.run(b=fault, c=NotApplicableError("no")), stage.events) == ({"b": error}, events.split())
    assert (stage.run(), stage.events) == ({}, ["start", "b"])
    assert (stage.run(), stage.events) == ({}, [])


def test_it_resumes_after_an_interrupt_and_a_failed_start(stage):
    with pytest.raises(KeyboardInterrupt):
        stage.run(b=KeyboardInterrupt())
    assert stage.run(start=PluginError("planted")) == {"start": "planted"}
    assert (stage.run(), stage.events) == ({}, ["start", "b", "c"])


def test_rows_of_other_kernels_are_not_mixed_in(stage):
    stage.run(c=PluginError("planted"))
    stage.kernel = "another"
    assert "chose other kernels" in stage.run()["start"]
    assert stage.events == ["start"]


def test_only_a_side_without_results_may_change(stage, monkeypatch):
    stage.run(start=PluginError("a mistyped flag"))
    SavedResults.open(stage.path, setup_of("OTHER"))
    stage.run()
    stored = stage.path.read_text()
    assert SavedResults.open(stage.path, {**setup_of(), "baseline": {}}).is_done("plugin", "a")
    with pytest.raises(PluginError, match="differs in gpu"):
        SavedResults.open(stage.path, {**setup_of(), "gpu": "other"})
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(PluginError, match="differs in the plugin's command or variables"):
        SavedResults.open(stage.path, setup_of())
    assert stage.path.read_text() == stored


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1}'])
def test_a_record_that_cannot_be_read_is_kept(stage, text):
    stage.path.write_text(text)
    with pytest.raises(PluginError, match="cannot resume"):
        stage.run()
    assert stage.path.read_text() == text


def probe(measure, answer, max_model_len=10_000):
    with scripted(lambda route, request: (200, answer(route, request))) as url:
        command = Command.parse(["M", "--enable-auto-tool-choice"])
        return measure(Session(Server(None, url, None), command, "M", max_model_len))["answers"]


@pytest.mark.parametrize(("window", "right"), [(10**6, 10), (2048, 5)])
def test_recall_finds_a_model_that_sees_only_the_last_2048_tokens(window, right):
    def answer(route, request):
        words = request["prompt"].split()
        place = words[-2]
        found = re.search(rf"{place} is (\d+)", " ".join(words[-window:]))
        reply = {"choices": [{"text": f" {found[1] if found else 0}."}], "usage": {"prompt_tokens": len(words)}}
        return {"count": len(words)} if route == "/tokenize" else reply

    answers = probe(measure_recall, answer)
    assert [2048 < one["prompt_tokens"] < 10_000 for one in answers] == [True] * 10
    assert sum(one["right"] for one in answers) == right
    with pytest.raises(NotApplicableError, match="max-model-len"):
        probe(measure_recall, answer, max_model_len=2048)


@pytest.mark.parametrize(
    ("name", "arguments", "right"),
    [
        ("set_timer", '{"minutes": 25}', True),
        ("set_timer", '{"minutes": "25"}', False),
        ("set_timer", '{"minutes": 25', False),
        ("set_timer", "{}", False),
        ("set_timer", "[25]", False),
        ("set_alarm", '{"minutes": 25}', False),
        (None, None, False),
    ],
)
def test_a_tool_call_needs_its_name_and_its_arguments(name, arguments, right):
    calls = name and [{"function": {"name": name, "arguments": arguments}}]
    answers = probe(measure_tools, lambda *_: {"choices": [{"message": {"content": None, "tool_calls": calls}}]})
    assert [one["expected"] for one in answers if one["right"]] == ["set_timer"] * right
