"""Kinds of fault that users of these models have met. Most gave fluent, wrong text."""

import pytest
import torch
import triton

from tests.helpers.cases.linear import multiply
from tests.helpers.kernels.cases import (
    CLAMPED,
    FUSED,
    PLAIN,
    SITU,
    SWIGLU,
    TILE,
    MoECase,
    each_backend,
    each_format,
    each_sum,
    ones,
    reference_for,
)
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.dialects.dialect import Dialect
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.config import MoEConfig
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.layer import moe
from vllm_kimi_plugin.kernels.pack import PackedWeight, pack
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tools.analysis.released import tolerance


def constant_case(layout, device, gate, up, activation=SWIGLU, experts=1, tokens=1, hidden=256):
    """Every gate output is `gate`, every up output is `up`, and each expert returns their activation."""
    scales = torch.tensor([gate, up], device=device).repeat_interleave(32) / hidden
    w13 = ones(layout.format, (experts, 64, hidden), device, scales)
    w2 = ones(layout.format, (experts, hidden, 32), device, 1 / 32)
    x, routes = torch.ones(tokens, hidden, device=device), torch.ones(tokens, 1, device=device)
    return MoECase(layout, x, w13, w2, routes, routes.int() - 1, activation)


def assert_all(result, value):
    torch.testing.assert_close(result, torch.full_like(result, value), rtol=2e-4, atol=0)


def assert_matches(case, result, rows=slice(None)):
    assert relative_error(result[rows], case.expected()[rows]) < tolerance(case.layout, case.x.dtype, is_moe=True)


@each_backend
def test_gate_and_up_keep_their_own_global_scales(gpu, device, backend):
    case = constant_case(Layout(NVFP4, backend, gpu.arch), device, 1, 1)
    case.x /= 256
    tensors = {"w": case.w13.codes, "weight_scale": case.w13.scales, "g": torch.tensor([[1, 0.25]], device=device)}
    case.w13 = read_weight(Dialect(NVFP4, "test", "w", tensor_scale="g", tensor_scale_divides=True), tensors, [32, 32])
    assert_all(case.run(), 2.9242)


@each_backend
def test_small_block_scales_are_kept_or_counted(gpu, device, backend):
    layout, weight = Layout(NVFP4, backend, gpu.arch), ones(NVFP4, (1, 32), device)
    weight.scales.copy_(torch.tensor([448, 2**-9]))
    x = torch.tensor([[0.0] * 16 + [1.0] * 16], device=device).bfloat16()
    kept, lost = multiply(x, weight, layout).item(), reference_for(layout).receipt(weight[None], x.dtype).underflows
    assert (kept, lost) == ((16 * 2**-9, 0) if backend == "w4a16" else (0, 16))


@each_backend
@pytest.mark.parametrize(
    ("activation", "gate", "up", "value"),
    [(SITU, 8, 50, 92.904), (SITU, 8, 1e-3, 3.8548e-3), (CLAMPED, 20, -30, -99.995), (CLAMPED, -20, 1, -4.1223e-8)],
)
def test_activation(gpu, device, backend, activation, gate, up, value):
    assert_all(constant_case(Layout(MXFP4, backend, gpu.arch), device, gate, up, activation).run(), value)


@each_backend
def test_ocp_scale_bytes_are_not_read_as_fnuz(gpu, device, backend):
    weight = ones(NVFP4, (3, 16), device)
    weight.scales.view(torch.uint8).copy_(torch.tensor([[0x38], [0x80], [0x7E]]))
    result = multiply(torch.eye(1, 16, device=device).bfloat16(), weight, Layout(NVFP4, backend, gpu.arch))
    assert result.tolist() == [[1, 0, 448]]


@each_format
@each_backend
def test_gate_and_up_are_not_swapped(gpu, device, number_format, backend):
    case = constant_case(Layout(number_format, backend, gpu.arch), device, 1, 2)
    # A split applies the activation in a kernel of its own. Each format and each reader meets both ways.
    split_k = 1 + ((number_format == MXFP4) != (backend == "w4a8"))
    assert_all(case.run(MoEConfig(TILE._replace(split_k=split_k, block_n=256), TILE)), 1.46212)


@each_sum
@pytest.mark.parametrize(
    ("ids", "expert_map", "sums"),
    [([[0, 1], [-1, -1]], None, [3, 0]), ([[-1, -1], [-1, -1]], None, [0, 0]), ([[0, 2], [-1, 1]], [-1, 0, 1], [2, 1])],
)
def test_skipped_slots_add_exactly_zero(gpu, device, config, ids, expert_map, sums):
    case = constant_case(Layout(INT4, "w4a8", gpu.arch), device, 32, 1 / 32, experts=2, tokens=2, hidden=32)
    case.w2.row_scales[1] *= 2
    case.ids, case.weights = torch.tensor(ids, device=device), torch.ones(2, 2, device=device)
    case.expert_map = expert_map and torch.tensor(expert_map, device=device).int()
    for row, total in zip(case.run(config), sums, strict=True):
        assert_all(row, total)


