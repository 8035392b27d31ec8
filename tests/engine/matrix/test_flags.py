"""Each boolean flag of `vllm serve`, on Kimi K2.5. It takes some minutes."""

import argparse

import pytest

from tests.helpers.rehearsal.configs import checkpoint
from tests.helpers.rehearsal.stage import on_stage, rehearse
from vllm_kimi_plugin.tools.rehearsal.report import COULD_NOT_REHEARSE


def _boolean_flags():
    """Each in the form that differs from its default, or in both where vLLM decides later."""
    from vllm_kimi_plugin.tools.rehearsal.command import make_parser

    [commands] = [action for action in make_parser()._actions if action.dest == "subparser"]
    flags = []
    for action in commands.choices["serve"]._actions:
        names = [name for name in action.option_strings if name.startswith("--")]
        if isinstance(action, argparse.BooleanOptionalAction):
            flags += {True: names[1:2], False: names[:1]}.get(action.default, names[:2])
        elif isinstance(action, argparse._StoreTrueAction | argparse._StoreFalseAction):
            flags += names[:1]
    return flags


@pytest.mark.slow
def test_what_starts_without_the_plugin_starts_with_it_and_no_refusal_is_this_machines(tmp_path):
    flags, folder, faults = on_stage("mi300x", _boolean_flags), checkpoint("k2-int4", tmp_path), {}
    assert len(flags) > 80
    for flag in flags:
        report = rehearse("mi300x", folder, "-tp=8", flag)
        if not report.starts:
            print(flag, report.outcome, report.error)
            if (
                report.outcome == COULD_NOT_REHEARSE
                or rehearse("mi300x", folder, "-tp=8", flag, VLLM_PLUGINS="").starts
            ):
                faults[flag] = report.error
    # A rehearsal loads no image processor. serving/test_features.py starts an engine with this flag.
    assert set(faults) == {"--mm-encoder-only"}, faults
