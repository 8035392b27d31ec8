"""The checks of start-up: each planted fault is caught, and right kernels pass with a real GPU's rounding."""

import pytest
import torch

from tests.helpers.fakes.hopper_sums import sum_as_hopper
from tests.helpers.kernels.cases import CLAMPED, FUSED, PLAIN, SITU, SWIGLU, TILE, after
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.hardware import GFX942, SM90
from vllm_kimi_plugin.kernels import linear
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig
from vllm_kimi_plugin.kernels.launch.replay import recording_for
from vllm_kimi_plugin.kernels.launch.steps import Call, record_launches, submit
from vllm_kimi_plugin.kernels.layer_kernel import is_huge
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe import layer as moe
from vllm_kimi_plugin.kernels.moe import routing
from vllm_kimi_plugin.kernels.selfcheck import bounds, trial
from vllm_kimi_plugin.kernels.selfcheck import layers as selfcheck
from vllm_kimi_plugin.kernels.selfcheck import routing as routing_check
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape

FP8, EXACT = Layout(INT4, "w4a8", GFX942), Layout(NVFP4, "w4a16", SM90)
SHAPE = MoEShape(12, 8, 128, 128, expert_parallel=2)
each_layout = pytest.mark.parametrize("layout", [FP8, EXACT], ids=["w4a8", "w4a16"])


def check(layout=FP8, shape=SHAPE, config=FUSED):
    return check_layer(layout, shape, [config], torch.bfloat16, "cpu")


OUTPUT_FAULTS = {
    "last columns zero": lambda out: out[:, -4:].zero_(),
    "3% too large": lambda out: out.mul_(1.03),
    "1.5% too small": lambda out: out.mul_(0.985),
    "one row 4% too large": lambda out: out[3].mul_(1.04),
    "one column 15% too large": lambda out: out[:, 77].mul_(1.15),
    "one value negated": lambda out: out[5, out[5].argmax()].neg_(),
    "NaN": lambda out: out[-1, -1].fill_(torch.nan),
    "infinity": lambda out: out[0, 0].fill_(torch.inf),
    "all zero": torch.Tensor.zero_,
}


@pytest.mark.parametrize("fault", OUTPUT_FAULTS.values(), ids=OUTPUT_FAULTS)
@pytest.mark.parametrize(
    ("module", "shape", "config"), [(moe, SHAPE, FUSED), (linear, LinearShape(256, 128), TILE)], ids=["moe", "linear"]
)
def test_a_fault_in_the_output(monkeypatch, module, shape, config, fault):
    after(monkeypatch, module, "moe" if module is moe else "linear", fault)
    with pytest.raises(MismatchError, match="in the output"):
        check(FP8, shape, config)


HIDDEN_FAULTS = {
    "2% too large": lambda hidden: hidden.scales.mul_(1.02),
    "one row 10% too large": lambda hidden: hidden.scales[7].mul_(1.1),
    "one column zero": lambda hidden: hidden.values.view(torch.uint8)[:, 9].zero_(),
    "a bit lost": lambda hidden: hidden.values.view(torch.uint8).masked_fill_(
        hidden.values.view(torch.uint8) == 0x81, 0
    ).bitwise_and_(0xFE),
    "the first row's scale": lambda hidden: hidden.scales.fill_(hidden.scales[0]),
    "all zero": lambda hidden: hidden.scales.zero_(),
}  # fmt: skip


@pytest.mark.parametrize("fault", HIDDEN_FAULTS.values(), ids=HIDDEN_FAULTS)
def test_a_fault_in_the_hidden_values(monkeypatch, fault):
    def faulty(*arguments, gate_up=moe.gate_up):
        hidden = gate_up(*arguments)
        submit(Call(fault, (hidden,)))
        return hidden

    monkeypatch.setattr(moe, "gate_up", faulty)
    with pytest.raises(MismatchError, match="in the hidden values"):
        check()


