"""A process either interprets Triton or compiles it. It compiles for the folders in COMPILING."""

import gc
import json
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.release.reports import released
from vllm_kimi_plugin import settings
from vllm_kimi_plugin.hardware import NAMED_GPUS

ROOT = Path(__file__).parents[1]
COMPILING = [ROOT / "tests" / name for name in ("compiled", "gpu")]

pytest.register_assert_rewrite("tests.helpers")


def pytest_configure(config):
    import_module("tests.helpers.startup.sitecustomize")
    # The plugin's children do not import from the working directory, and some of them run the tests' helpers.
    ours = str(ROOT), str(ROOT / "tests" / "helpers" / "startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*ours, os.environ.get("PYTHONPATH"))))
    paths = [(config.invocation_params.dir / argument.split("::")[0]).resolve() for argument in config.args]
    compiles = [any(path.is_relative_to(folder) for folder in COMPILING) for path in paths]
    if all(compiles):
        return
    if any(compiles):
        raise pytest.UsageError("tests/compiled and tests/gpu compile Triton, so run them apart from the other tests")
    from vllm_kimi_plugin.tools.dryrun.environment import enter_dry_run

    enter_dry_run()
    from vllm_kimi_plugin.tools.dryrun.interpreter import fix_interpreter

    fix_interpreter()


def pytest_sessionfinish():
    gc.freeze()  # pytest collects several times on its way out.


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    for name in settings.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(settings.DATA_DIR, str(tmp_path / "data"))


@pytest.fixture(autouse=True)
def _no_recordings():
    """A recording would keep another test's planted fault, or hide this one's."""
    if replay := sys.modules.get("vllm_kimi_plugin.kernels.launch.replay"):
        replay.recording_for.cache_clear()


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

    from vllm_kimi_plugin.tools.demo.checkpoint import make_checkpoint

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
    import_module("vllm_kimi_plugin.tools.dryrun.fp8_kernels").register_fp8_references()
