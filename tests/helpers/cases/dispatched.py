"""The formats that all-to-all dispatch hands over: padded rows, and a padded batch for each expert."""

from dataclasses import dataclass

import pytest
import torch

from tests.helpers.kernels.cases import FUSED, PLAIN, SITU, TILE, MoECase, after, each_backend
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe import batched
from vllm_kimi_plugin.kernels.moe import layer as moe_module
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError
from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tools.analysis.released import tolerance

SHAPE, CAPACITY, UNTOUCHED = MoEShape(5, 2, 256, 128, SITU), 19, 7.0
COUNTS = [0, CAPACITY, 3, 0, 1]
SPLIT = MoEConfig(TILE._replace(split_k=2), TILE._replace(block_n=64))
SHORT_K = MoEConfig(TILE._replace(block_m=32, heights=2), TILE)
UNSORTED = PLAIN._replace(unsorted=True)


def assert_near(result, expected, layout):
    # Only Hopper's own sums stray that far.
    is_hopper = result.is_cuda and not layout.arch.is_amd
    assert relative_error(result, expected) < (tolerance(layout, result.dtype, is_moe=True) if is_hopper else 6e-3)


@dataclass
class Batches:
    """Dispatch's buffers, with NaN in every place that holds no token."""

    case: MoECase
    kernel: MoEKernel
    x: torch.Tensor
    out: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def of(cls, layout, device, schedule, shape=SHAPE, capacity=CAPACITY, width=None, dtype=torch.bfloat16):
        case = MoECase.random(layout, shape, 1, device, dtype)
        case.expert_map = None
        x, out = case.x.new_empty(2, shape.local_experts, capacity, width or shape.hidden)
        schedule = (schedule,) * len(TOKEN_BUCKETS) if isinstance(schedule, MoEConfig) else schedule
        batches = cls(case, MoEKernel(layout, shape.activation, schedule), x, out, x.new_zeros(len(x)).int())
        batches.packed = case.packed()
        return batches

    def dispatch(self, counts):
        case, hidden = self.case, self.case.x.shape[1]
        self.counts.copy_(torch.tensor(counts))
        self.live = torch.arange(self.x.shape[1], device=self.x.device) < self.counts[:, None]
        case.ids = self.live.nonzero()[:, :1]
        case.weights = torch.ones_like(case.ids, dtype=torch.float32)
        generator = torch.Generator(self.x.device).manual_seed(sum(counts))
        case.x = 8 * case.x.new_empty(len(case.ids), hidden).normal_(generator=generator)
        self.x.fill_(torch.nan)[self.live] = torch.nn.functional.pad(case.x, (0, self.x.shape[2] - hidden))
        self.out.fill_(UNTOUCHED)
        return self

    def run(self, tokens=CAPACITY, top_k=2):
        self.kernel.batched(self.out, self.x, *self.packed, self.counts, tokens, top_k)
        return self

    def assert_right(self):
        result, hidden = self.out[self.live], self.case.x.shape[1]
        assert_near(result[:, :hidden], self.case.expected(), self.case.layout)
        assert not result[:, hidden:].any()
        assert (self.out[~self.live] == UNTOUCHED).all()


@each_backend
def test_batches_with_empty_experts_a_full_one_and_nan_in_the_padding(gpu, device, backend):
    """The weights' format matters only to the GEMMs, which are the standard format's."""
    Batches.of(Layout(MXFP4, backend, gpu.arch), device, PLAIN).dispatch(COUNTS).run().assert_right()


@pytest.mark.parametrize(
    ("config", "shape", "width", "dtype"),
    [
        (SPLIT, SHAPE._replace(intermediate=256), None, torch.bfloat16),
        (SHORT_K, SHAPE, None, torch.float16),
        (FUSED, SHAPE._replace(hidden=128), 384, torch.bfloat16),
        (PLAIN, SHAPE._replace(hidden=160), None, torch.bfloat16),
    ],
    ids=["split", "heights", "padded-width", "odd-width"],
)
def test_batches_with_other_configs_and_widths(gpu, device, config, shape, width, dtype):
    batches = Batches.of(Layout(MXFP4, "w4a8", gpu.arch), device, config, shape, width=width, dtype=dtype)
    batches.dispatch(COUNTS).run().assert_right()


@pytest.fixture
def batches(gpu, device):
    return Batches.of(Layout(MXFP4, "w4a8", gpu.arch), device, PLAIN)


def test_batches_follow_the_counts_on_the_device(batches):
    """One recording serves them all. An expert with no token is not read, and a program may take several tokens."""
    for weight in batches.packed:
        weight.row_scales[1:3] = torch.nan
    batches.dispatch([0] * 5).run(4, 8)
    assert (batches.out == UNTOUCHED).all()
    batches.dispatch([17, 0, 0, 2, 13]).run(4, 8).assert_right()


def test_more_tokens_than_were_promised_give_nan_and_stay_in_bounds(batches):
    batches.dispatch([3, 0, 0, 4, 2]).run(4, 2)
    assert batches.out[batches.live].isnan().all()
    assert (batches.out[~batches.live] == UNTOUCHED).all()


def test_batches_run_in_groups_of_experts(batches, monkeypatch):
    monkeypatch.setattr(moe_module, "expert_chunks", lambda *_: [slice(0, 1), slice(1, 3), slice(3, 5)])
    batches.dispatch(COUNTS).run().assert_right()


@pytest.mark.parametrize(
    ("config", "backend"), [(PLAIN, "w4a16"), (FUSED, "w4a8"), (UNSORTED, "w4a8")], ids=["plain", "fused", "unsorted"]
)
def test_padded_rows_with_nan_change_no_token(gpu, device, config, backend):
    """Expert 3 gets every token and expert 4 none. Ranks pad their own rows, so padding also lies between tokens."""
    layout, tokens = Layout(MXFP4, backend, gpu.arch), 8 if config.unsorted else 24
    case = MoECase.random(layout, SHAPE._replace(experts=6, expert_parallel=2), tokens, device)
    rows = torch.arange(tokens, device=device)
    case.ids = torch.stack([torch.full_like(rows, 3), rows % 2 * 4 + 1], 1)
    expected, is_padding = case.expected(), rows % 8 >= 6
    case.x[is_padding], case.weights[is_padding], case.ids[is_padding] = torch.nan, torch.nan, -1
    result = case.run(config)
    assert_near(result[~is_padding], expected[~is_padding], layout)
    assert not result[is_padding].any()


def test_the_self_check_covers_the_batched_format(gpu, device, monkeypatch):
    case = Layout(MXFP4, "w4a8", gpu.arch), SHAPE, [PLAIN], torch.bfloat16, device
    monkeypatch.setattr("vllm_kimi_plugin.kernels.selfcheck.layers.check_routing", lambda *_: None)
    assert check_layer(*case, batched=True) < 0.01

    for fault, words in ((lambda out: out[-1, 0].mul_(1.1), "row"), (lambda out: out[1, 0].zero_(), "padding")):
        with monkeypatch.context() as patch, pytest.raises(MismatchError, match=words):  # noqa: PT012
            after(patch, batched, "down_products", fault)
            check_layer(*case, batched=True)