ROUTE_FAULTS = {
    "the first token's weights": lambda weights, ids, expert_map: (weights[:1].expand_as(weights), ids, expert_map),
    "weights in reverse": lambda weights, ids, expert_map: (weights.flip(1), ids, expert_map),
    "the first token's ids": lambda weights, ids, expert_map: (weights, ids[:1].expand_as(ids), expert_map),
    "no expert map": lambda weights, ids, _: (weights, ids, None),
    "-1 as the last id": lambda weights, ids, expert_map: (weights, ids.where(ids >= 0, ids.max()), expert_map.abs()),
}


@each_layout
@pytest.mark.parametrize("fault", ROUTE_FAULTS.values(), ids=ROUTE_FAULTS)
def test_a_fault_in_what_the_custom_op_passes_on(monkeypatch, layout, fault):
    def faulty(piece, key, out, x, *others, batch, real=moe.run_recorded):
        real(piece, key, out, x, *fault(*others[:3]), *others[3:], batch=batch)

    monkeypatch.setattr(moe, "run_recorded", faulty)
    with pytest.raises(MismatchError):
        check(layout)


def test_a_fault_that_only_weights_of_2_gib_show(monkeypatch):
    """The memory of the experts in between is never touched."""

    def faulty(out, x, w13, *others, real=moe.moe):
        if is_huge(w13.words):
            raise RuntimeError("does not compile")
        real(out, x, w13, *others)

    monkeypatch.setattr(moe, "moe", faulty)
    with pytest.raises(RuntimeError, match="does not compile"):
        check(shape=MoEShape(2**13, 8, 2048, 128))


def test_the_routing_is_checked_on_both_paths(monkeypatch):
    monkeypatch.setattr(routing_check, "_wrong_part", lambda *_: None)
    with record_launches() as launches:
        routing_check.check_routing(SHAPE, None, 16, torch.Generator())
    assert [launch.grid[0] > 1 for launch in launches] == [False, True, True]


def drop_the_last_program(monkeypatch):
    """On the path of two launches, the last slots are placed in no row."""

    def faulty(kernel, grid, launch=routing.launch, **named):
        launch(kernel, grid, **named)
        if grid[0] > 1 and named["placing"]:
            submit(Call(lambda slots: slots.masked_fill_((slots >= 4096) | (slots < 0), 0), (named["slots_ptr"],)))

    monkeypatch.setattr(routing, "launch", faulty)
    recording_for.cache_clear()


