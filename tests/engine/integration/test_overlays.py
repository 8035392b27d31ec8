from types import ModuleType

import pytest
import triton.language as tl

from tests.helpers.fakes.platform import on_platform
from tests.helpers.rehearsal.on_gfx942 import before_and_after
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
    from vllm_kimi_plugin.integration.patches.overlays import OVERLAYS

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
