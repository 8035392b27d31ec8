"""The `vllm serve` commands in the docs build. tests/docs runs the other commands."""

import shlex

import pytest

from tests.helpers.commands import HUB, of_kind
from tests.helpers.rehearsal.configs import checkpoint
from tests.helpers.rehearsal.stage import rehearse


@pytest.mark.parametrize("command", of_kind("GPU server"))
def test_the_server_builds(command, tmp_path):
    _, _, repository, *flags = shlex.split(command)
    report = rehearse("mi325x", checkpoint(HUB[repository], tmp_path), *flags)
    assert report.starts, report.error