@each_sum
@each_backend
def test_padding_rows_with_nan_and_duplicate_ids(gpu, device, backend, config):
    case = MoECase.random(Layout(NVFP4, backend, gpu.arch), MoEShape(2, 2, 128, 128), 2, device)
    clean = case.run(config)
    case.x[1], case.weights[1], case.ids[1] = torch.nan, torch.nan, 0
    assert torch.equal(case.run(config)[0], clean[0])


@pytest.mark.parametrize(("tokens", "config"), [(1, PLAIN), (31, FUSED), (33, PLAIN), (257, FUSED)])
def test_top_6(gpu, device, tokens, config):
    case = constant_case(Layout(MXFP4, "w4a8", gpu.arch), device, 32, 1 / 32, experts=7, tokens=tokens, hidden=32)
    case.w2.row_scales.mul_(torch.arange(1, 8, device=device)[:, None])
    case.x, case.weights = case.x.bfloat16(), torch.ones(tokens, 6, device=device)
    case.ids = torch.rand(tokens, 7, generator=torch.Generator().manual_seed(0)).topk(6).indices.to(device)
    tile = TILE._replace(block_m=16 if tokens < 257 else 128)
    result = case.run(config._replace(gate_up=tile, down=tile))
    assert torch.equal(result.long(), (case.ids + 1).sum(1, keepdim=True).expand_as(result))


def test_an_expert_beyond_32_bit_offsets(gpu, device):
    """Past 2**31 words, and so past 2**31 bytes too. Only the last expert's memory is touched."""
    layout = Layout(MXFP4, "w4a8", gpu.arch)
    case = MoECase.random(layout, MoEShape(1, 1, 4096, 2048), 1, device)
    last = case.packed()
    experts = 2**31 // last[0].words.numel() + 1
    packed = [PackedWeight(*(part.new_empty(experts, *part.shape[1:]) for part in one)) for one in last]
    for many, one in zip(packed, last, strict=True):
        for whole, part in zip(many, one, strict=True):
            whole[-1:] = part
    # The interpreter takes its time by the program, and has no limit on a tile's size.
    out, tile = torch.empty_like(case.x), TILE._replace(block_n=4096 if triton.knobs.runtime.interpret else 256)
    moe(out, case.x, *packed, case.weights, case.ids + experts - 1, None, SWIGLU, layout, MoEConfig(tile, tile))
    assert_matches(case, out)


def guarded(tensor):
    """A copy between bytes of 0xFF, which are NaN in every float type here, and a check that they remain."""
    buffer = torch.full((tensor.nbytes + 2048,), 0xFF, dtype=torch.uint8, device=tensor.device)
    inner = buffer[1024:-1024].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return inner, lambda: bool((buffer[:1024] == 0xFF).all() and (buffer[-1024:] == 0xFF).all())


@each_format
@pytest.mark.parametrize(("hidden", "width", "config"), [(160, 32, FUSED), (32, 160, PLAIN)])
def test_odd_widths_stay_in_bounds(gpu, device, number_format, hidden, width, config):
    layout = Layout(number_format, "w4a8", gpu.arch)
    case, checks = MoECase.random(layout, MoEShape(1, 1, hidden, width), 3, device), []

    def guard(tensor):
        inner, check = guarded(tensor)
        checks.append(check)
        return inner

    w13, w2 = (
        QuantizedWeight(w.format, guard(w.codes), guard(w.scales), guard(w.row_scales)) for w in (case.w13, case.w2)
    )
    packed = [PackedWeight(*map(guard, pack(w, layout, gated=w is w13))) for w in (w13, w2)]
    out = guard(case.x)
    moe(out, guard(case.x), *packed, guard(case.weights), guard(case.ids), None, SWIGLU, layout, config)
    assert_matches(case, out)
    assert all(check() for check in checks)


@each_format
@each_backend
def test_dead_rows_and_silent_tokens(gpu, device, number_format, backend):
    case = MoECase.random(Layout(number_format, backend, gpu.arch), MoEShape(1, 1, 128, 128), 3, device)
    clean = case.run()
    tiny = 127 - 105 if number_format == MXFP4 else 1e-32
    case.w2.scales[0, 0] = 0
    case.w2.codes[0, 0] = 0x11 * number_format.values.index(0.0)
    if number_format == NVFP4:
        case.w2.row_scales[0, 1] = tiny
    else:
        case.w2.scales[0, 1] = tiny
    case.x[1] = 0
    result = case.run()
    assert result.isfinite().all()
    assert not result[1].any()
    assert not result[:, 0].any()
    assert_matches(case, result, (slice(None), 1))
    assert torch.equal(result[::2, 2:], clean[::2, 2:])
