"""What a recording refuses, where it puts scratch, and what a call allocates."""

import random
from functools import partial
from itertools import combinations

import pytest
import torch

from benchmarks import host_time
from tests.helpers.forks import in_compiling_process
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.config import config_for
from vllm_kimi_plugin.kernels.launch.offline import moe_steps
from vllm_kimi_plugin.kernels.launch.replay import BatchLimit, Recording, recording_for, run_recorded
from vllm_kimi_plugin.kernels.launch.steps import Call, Launch, record_launches, record_steps, submit, zero
from vllm_kimi_plugin.kernels.launch.workspace import lay_out
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.hidden import offer_hidden, record_hidden
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule


def meta(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="meta")


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_share_no_byte(seed):
    pick = random.Random(seed)
    given, *buffers = (meta(pick.randint(1, 5000)) for _ in range(12))
    uses = [pick.sample(range(len(buffers)), 2) for _ in range(10)]
    steps = [Launch(None, (1,), (given, buffers[first][1:]), {"named": buffers[second]}) for first, second in uses]
    nbytes, offsets = lay_out(steps, [given, None])
    spans = []
    for index in {index for pair in uses for index in pair}:
        times = [time for time, pair in enumerate(uses) if index in pair]
        start = offsets.pop(buffers[index].untyped_storage())
        assert start % 512 == 0
        assert start + len(buffers[index]) <= nbytes
        spans.append((set(range(times[0], times[-1] + 1)), set(range(start, start + len(buffers[index])))))
    assert not offsets
    assert not any(a[0] & b[0] and a[1] & b[1] for a, b in combinations(spans, 2))


def test_space_is_used_again_after_its_last_step():
    a, b, c = meta(1024), meta(512), meta(1024)
    assert lay_out([Call(None, (a, b)), Call(None, (b, c))], []).nbytes == 1536


def test_offered_values_outlast_later_steps():
    def layer(_key, out):
        hidden, later = out.new_empty(4), out.new_empty(4)
        submit(Call(torch.Tensor.fill_, (hidden, 7)))
        offer_hidden(4, partial(torch.take, hidden))
        zero(later)

    with record_hidden() as pieces:
        run_recorded(layer, "", torch.empty(4))
    ((_, read),) = pieces
    assert read(torch.arange(4)).tolist() == [7] * 4


def test_a_view_of_an_argument_keeps_its_offset_and_strides():
    memory = torch.full((4, 4), -1)
    run_recorded(lambda _key, out: zero(out.view(torch.int32)[1:, 2::4]), "", memory[1:])
    assert (memory != -1).nonzero().tolist() == [[2, 1], [2, 3], [3, 1], [3, 3]]


def test_triton_sees_a_meta_views_alignment():
    assert meta(64)[4:].data_ptr() == 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "operation",
    [
        torch.Tensor.zero_,
        torch.Tensor.clone,
        torch.Tensor.half,
        torch.zeros_like,
        lambda out: out.T.contiguous(),
        lambda out: out.T.reshape(-1),
        lambda _out, outside=torch.ones(2): zero(outside),  # noqa: B008
    ],
)
def test_what_a_replay_would_lose_is_refused(mode, operation):
    with mode(), pytest.raises(RuntimeError, match="cannot be replayed"):
        run_recorded(lambda _key, out: operation(out), "", torch.ones(2, 2))


def test_tensors_on_two_devices_are_refused():
    """A launcher checks where a tensor is, but not an address."""
    with pytest.raises(ValueError, match="must be on one device"):
        run_recorded(lambda *_: None, "", torch.ones(2), meta(2))


def test_a_memset_is_a_step_and_no_launch():
    tensor = torch.ones(2)
    with record_steps() as steps:
        zero(tensor)
    with record_launches() as launches:
        zero(tensor)
    assert ([type(step) for step in steps], launches, tensor.tolist()) == ([Call], [], [1, 1])


def allocations():
    counts = {}
    for name in ("h100", "mi300x"):
        host_time.launch_nothing(NAMED_GPUS[name])
        for layer in host_time.LAYERS:
            for tokens in host_time.TOKENS:
                call = host_time.make_call(NAMED_GPUS[name], WORKLOADS[layer], tokens, "cpu")
                call()
                counts.setdefault(layer, set()).add(host_time.count_allocations(call))
    return counts


def test_a_call_allocates_its_workspace_and_its_result():
    assert in_compiling_process(allocations) == {"k2-tp8": {1}, "k2-mlp-down-tp8": {2}}


def grids_and_scratch(name):
    """For each count: what a replay launches and allocates, beside what the layer's own Python does."""
    gpu, shape, grids, sizes, results = NAMED_GPUS[name], WORKLOADS["k2-tp8"]._replace(experts=48), [], [], []
    host_time.launch_nothing(gpu)
    host_time.IdleKernel.run = property(lambda _kernel: lambda *arguments: grids.append(arguments[:3]))
    allocate, layout = Recording.allocate, Layout(NVFP4, "w4a8", gpu.arch)
    Recording.allocate = lambda *arguments: sizes.append(len(workspace := allocate(*arguments))) or workspace
    for tokens in (3, 5, 100, 128, 1025, 1777):
        grids.clear()
        host_time.make_call(gpu, shape, tokens, "cpu")()
        config = config_for(default_schedule(gpu, layout, torch.bfloat16, shape), tokens)
        steps, given = moe_steps(shape, layout, config, tokens)
        own = [step.full_grid for step in steps if isinstance(step, Launch)]
        results.append((grids == own, sizes[-1] - lay_out(steps, given, tokens).nbytes))
    return results, recording_for.cache_info().misses


@pytest.mark.parametrize("name", ["h100", "mi300x"])
def test_a_smaller_batch_gets_its_own_grids_and_little_more_than_its_own_scratch(name):
    results, recordings = in_compiling_process(grids_and_scratch, name)
    assert recordings == 4
    # Only the routing's tables keep the size of the bucket's largest batch.
    assert all(same_grids and 0 <= surplus < 2**17 for same_grids, surplus in results), results


def test_tensors_that_are_not_one_batch_are_refused():
    with pytest.raises(ValueError, match="do not hold one batch"):
        run_recorded(lambda *_: None, "", torch.ones(3), torch.ones(2), batch=BatchLimit(2, 4))


def test_a_part_of_a_per_token_tensor_is_refused():
    with pytest.raises(RuntimeError, match="cannot be replayed for a smaller batch"):
        run_recorded(lambda _key, out: zero(out[1:]), "", torch.ones(3), batch=BatchLimit(1, 4))
