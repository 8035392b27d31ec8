import csv
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from tests.helpers.aiter_tables import (
    HEADER,
    NAMES,
    key,
    line,
    own_environment,  # noqa: F401
)
from tests.helpers.data import DATA, needs_data
from tests.helpers.engine.checkpoints import changed, wrap_as_k25
from tests.helpers.plans import write_model
from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.tools.aiter_tables.predict import Predictor, generate
from vllm_kimi_plugin.tools.aiter_tables.shapes import fp8_shapes
from vllm_kimi_plugin.tools.catalog import CATALOG
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import SHIPPED, STATES, merge
from vllm_kimi_plugin.tuning.aiter_tables.table import (
    BLOCK_SCALE,
    COLUMNS,
    KINDS,
    PRESHUFFLED,
    Key,
    imported_path,
    look_up,
    read_tables,
)

REAL = Aiter(DATA / "aiter")


def padded_m(m, n):
    """AITER's `getPaddedM`, worked out apart from ours."""
    step = next(step for limit, step in ((256, 16), (1024, 32), (4096, 64), (m, 128)) if m <= limit)
    return m, m + -m % step, 8192 if m > 8192 and n > 4096 else next(2**i for i in range(20) if 2**i >= m)


@needs_data
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("gfx", "units"), [("gfx942", 304), ("gfx950", 256)])
def test_every_shape_resolves_and_aiters_rows_survive_unshadowed(kind, gfx, units):
    own, path = REAL.table(kind), merge(kind, REAL, gfx, "all").install()
    rows = list(csv.DictReader(path.read_text().splitlines()))
    table = {(row["gfx"], *(int(row[name]) for name in COLUMNS[1:5])): row for row in rows}
    assert len(table) == len(rows)
    assert all(table[one] == row for one, row in own.items())
    assert all(not row["us"] for one, row in table.items() if one not in own)

    sizes = [*range(1, 300), *range(300, 16385, 29), *(2**i + j for i in range(8, 14) for j in (-1, 0, 1)), 16384]
    for n, k in {shape for config in CATALOG.values() for shape in fp8_shapes(describe_model(config), kind)}:
        for m in sizes:
            tried = [(gfx, units, size, n, k) for size in padded_m(m, n)]
            found = next(one for one in tried if one in table)
            assert found == next((one for one in tried if one in own), found)


@needs_data
def test_the_shipped_files_are_the_generators():
    assert dict(generate(REAL)) == {str(path.relative_to(SHIPPED)): path.read_text() for path in SHIPPED.rglob("*.csv")}


@needs_data
def test_predictions_agree_with_the_tuner():
    agreed, cases = Predictor(BLOCK_SCALE, REAL.table(BLOCK_SCALE), "gfx942", 304).agreement()
    assert cases == 672
    assert agreed > 0.8 * cases


@needs_data
def test_v4s_decode_gemms_have_rows_on_mi300x_and_larger_ones_are_opt_in():
    default, everything = (merge(PRESHUFFLED, REAL, "gfx942", mode) for mode in ("predicted", "all"))
    for n, k in fp8_shapes(describe_model(CATALOG["v4"]), PRESHUFFLED):
        keys = [Key("gfx942", 304, m, n, k) for m in range(1, 600)]
        assert [default.state(one) for one in keys] == ["predicted"] * 512 + ["missing"] * 87
        assert {everything.state(one) for one in keys} == {"predicted"}


def test_the_users_rows_win_then_aiters(aiter_with, cli, tmp_path):
    aiter = aiter_with(line(32, us=1), line(64, us=1), line(128, us=1))
    (tmp_path / "imported.csv").write_text("\n".join([HEADER, line(32, us=2), line(64, us=2)]))
    (tmp_path / "named.csv").write_text("\n".join([HEADER, line(32, us=3)]))
    cli("tables", "import", tmp_path / "imported.csv")
    os.environ[BLOCK_SCALE.variable] = str(tmp_path / "named.csv")
    before = {path: path.read_bytes() for path in aiter.package.rglob("*.csv")}

    merged = merge(BLOCK_SCALE, aiter, "gfx942", "predicted")
    with ThreadPoolExecutor(4) as servers:
        [path] = set(servers.map(lambda _: merged.install(), range(8)))

    assert [read_tables([path])[key(m)]["us"] for m in (32, 64, 128, 256)] == ["3", "2", "1", ""]
    assert os.environ[BLOCK_SCALE.variable] == str(path)
    assert list(path.parent.iterdir()) == [path]
    assert before == {path: path.read_bytes() for path in aiter.package.rglob("*.csv")}


