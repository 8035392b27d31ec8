"""Where compiled code differs from its source: buffer operations' ranges, specialization and FP8 conversion."""

import pytest
import torch

from tests.helpers.kernels.cases import PLAIN, MoECase, ones
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.formats.fp8 import fp8_dtype, fp8_max
from vllm_kimi_plugin.kernels.config import config_for, token_chunks
from vllm_kimi_plugin.kernels.gemm.operand import SMALLEST_PEAK, make_operand
from vllm_kimi_plugin.kernels.launch.offline import compile_launch, moe_launches
from vllm_kimi_plugin.kernels.launch.steps import record_launches
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.down import down
from vllm_kimi_plugin.kernels.moe.layer import moe
from vllm_kimi_plugin.kernels.moe.routing import Routing
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule

pytestmark = pytest.mark.usefixtures("emulator")


@pytest.fixture
def layout(gpu):
    return Layout(MXFP4, "w4a8", gpu.arch)


@pytest.mark.parametrize("model", ["k3-tp8", pytest.param("v4-tp1", marks=pytest.mark.slow)])
def test_offline_compiling_picks_the_same_offsets_and_alignments_as_a_launch(gpu, layout, model):
    shape, dtype = MOE_WORKLOADS[model], torch.bfloat16
    config = config_for(default_schedule(gpu, layout, dtype, shape), 1)
    packed = [PackedWeight.empty(layout, shape.experts, *size, dtype, "cpu") for size in (shape.gate_up, shape.down)]
    x, weights = torch.empty(1, shape.hidden, dtype=dtype), torch.zeros(1, shape.top_k)
    with record_launches() as launches:
        moe(torch.empty_like(x), x, *packed, weights, weights.int(), None, shape.activation, layout, config)
    launched = [one.kernel.warmup(*one.args, grid=one.grid, **one.kwargs).hash for one in launches]
    assert launched == [compile_launch(one, gpu.arch).hash for one in moe_launches(shape, layout, config, 1)]


def test_expert_offsets_around_2_and_4_gib(layout):
    """Triton uses buffer operations below 2 GiB, and 64-bit pointers from there."""
    case = MoECase.random(layout, MoEShape(1, 1, 1024, 1024), 1, "cpu")
    last = case.packed()
    expected, experts_in_2_gib = case.run(packed=last), 2**31 // last[0].words.nbytes
    for experts in (experts_in_2_gib - 1, experts_in_2_gib, 2 * experts_in_2_gib + 1):
        packed = [PackedWeight(*(part.new_empty(experts, *part.shape[1:]) for part in one)) for one in last]
        for many, one in zip(packed, last, strict=True):
            for whole, part in zip(many, one, strict=True):
                whole[-1:] = part
        case.ids.fill_(experts - 1)
        assert torch.equal(case.run(packed=packed), expected), experts


def test_slot_offsets_up_to_2_gib(layout):
    """The last row of the largest buffer of parts that `token_chunks` allows."""
    top_k, columns, depth = 16, 7168, 128
    tokens = token_chunks(10**6, top_k * 2 * columns)[0].stop
    weight = pack(ones(MXFP4, (1, columns, depth), "cpu"), layout)
    hidden, one = make_operand(torch.ones(1, depth).bfloat16(), layout), torch.ones(1, dtype=torch.int32)
    routing = Routing(one * (tokens * top_k - 1), torch.tensor([[0, 0, 1, 0]], dtype=torch.int32), one, one, one)
    out = torch.empty(tokens, columns, dtype=torch.bfloat16)
    with record_launches() as launches:
        down(out, hidden, weight, routing, torch.ones(tokens, top_k), layout, PLAIN)
    gemm = launches[0]
    gemm.kernel[gemm.grid](*gemm.args, **gemm.kwargs)
    parts = gemm.kwargs["out_ptr"]
    assert parts.nbytes > 0.999 * 2**31
    assert (parts[-1, -1] == depth).all()


def test_every_finite_bfloat16_becomes_the_byte_that_torch_gives(gpu, layout):
    """Among its neighbours, among any values, and among far ones: with -0, and negatives that round to zero."""
    every = torch.arange(2**16).short().view(torch.bfloat16).nan_to_num(0, 0, 0)
    orders = every, every[torch.randperm(2**16)], every.view(8, -1, 16).transpose(0, 1).flatten()
    x = torch.cat(orders).view(-1, 128)
    peaks = x.float().abs().amax(1, keepdim=True).clamp(min=SMALLEST_PEAK.value)
    expected = (x.float() * (torch.tensor(fp8_max(gpu.arch.fnuz)) / peaks)).to(fp8_dtype(gpu.arch.fnuz))
    in_lane_order = expected.view(torch.uint8).view(len(x), 4, -1, layout.lane_run).transpose(1, 2).flatten(1)
    assert torch.equal(make_operand(x, layout).values.view(torch.uint8), in_lane_order)
