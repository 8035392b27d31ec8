"""Serve one side, and take the steps that it still lacks."""

from collections.abc import Sequence

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.children import failure_of
from vllm_kimi_plugin.tools.compare.command import Side
from vllm_kimi_plugin.tools.compare.record import ELSEWHERE, ERROR, SERVER, SKIPPED, SavedResults
from vllm_kimi_plugin.tools.compare.session import NotApplicableError, Result, Session
from vllm_kimi_plugin.tools.compare.steps import CompareStep
from vllm_kimi_plugin.tools.progress import progress, say
from vllm_kimi_plugin.tools.server import serve

START = "start"
"""Stands for a step's name where a server did not start."""
_START_SECONDS = 4 * 3600
"""It may have a terabyte to download. A server that fails ends by itself."""


def kernels_of(facts: Result) -> set[tuple[str, ...]]:
    samples = facts["gauges"].get("choice", [])
    return {(one["kind"], one["format"], one["backend"], one["kernel"]) for one in samples}


def _note_facts(name: str, session: Session, record: SavedResults) -> None:
    facts = session.facts()
    if not facts["gauges"]:
        raise PluginError("the server has none of the plugin's gauges. Does VLLM_PLUGINS leave out vllm_kimi?")
    if record.has_measured(name) and kernels_of(facts) != kernels_of(record.results[name][SERVER]):
        raise PluginError(f"the server chose other kernels than for the results in {record.path}. {ELSEWHERE}")
    record.save(name, SERVER, facts)


def _attempt(step: CompareStep, session: Session) -> Result:
    try:
        return step.measure(session)
    except NotApplicableError as reason:
        return {SKIPPED: str(reason)}
    except PluginError as error:
        return {ERROR: str(error)}


def run_side(name: str, side: Side, steps: Sequence[CompareStep], record: SavedResults) -> None:
    """Serve one side, and take the steps that it lacks. If a step brings the server down, start another."""
    pending = [step for step in steps if not record.is_done(name, step.name)]
    record.results[name].pop(START, None)
    if kept := len(steps) - len(pending):
        say(f"{name}: {kept} of {len(steps)} steps are done already")
    while pending:
        log_path = record.path.with_name(f"{name}.log")
        say(f"{name}: starting vllm serve, with its log in {log_path}")
        command, variables = side.command, {**side.command.variables(), **side.variables}
        try:
            with serve(command.model, command.arguments, variables, _START_SECONDS, log_path) as server:
                session = Session.open(server, command)
                _note_facts(name, session, record)
                for step in progress(list(pending), name):
                    say(f"{name}: {step.name} ({len(steps) - len(pending) + 1} of {len(steps)})")
                    result, is_well = _attempt(step, session), server.is_well()
                    if not is_well:
                        result = {ERROR: f"the server died: {failure_of(server.log())}"}
                    record.save(name, pending.pop(0).name, result)
                    if ERROR in result:
                        say(f"{name}: {step.name} FAILED: {result[ERROR]}")
                    if not is_well:
                        break
        except PluginError as error:
            record.save(name, START, {ERROR: str(error)})
            say(f"{name}: FAILED: {error}")
            return
