"""`bench --static --executed`"""

import re
from itertools import starmap

import pytest

from vllm_kimi_plugin.tools.analysis import executed
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS

COMMAND = "bench", "--static", "--executed"
K2 = MOE_WORKLOADS["k2-tp8"]


@pytest.fixture
def small(monkeypatch):
    """A narrow K2, counted in this process. vLLM finds its tuned tables by the sizes that stay."""
    shape = K2._replace(hidden=512, top_k=2)
    monkeypatch.setitem(MOE_WORKLOADS, "k2-tp8", shape)
    monkeypatch.setattr(executed, "in_workers", lambda _jobs, work, cases: starmap(work, cases))
    for name, value in executed._VLLM_WITHOUT_A_GPU.items():
        monkeypatch.setenv(name, value)
    return shape


def assert_plausible(stock, ours, shape):
    weights = shape.top_k * 3 * shape.hidden * shape.intermediate
    assert (stock["backend"], ours["backend"]) == ("stock", "w4a8")
    # One block of 16 rows for each expert, on the 16 x 16 instruction.
    depth = {"gfx942": 32, "gfx950": 128}[ours["arch"]]
    assert ours["gemm_counts"]["mfma"] == weights // (16 * depth)
    assert ours["gemm_instructions"] < ours["layer_instructions"] < stock["gemm_instructions"]
    assert stock["layer_instructions"] is None
    for row in stock, ours:
        assert row["error"] < 0.01
        assert row["gemm_counts"]["global_load_bytes"] > weights // 2


def test_both_architectures_beside_vllm(cli, small):
    rows = cli(*COMMAND, "--tokens", 1)
    assert [row["arch"] for row in rows] == ["gfx942", "gfx942", "gfx950", "gfx950"]
    assert_plausible(*rows[:2], small)
    assert_plausible(*rows[2:], small)
    # vLLM has a tuned table for the MI355X, and none for the MI300X.
    assert "num_warps" in rows[2]["tiles"][0]
    assert [(tile["BLOCK_SIZE_N"], tile["BLOCK_SIZE_K"]) for tile in rows[0]["tiles"]] == [(32, 64), (64, 32)]

    assert rows[0]["best_tiles"] == rows[2]["tiles"]
    assert rows[1]["layer_instructions"] < rows[0]["best_gemm_instructions"] < rows[0]["gemm_instructions"]
    assert rows[2]["best_gemm_instructions"] == rows[2]["gemm_instructions"]

    table = cli("bench", "--executed", "--tokens", 1, "--arch", "gfx942", as_json=False)
    assert all(str(row["gemm_instructions"]) in table for row in rows[:2])
    assert "not times" in table


def test_a_wrong_result_gets_no_count(cli, small, monkeypatch):
    moe = executed.moe

    def too_large(out, *arguments):
        moe(out, *arguments)
        out[-1] *= 1.03

    monkeypatch.setattr(executed, "moe", too_large)
    assert re.search(r"w4a8 is [23]\.\d% off", cli(*COMMAND, "--tokens", 1, "--arch", "gfx942", fails=True))


@pytest.mark.slow
def test_at_the_real_size_in_worker_processes(cli):
    assert_plausible(*cli(*COMMAND, "--tokens", 1, "--arch", "gfx950"), K2)


@pytest.mark.parametrize(("tokens", "rows"), [(1, 1), (64, 2), (4096, 85)])
def test_rows_for_each_expert(tokens, rows):
    assert executed._rows_per_expert(K2, tokens) == rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--arch", "sm90"], "cannot run sm90"),
        (["--format", "nvfp4"], "only k2-tp8 in int4"),
        (["--model", "v4-tp8"], "only k2-tp8 in int4"),
        (["--every-shape"], "only k2-tp8 in int4"),
        (["--tokens", 16385], "goes up to 16384"),
    ],
)
def test_what_it_cannot_count(cli, options, message):
    assert message in cli(*COMMAND, *options, fails=True)