@pytest.mark.parametrize("measured", [4, 16, 8192])
def test_a_measured_row_is_never_shadowed(aiter_with, measured):
    merged = merge(BLOCK_SCALE, aiter_with(line(measured)), "gfx942", "predicted")
    for m in [*range(1, 40), 8000, 8193, 16384]:
        found = look_up({**merged.measured, **merged.predicted}, key(m))
        # A row at 16 would catch M = 3 before it reached 4.
        assert found or (measured, m) == (4, 16)
        assert look_up(merged.measured, key(m)) in (None, found)


def test_a_kernel_that_aiter_lacks_is_dropped(aiter_with):
    merged = merge(BLOCK_SCALE, aiter_with(names=NAMES[:1]), "gfx942", "predicted")
    assert {row["kernelName"] for row in merged.predicted.values()} == {NAMES[0]}


@pytest.mark.parametrize(("target", "is_built"), [("gfx950,256", True), ("gfx942,80", False)])
def test_only_the_images_targets_have_their_kernels_built(aiter_with, target, is_built):
    aiter = aiter_with(line(1, name=NAMES[1]).replace("gfx942,304", target), names=NAMES[:1])
    predicted = merge(BLOCK_SCALE, aiter, "gfx942", "predicted").predicted
    assert {row["kernelName"] for row in predicted.values()} == set(NAMES[: 1 + is_built])


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_built_module_says_which_kernels_there_are(aiter_with, cli, tmp_path, is_moved):
    aiter = aiter_with()
    folder = tmp_path / "jit" if is_moved else aiter.package / "jit"
    os.environ.update({"AITER_JIT_DIR": str(folder)} if is_moved else {})
    folder.mkdir()
    # The second is there only as a symbol, like the kernel for a miss.
    (folder / "module_gemm_a8w8_blockscale.so").write_text(f"\0{NAMES[0]}\0_Z99{NAMES[1]}IftEv\0")
    (tmp_path / "rows.csv").write_text("\n".join([HEADER, line(1, 128, name=NAMES[1])]))
    cli("tables", "import", tmp_path / "rows.csv")

    def kernels_and_warnings():
        with mock.patch("vllm_kimi_plugin.tuning.aiter_tables.merge.logger") as logger:
            predicted = merge(BLOCK_SCALE, aiter, "gfx942", "predicted").predicted
        return {row["kernelName"] for row in predicted.values()}, logger.warning.call_count

    assert kernels_and_warnings() == ({NAMES[0]}, 1)
    os.environ["AITER_REBUILD"] = "1"
    assert kernels_and_warnings() == (set(NAMES), 0)


def test_a_large_m_fallback_is_left_in_place(aiter_with):
    aiter = aiter_with()
    (aiter.package / "ops").mkdir()
    for ending, has_fallback in (("ck(config)", False), ("ck(config) if config else triton_gemm()", True)):
        source = f"def gemm_a8w8_blockscale():\n    config = get_CKGEMM_config()\n    return {ending}\n"
        (aiter.package / "ops" / "gemm_op_a8w8.py").write_text(source)
        predicted = merge(BLOCK_SCALE, aiter, "gfx942", "predicted").predicted
        assert [bool(look_up(predicted, key(m))) for m in (1500, 2048, 9000)] == [
            True,
            not has_fallback,
            not has_fallback,
        ]


@pytest.mark.parametrize(("is_kimi", "mode", "is_merged"), [(True, "", True), (True, "off", False), (False, "", False)])
def test_start_up_merges_for_the_covered_models(
    aiter_with, tiny, tmp_path, monkeypatch, dry_run, is_kimi, mode, is_merged
):
    from vllm import EngineArgs

    monkeypatch.syspath_prepend(aiter_with().package.parent)
    os.environ.update(VLLM_KIMI_DRY_RUN="mi300x", VLLM_KIMI_AITER_TABLES=mode)
    folder = changed(tiny("int4").folder, tmp_path / "model", wrap_as_k25) if is_kimi else tiny("int4").folder
    EngineArgs(str(folder), language_model_only=True).create_engine_config()
    assert (BLOCK_SCALE.variable in os.environ) == is_merged
    assert os.environ["VLLM_ROCM_USE_AITER"] == "1"


