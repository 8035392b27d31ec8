import pytest
import torch
from triton.runtime.errors import InterpreterError

from tests.helpers.kernels.cases import MoECase, each_backend, each_format
from vllm_kimi_plugin.formats import INT4, MXFP4, MXFP8
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import scale_dtype
from vllm_kimi_plugin.hardware import GFX942
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS


@each_format
@each_backend
@pytest.mark.parametrize("model", ["k2-tp8", "k3-tp8", "v4-tp8"])
def test_within_3_percent_of_the_checkpoint(gpu, number_format, backend, model):
    shape, layout = MOE_WORKLOADS[model], Layout(number_format, backend, gpu.arch)
    packed = [PackedWeight.empty(layout, 1, *size, torch.bfloat16, "meta") for size in (shape.gate_up, shape.down)]
    scale_bytes = (scale_dtype(number_format, torch.bfloat16)).itemsize
    stored = 3 * shape.hidden * shape.intermediate * (0.5 + scale_bytes / number_format.group_size)
    assert stored <= sum(part.nbytes for weight in packed for part in weight) < 1.03 * stored


@each_backend
@pytest.mark.parametrize(("group_size", "percent"), [(64, 7), (128, 10)])
def test_wider_groups_grow_as_documented(gpu, backend, group_size, percent):
    shape, layout = MOE_WORKLOADS["k2-tp8"], Layout(INT4, backend, gpu.arch)
    packed = [PackedWeight.empty(layout, 1, *size, torch.bfloat16, "meta") for size in (shape.gate_up, shape.down)]
    stored = 3 * shape.hidden * shape.intermediate * (0.5 + 2 / group_size)
    assert round(100 * sum(part.nbytes for weight in packed for part in weight) / stored) == 100 + percent


@pytest.mark.parametrize("gated", [False, True])
def test_chunks_do_not_change_the_result(monkeypatch, gated):
    weight = random_weight(INT4, (3, 320, 160), torch.bfloat16, torch.Generator().manual_seed(0))
    layout = Layout(INT4, "w4a8", GFX942)
    whole = pack(weight, layout, gated=gated)
    monkeypatch.setattr("vllm_kimi_plugin.formats.weight.CHUNK_WEIGHTS", 1)
    assert all(map(torch.equal, pack(weight, layout, gated=gated), whole))


def test_another_format_is_refused():
    weight = random_weight(INT4, (1, 16, 32), torch.bfloat16, torch.Generator())
    with pytest.raises(ValueError, match="int4 weights cannot be packed as mxfp4"):
        pack(weight, Layout(MXFP4, "w4a8", GFX942))


@each_backend
def test_an_unknown_format_is_an_error(gpu, backend, monkeypatch):
    with pytest.raises(ValueError, match="no layout for"):
        Layout(MXFP8, backend, gpu.arch)

    # As if a format had been given a layout, and no tables.
    case = MoECase.random(Layout(INT4, backend, gpu.arch), MoEShape(1, 1, 128, 128), 1, "cpu")
    monkeypatch.setattr(Layout, "constants", lambda layout, real=Layout.constants: real(layout) | {"FORMAT": "nf4"})
    with pytest.raises(InterpreterError, match="reader for this format"):
        case.run()