def test_a_lost_span(monkeypatch):
    def faulty(*arguments, route=routing_check.route):
        result = route(*arguments)
        return result if result.spans is None else result._replace(span_count=result.span_count - 1)

    monkeypatch.setattr(routing_check, "route", faulty)
    with pytest.raises(MismatchError, match="wrong spans"):
        routing_check.check_routing(SHAPE._replace(expert_parallel=1), None, 16, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("top_k", [1, 6, 8, 16])
@pytest.mark.parametrize(("block_m", "heights"), [(32, 2), (64, 3), (128, 3), (256, 5)])
def test_the_check_reaches_every_height_of_a_tile(top_k, block_m, heights):
    tile, reached = TILE._replace(block_m=block_m, heights=heights), set()
    for tokens in selfcheck._token_counts(MoEConfig(tile, tile), top_k):
        rows = sum(slot % 6 in (0, 3) for slot in range(tokens * top_k))
        reached |= {max(16, 1 << (min(left, block_m) - 1).bit_length()) for left in range(rows, 0, -block_m)}
    assert reached == {block_m >> i for i in range(heights)}


def test_a_fault_in_the_routing_of_large_batches(monkeypatch):
    drop_the_last_program(monkeypatch)
    with pytest.raises(MismatchError, match="the routing of 525 tokens has the wrong set of rows"):
        check()


def trial_of(tokens, top_k, config, taken=1.0, plant=lambda w13, w2: None, activation=SWIGLU, hidden=128, layout=FP8):
    """As at load. Only a share of the slots is taken, which spares the interpreter."""
    generator = torch.Generator().manual_seed(0)
    w13, w2 = (
        random_weight(layout.format, (1, *size), torch.bfloat16, generator) for size in ((256, hidden), (hidden, 128))
    )
    plant(w13, w2)
    kernel = moe.MoEKernel(layout, activation, (config,) * len(TOKEN_BUCKETS))
    packed, experts = (
        (kernel.pack(w13, gated=True), kernel.pack(w2)),
        trial.ExpertSample([0], w13, w2, activation, kernel.reference),
    )

    def run(x, weights, ids):
        out = torch.full_like(x, torch.nan)
        kernel(out, x, *packed, weights, ids)
        return out

    weights, luck = torch.rand(2, tokens, top_k, generator=generator)
    return experts.try_kernel(run, experts.inputs(tokens, torch.bfloat16, generator), weights, -(luck > taken).int())


def test_the_custom_op_is_checked_on_the_path_of_two_launches(monkeypatch):
    tall = TILE._replace(block_m=128)
    batch = 70, 64, MoEConfig(tall, tall, fused_sum=True), 0.05
    assert trial_of(*batch) < 0.01
    drop_the_last_program(monkeypatch)
    with pytest.raises(MismatchError):
        trial_of(*batch)


def test_every_piece_of_a_large_batch_is_checked(monkeypatch):
    monkeypatch.setattr(trial, "_TOKENS_AT_ONCE", 2)
    monkeypatch.setattr(moe, "token_chunks", lambda *_: [slice(0, 5), slice(5, 8)])
    assert trial_of(8, 2, PLAIN) < 0.01
    after(monkeypatch, moe, "moe", lambda out: out[2:].mul_(1.1 if len(out) == 3 else 1))
    with pytest.raises(MismatchError, match="counted from token 2"):
        trial_of(8, 2, PLAIN)
    monkeypatch.setattr(moe, "token_chunks", lambda *_: [slice(0, 4), slice(4, 5)])
    with pytest.raises(MismatchError, match="of 8 tokens, the kernels ran 5"):
        trial_of(8, 2, PLAIN)


def outliers_and_dead_rows(w13, w2):
    w13.row_scales[:, [3, 128 + 3]] *= 30
    w13.row_scales[:, 10:40] *= 1e-20
    w2.row_scales[:, 7] *= 100
    w2.row_scales[:, 9] = 0
    w13.scales[:, ::4, 0] *= 64


@pytest.fixture
def shares(monkeypatch):
    """How much of its limit each measure took."""
    seen = []

    def keep(*arguments, measure=bounds._shares):
        found = measure(*arguments)
        seen.extend(share for share, _ in found)
        return found

    monkeypatch.setattr(bounds, "_shares", keep)
    return seen


@pytest.mark.parametrize("activation", [SWIGLU, CLAMPED, SITU], ids=["swiglu", "clamped", "situ"])
@each_layout
def test_outliers_and_dead_rows_leave_a_margin(shares, layout, activation):
    layout = Layout(INT4, layout.backend, layout.arch)
    trial_of(8, 16, FUSED, plant=outliers_and_dead_rows, activation=activation, layout=layout)
    assert 0.05 < max(shares) < 0.5


def test_hoppers_sums_leave_a_margin_in_a_layer_as_wide_as_k2s(monkeypatch, shares):
    sum_as_hopper(monkeypatch)
    trial_of(2, 8, FUSED, plant=outliers_and_dead_rows, hidden=7168, layout=Layout(INT4, "w4a8", SM90))
    assert 0.05 < max(shares) < 0.5


def test_hoppers_sums_leave_a_margin_in_the_longest_linear_layer(monkeypatch, shares):
    sum_as_hopper(monkeypatch)
    error = check_layer(Layout(MXFP4, "w4a8", SM90), LinearShape(128, 18432), [TILE], torch.float16, "cpu")
    # Exact sums would be within 0.03%.
    assert 0.002 < error < 0.01
    assert max(shares) < 0.5
