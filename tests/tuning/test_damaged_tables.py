"""A damaged table is refused by line when it is imported, and is only a warning to a server."""

import os
from unittest import mock

import pytest

from tests.helpers.aiter_tables import HEADER, NAMES, aiter_with, line, own_environment  # noqa: F401
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.aiter_tables.imports import import_table
from vllm_kimi_plugin.tuning.aiter_tables import merge
from vllm_kimi_plugin.tuning.aiter_tables.table import BLOCK_SCALE, PRESHUFFLED, imported_path, read_tables

STORED = f"{HEADER}\n{line(1)}\n{line(2)}\n"


def with_columns(text, columns):
    rows = [dict(zip(HEADER.split(","), row.split(","), strict=True)) for row in text.splitlines()]
    return "".join(",".join(row[column] for column in columns) + "\n" for row in rows)


@pytest.fixture
def load(tmp_path):
    def run(text):
        (tmp_path / "rows.csv").write_text(text)
        import_table(tmp_path / "rows.csv", None)
        return imported_path(BLOCK_SCALE).read_text()

    return run


@pytest.mark.parametrize("last", ["errRatio", "kernelName"])
def test_a_file_cut_off_anywhere_in_its_last_row_replaces_nothing(load, last):
    text = with_columns(STORED, sorted(HEADER.split(","), key=last.__eq__))
    assert load(text) == STORED
    for end in range(text.rindex("\n", 0, -1) + 2, len(text) - 1):
        if last == "errRatio" and text[end:] == ".0\n":
            continue  # It ends in "0", as a whole file may.
        with pytest.raises(PluginError, match=r"rows\.csv:3: (.*cut off|kernelName)"):
            load(text[:end])
    assert imported_path(BLOCK_SCALE).read_text() == STORED


@pytest.mark.parametrize("ratio", ["0.97", "0.051", "-1", "nan", "low"])
def test_a_kernel_that_gave_wrong_results_is_refused(load, ratio):
    with pytest.raises(PluginError, match=rf"rows\.csv:3: errRatio.*{ratio}"):
        load(STORED.removesuffix("0.0\n") + ratio + "\n")


def test_an_older_tuners_file_has_no_gfx_and_no_libtype(load, tmp_path):
    older = with_columns(STORED, [column for column in HEADER.split(",") if column not in ("gfx", "libtype")])
    assert load(older) == STORED
    # So it reads when the user's own variable names it.
    assert {row["libtype"] for row in read_tables([tmp_path / "rows.csv"]).values()} == {"ck"}
    with pytest.raises(PluginError, match="libtype must be"):
        load(older.replace(NAMES[0], "other"))


def test_an_empty_stored_table_takes_rows(load):
    load(STORED)
    imported_path(BLOCK_SCALE).write_text("")
    assert load(STORED) == STORED


@pytest.mark.parametrize("damage", ["cache", "empty", "cut off", "named", "source"])
def test_a_server_starts_on_aiters_own_table(aiter_with, load, tiny, tmp_path, monkeypatch, dry_run, damage):  # noqa: F811
    from vllm import EngineArgs

    from vllm_kimi_plugin.integration import preflight

    package, named = aiter_with().package, str(tmp_path / "gone.csv") if damage == "named" else None
    monkeypatch.syspath_prepend(package.parent)
    os.environ.update({"VLLM_KIMI_DRY_RUN": "mi300x"}, **({BLOCK_SCALE.variable: named} if named else {}))
    load(STORED)
    if damage == "cache":
        (tmp_path / "cache").mkdir(exist_ok=True)
        (tmp_path / "cache" / "kimi").write_text("a file, which even root cannot write into")
    elif damage == "source":
        (package / "ops").mkdir()
        (package / "ops" / "gemm_op_a8w8.py").write_text("def (")
    elif not named:
        imported_path(BLOCK_SCALE).write_text(STORED[:-30] if damage == "cut off" else "")

    with mock.patch.object(merge, "logger") as logger, mock.patch.object(preflight, "hand_over") as hand_over:
        EngineArgs(str(tiny("int4").folder)).create_engine_config()
    assert os.environ.get(BLOCK_SCALE.variable) == named
    assert hand_over.call_args.args[1].tables == {}
    message, table, error = logger.warning.call_args.args
    assert ("AITER keeps its own" in message, table, str(tmp_path) in str(error)) == (True, "blockscale", True)


def test_a_ray_worker_that_cannot_write_forgets_the_drivers_table(tmp_path, dry_run):
    from vllm_kimi_plugin.integration.patches import compat, ray_workers

    (tmp_path / "cache").write_text("")
    os.environ[PRESHUFFLED.variable] = str(tmp_path / "driver" / f"{PRESHUFFLED.stem}-0123.csv")
    ray_workers.receive(mock.Mock(model_config=mock.Mock(**{compat.HANDOVER: ({}, {PRESHUFFLED: STORED})})))
    assert PRESHUFFLED.variable not in os.environ
