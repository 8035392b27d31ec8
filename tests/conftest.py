"""A process either interprets Triton or compiles it. Only `pytest tests/gpu` compiles."""

from pathlib import Path

import pytest

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.hardware import NAMED_GPUS

GPU_TESTS = Path(__file__).parent / "gpu"


def pytest_configure(config):
    paths = [(config.invocation_params.dir / argument.split("::")[0]).resolve() for argument in config.args]
    if all(path.is_relative_to(GPU_TESTS) for path in paths):
        return
    from vllm_kimi_plugin.dryrun.environment import enter_dry_run

    enter_dry_run()
    from vllm_kimi_plugin.dryrun.interpreter import fix_interpreter

    fix_interpreter()


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    for name in settings.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(settings.DATA_DIR, str(tmp_path / "data"))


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
