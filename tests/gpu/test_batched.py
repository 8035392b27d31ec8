"""The batched format at real sizes, and under a graph."""

import pytest
import torch

from tests.helpers.cases.dispatched import Batches
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS, formats_of
from vllm_kimi_plugin.tuning.defaults import default_schedule


def batches_of(gpu, device, model, capacity, width=None):
    layout, shape = Layout(FORMATS[formats_of(model)[0]], "w4a8", gpu.arch), MOE_WORKLOADS[model]
    schedule = default_schedule(gpu, layout, torch.bfloat16, shape)
    return Batches.of(layout, device, schedule, shape, capacity, width), shape


def counts_for(shape, tokens):
    """The last expert gets every token, and every third gets none."""
    return [*(expert % 3 * tokens // shape.local_experts for expert in range(shape.local_experts - 1)), tokens]


@pytest.mark.parametrize(("model", "width"), [("k2-ep8", None), ("k3-ep8", 4096)])
def test_graph_replay_with_new_counts(gpu, device, model, width):
    batches, shape = batches_of(gpu, device, model, 512, width)
    for tokens in (16, 512):
        batches.dispatch([0] * shape.local_experts).run(tokens, shape.top_k)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            batches.run(tokens, shape.top_k)
        for counts in (counts_for(shape, tokens), counts_for(shape, tokens // 2)[::-1]):
            batches.dispatch(counts)
            graph.replay()
            batches.assert_right()


def test_batches_beyond_32_bit_offsets(gpu, device):
    batches, shape = batches_of(gpu, device, "k2-ep8", 8192)
    assert batches.x.numel() > 2**31
    batches.dispatch(counts_for(shape, 8192)).run(8192, shape.top_k).assert_right()
