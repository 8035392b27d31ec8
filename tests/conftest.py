"""A process either interprets Triton or compiles it. It compiles if given only the folders in COMPILING."""

import json
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.emulator.delegate import Delegate
from tests.release.reports import released
from vllm_kimi_plugin import settings
from vllm_kimi_plugin.hardware import NAMED_GPUS

COMPILING = [Path(__file__).parent / name for name in ("gpu", "emulator", "ptx")]


def pytest_configure(config):
    paths = [(config.invocation_params.dir / argument.split("::")[0]).resolve() for argument in config.args]
    if all(any(path.is_relative_to(folder) for folder in COMPILING) for path in paths):
        return
    config.pluginmanager.register(Delegate(COMPILING[1:]))
    from vllm_kimi_plugin.dryrun.environment import enter_dry_run

    enter_dry_run()
    from vllm_kimi_plugin.dryrun.interpreter import fix_interpreter

    fix_interpreter()


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    for name in settings.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(settings.DATA_DIR, str(tmp_path / "data"))


@pytest.fixture(autouse=True)
def _no_plans():
    """A plan would keep another test's planted fault, or hide this one's."""
    if plan := sys.modules.get("vllm_kimi_plugin.kernels.plan"):
        plan.plan_for.cache_clear()


@pytest.fixture(params=["h100", "mi300x", "mi355x"])
def gpu(request):
    return NAMED_GPUS[request.param]


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Tiny checkpoints by scheme, each made once."""
    from functools import cache

    from vllm_kimi_plugin.demo.checkpoint import make_checkpoint

    return cache(lambda scheme, *args: make_checkpoint(tmp_path_factory.mktemp(scheme), scheme, *args))


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its JSON report, or with `fails` its one line of error."""
    from vllm_kimi_plugin.cli.main import main

    def run(*arguments, fails=False, as_json=True):
        capsys.readouterr()
        status = main([*map(str, arguments), *["--json"] * as_json])
        out, error = capsys.readouterr()
        assert bool(status) == fails, error
        assert not fails or error.count("\n") == 1
        return error if fails else released(arguments, json.loads(out)) if as_json else out

    return run


@pytest.fixture
def dry_run(monkeypatch):
    """This process as a dry run's worker on an H100."""
    import vllm_kimi_plugin

    monkeypatch.setenv(settings.DRY_RUN, "h100")
    vllm_kimi_plugin.register()
    import_module("vllm.envs").disable_envs_cache()
    import_module("vllm.model_executor.model_loader")  # Brings the dry run's FP8 kernels.