def test_a_spreadsheets_file_reads_the_same(cli, tmp_path):
    clean, saved = tmp_path / "clean.csv", tmp_path / "saved.csv"
    clean.write_text("\n".join([HEADER, line(1), line(2)]))
    cli("tables", "import", clean)
    expected = imported_path(BLOCK_SCALE).read_text()
    assert expected == f"{HEADER}\n{line(1)}\n{line(2)}\n"  # Format version 1.
    imported_path(BLOCK_SCALE).unlink()

    rows = [
        ", ".join(f'"{cell}"' for cell in reversed(text.split(","))) + ","
        for text in (HEADER.upper(), line("2.0"), line(1))
    ]
    saved.write_text("\n".join(["", rows[0], ",,,", *rows[1:], "", ""]), encoding="utf-8-sig", newline="\r\n")
    assert cli("tables", "import", saved)[0]["rows"] == 2
    assert imported_path(BLOCK_SCALE).read_text() == expected


@pytest.mark.parametrize(("delimiter", "decimal_mark"), [(";", ","), (";", "."), ("\t", ".")])
def test_other_delimiters_read_the_same(cli, tmp_path, delimiter, decimal_mark):
    text, path = f"{HEADER}\n{line(1, us=6.25)}\n", tmp_path / "saved.csv"
    path.write_text(text.replace(",ck,", ",CK,").replace(",", delimiter).replace(".", decimal_mark))
    cli("tables", "import", path)
    assert imported_path(BLOCK_SCALE).read_text() == text


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (line("many"), "M must be"),
        (line(2, us=0), "us must be"),
        (line(2, name="x"), "kernelName"),
        (line(2).replace("_256x", " 256x"), "kernelName"),
        (line(1, us=9), "line 2 has"),
        (line(2) + ",7", "14 cells"),
    ],
)
def test_a_bad_row_gets_its_line_and_nothing_is_imported(cli, tmp_path, bad, cause):
    path = tmp_path / "rows.csv"
    path.write_text("\n".join([HEADER, line(1), "", bad]))
    error = cli("tables", "import", path, fails=True)
    assert f"{path}:4: " in error
    assert cause in error
    assert not imported_path(BLOCK_SCALE).exists()


# Like AITER's, it writes the shapes that worked and then fails for the others.
TUNER = f"""
import os, sys
options, name = sys.argv[1:], {NAMES[0]!r}
name = name.replace("scale_", "scale_bpreshuffle_") if "--preshuffle" in options else name
shapes = open(options[1]).read().split()[1:]
done = [shape for shape in shapes if int(shape.split(",")[0]) <= int(os.environ.get("LARGEST_M", 2**14))]
rows = [f"gfx942,304,{{shape}},ck,8,0,7,{{name}},1,1,0" for shape in done]
open(options[3], "w").write("\\n".join([{HEADER!r}, *rows]))
sys.exit(done != shapes)
"""


@pytest.fixture
def tuning(aiter_with, tmp_path):
    """The options of `tables`, and a function that puts the tuner in a folder beside AITER's package."""
    root = aiter_with().package.parent

    def add_tuner(folder):
        tuner = Path(root, folder, "csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py")
        tuner.parent.mkdir(parents=True)
        tuner.write_text(TUNER)

    return [
        str(write_model(tmp_path / "model")),
        "--gpu=mi300x",
        f"--aiter={root}",
        "--tensor-parallel-size=8",
    ], add_tuner


@pytest.mark.parametrize("folder", [".", "aiter_meta"], ids=["checkout", "wheel"])
def test_tuning_fills_the_gaps(tuning, cli, folder):
    options, add_tuner = tuning

    def states():
        return {state for shape in cli("tables", "coverage", *options) for state in STATES if shape[state]}

    assert states() == {"predicted", "missing"}
    assert "checkout" in cli("tables", "tune", *options, fails=True)
    add_tuner(folder)
    assert [one["table"] for one in cli("tables", "tune", *options)] == ["blockscale", "bpreshuffle"]
    assert states() == {"measured"}


@pytest.mark.parametrize(("largest", "finished"), [(0, 0), (4096, 13)])
def test_shapes_that_fail_do_not_cost_the_others(tuning, cli, capsys, monkeypatch, largest, finished):
    options, add_tuner = tuning
    add_tuner(".")
    monkeypatch.setenv("LARGEST_M", str(largest))
    assert main(["tables", "tune", *options, "--json"]) == 1
    out, error = capsys.readouterr()
    assert error.count("ended with status 1") == 2
    assert {len(shape["measured"]) for shape in cli("tables", "coverage", *options)} == {finished}

    monkeypatch.delenv("LARGEST_M")
    again = cli("tables", "tune", *options)
    assert [(one["rows"], one["failed"]) for one in again] == [(one["failed"], 0) for one in json.loads(out)]
