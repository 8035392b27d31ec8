import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tests.fakes.platform import on_platform
from tests.overlays.on_gfx942 import before_and_after
from vllm_kimi_plugin import settings
from vllm_kimi_plugin.overlays import overlay, v4_indexer_fnuz


def test_vllm_is_wrong_without_each_overlay_and_right_with_it():
    states, before, after = on_platform("mi300x", False, before_and_after)
    assert states == [{"off"}, {"applied"}, {"applied"}]

    assert before[0] == [(pytest.approx(0.5, abs=0.02), True)] * 2
    assert after[0] == [(pytest.approx(0, abs=0.04), False)] * 2

    assert before[1] == (pytest.approx(0.3, abs=0.05), "torch.float8_e4m3fn", 1)
    assert after[1] == (0, "torch.float8_e4m3fnuz", 2)

    assert before[2] == pytest.approx([0.7311] * 4, abs=1e-4)
    assert after[2] == pytest.approx([2.9242, 2.9242, 2.9242, 3 * 0.73106], abs=1e-4)


def test_the_setting_knows_every_overlay():
    from vllm_kimi_plugin.integration.overlays import OVERLAYS

    assert tuple(one.name for one in OVERLAYS) == settings.OVERLAYS


def already_fixed():
    return tl.float8e4b8


def written_anew():
    return tl.float8e5


@pytest.mark.parametrize(
    ("kernel", "is_fnuz", "state"),
    [
        (already_fixed, True, "not needed"),
        (written_anew, True, "UNRECOGNIZED"),
        (None, True, "UNRECOGNIZED"),
        (written_anew, False, "not for this GPU"),
    ],
)
def test_a_target_that_has_changed(monkeypatch, kernel, is_fnuz, state):
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", lambda _self: is_fnuz)
    warnings, module = [], ModuleType(v4_indexer_fnuz._V4)
    monkeypatch.setattr(overlay.logger, "warning", lambda message, *values: warnings.append(message % values))
    vars(module).update(
        {v4_indexer_fnuz._KERNELS[module.__name__]: kernel} if kernel else {},
        FusedKVCompressNormRopeInsertIndexerTritonKernel=object,
    )
    assert v4_indexer_fnuz.OVERLAY.apply(module) == state
    assert ["RESULTS MAY BE WRONG" in warning for warning in warnings] == [True] * (state == "UNRECOGNIZED")


@triton.jit
def _count_runs(left, right):
    return tl.where(left >> 16 == right >> 16, left + (right & 0xFFFF), right)


@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_routing_padding_lanes_need_no_overlay(monkeypatch, order):
    """vLLM's routing kernel for triton_kernels 3.6 lets padding lanes run into the next block of 32 tokens.

    They write what that block's own program writes, in whichever order the programs run.
    """
    from triton.runtime.interpreter import interpreter_builder

    stock = import_module("vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe")

    class FirstStage:
        """The parts around vLLM's kernel, since that version of the library is not installed."""

        def __getitem__(self, _grid):
            return self

        def __call__(self, _indices, _count, _sentinel, _block, sums, offsets, _columns, partial, *_others, **_blocks):
            offsets.copy_(sums.cumsum(0) - sums)
            partial.copy_(partial.cumsum(0) - partial)

    def sum_rows(chosen, partials_block_size):
        blocks = torch.stack([block.sum(0) for block in chosen.split(partials_block_size)]).int()
        return blocks.sum(0).int(), blocks

    library = SimpleNamespace(
        BitmatrixMetadata=dict, _keyed_add=_count_runs, cdiv=triton.cdiv,
        _bitmatrix_metadata_compute_stage1=FirstStage(),
        sum_bitmatrix_rows=sum_rows, SparseMatrix=SimpleNamespace(__post_init__=SimpleNamespace(__globals__={})),
    )  # fmt: skip
    library.bitmatrix = library
    for name in (
        "",
        ".tensor",
        ".tensor_details",
        ".tensor_details.bitmatrix",
        ".tensor_details.bitmatrix_details.sum_bitmatrix_rows",
    ):
        monkeypatch.setitem(sys.modules, f"triton_kernels{name}", library)
    # The interpreter finds a nested kernel's names among the module's.
    monkeypatch.setattr(stock, "_keyed_add", _count_runs, raising=False)
    monkeypatch.setattr(stock, "tl", tl)
    set_index = interpreter_builder.set_grid_idx
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda x, y, z: set_index(range(3)[::order][x], y, z))
    stock._patch_make_bitmatrix_metadata()

    ids = torch.rand(70, 8, generator=torch.Generator().manual_seed(0)).topk(6).indices
    chosen = torch.zeros(70, 8).scatter_(1, ids, 1)
    chosen.shape_max = chosen.shape
    result = library.make_bitmatrix_metadata(ids.short(), chosen)
    assert result["col_sorted_indx"].tolist() == ids.flatten().argsort(stable=True).tolist()
    assert result["row_sorted_indx"].tolist() == result["col_sorted_indx"].argsort().tolist()
