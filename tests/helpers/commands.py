"""The commands that the docs show, by what it takes to run them."""

import re

import pytest

from tests.helpers.pages import PAGES, commands

HUB = {"moonshotai/Kimi-K2.5": "k2-int4", "deepseek-ai/DeepSeek-V4-Flash": "v4-mxfp4"}
# The first that matches decides.
KINDS = {
    # By test_demo.py, test_demo_chat.py and test_eval.py in tests/engine/cli, and by test_static.py in tests/compiled.
    "covered": r"vllm-kimi demo($| --chat )|for format|vllm-kimi bench --static --json",
    "needs data": r"vllm-kimi tables predict",
    "long": r"vllm-kimi (demo|eval|bench --static)|.*rehearse --gpu (h200|mi300x)|python3 -m benchmarks.host",
    "dry server": r"VLLM_KIMI_DRY_RUN=.* vllm serve",
    "client": r"curl |vllm-kimi check --server",
    "quick": r"vllm-kimi (plan|rehearse|check|profile|tables (coverage|import))|python3 -m benchmarks",
    "needs a GPU": r"vllm-kimi (bench|tune|compare|tables tune)",
    "GPU server": r"vllm serve",
    # These install, run the tests, or need a GPU, its results or a container runtime. Other tests cover their parts.
    "not run": r"pip |uv |uvx |export |kubectl |(\S+ )?docker |benchmarks/on_gpu|\.ci/|(python -m )?pytest",
}
SHOWN = {re.sub(r"^uv run (?!--)", "", one): output for text in PAGES.values() for one, output in commands(text)}


def kind_of(command):
    return next((kind for kind, pattern in KINDS.items() if re.match(pattern, command)), None)


def of_kind(kind, *marks):
    return [pytest.param(command, marks=marks, id=command[:70]) for command in SHOWN if kind_of(command) == kind]
