import pytest
import torch

from tests.kernels.cases import each_backend, each_format
from vllm_kimi_plugin.formats import INT4, MXFP4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.weight import scale_dtype
from vllm_kimi_plugin.hardware import GFX942
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.tuning.workloads import MOE_WORKLOADS


@each_format
@each_backend
@pytest.mark.parametrize("model", ["k2-tp8", "k3-tp8", "v4-tp8"])
def test_within_3_percent_of_the_checkpoint(gpu, number_format, backend, model):
    shape, layout = MOE_WORKLOADS[model], Layout(number_format, backend, gpu.arch)
    packed = [PackedWeight.empty(layout, 1, *size, torch.bfloat16, "meta") for size in (shape.gate_up, shape.down)]
    scale_bytes = (scale_dtype(number_format, torch.bfloat16)).itemsize
    stored = 3 * shape.hidden * shape.intermediate * (0.5 + scale_bytes / number_format.group_size)
    assert stored <= sum(part.nbytes for weight in packed for part in weight) < 1.03 * stored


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
