"""Small tables in AITER's format, and an AITER that has them."""

import os
from unittest import mock

import pytest

from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import SHIPPED
from vllm_kimi_plugin.tuning.aiter_tables.table import (
    BLOCK_SCALE,
    COLUMNS,
    Key,
    read_tables,
)

PREDICTED = read_tables([SHIPPED / "predicted" / f"{BLOCK_SCALE.stem}.csv"])
NAMES = sorted({row["kernelName"] for key, row in PREDICTED.items() if key.gfx == "gfx942"})
N, K = 8192, 1024
HEADER = ",".join(COLUMNS)


def line(m, n=N, us=5.0, name=NAMES[0]):
    return f"gfx942,304,{m},{n},{K},ck,8,0,{us},{name},1.0,1.0,0.0"


def key(m):
    return Key("gfx942", 304, m, N, K)


@pytest.fixture(autouse=True)
def own_environment(tmp_path):
    with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=str(tmp_path / "cache")):
        yield


@pytest.fixture
def aiter_with(tmp_path):
    """An AITER that has every kernel of ours, for some other shape, and these rows."""

    def make(*lines, names=NAMES):
        configs = tmp_path / "checkout" / "aiter" / "configs"
        (configs / "model_configs").mkdir(parents=True, exist_ok=True)
        (configs.parent / "__init__.py").write_text("raise RuntimeError('importing AITER needs a GPU')")
        (configs / f"{BLOCK_SCALE.stem}.csv").write_text(
            "\n".join([HEADER, *(line(i + 1, 64, name=name) for i, name in enumerate(names))])
        )
        (configs / "model_configs" / f"x_{BLOCK_SCALE.stem}.csv").write_text("\n".join([HEADER, *lines]))
        return Aiter(configs.parent)

    return make
