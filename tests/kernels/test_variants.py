"""No request waits for the compiler: start-up launches every kernel that a batch can. Real sizes, meta tensors."""

import random

import pytest
import torch

from tests.helpers.forks import in_compiling_process
from vllm_kimi_plugin.formats import INT4, MXFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels import linear
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig
from vllm_kimi_plugin.kernels.launch import replay
from vllm_kimi_plugin.kernels.launch.offline import specialize
from vllm_kimi_plugin.kernels.launch.steps import record_launches
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe import layer as moe
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.kernels.selfcheck import routing as routing_check
from vllm_kimi_plugin.kernels.selfcheck.variants import variant_token_counts
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tools.bench.workloads import EVERY_LAYER, WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule

DTYPE = torch.bfloat16


def meta(*size, dtype=DTYPE):
    return torch.empty(size, dtype=dtype, device="meta")


class Layer:
    def __init__(self, gpu, backend, workload, split_prefill, number_format=MXFP4):
        self.shape = shape = EVERY_LAYER[workload]
        self.layout = layout = Layout(number_format, backend, gpu.arch)
        schedule = default_schedule(gpu, layout, DTYPE, shape)
        if split_prefill:  # As a profile may. The float32 parts pass 2 GiB between buckets that share a config.
            last = schedule[-1]
            schedule = (
                *schedule[:-3],
                *[MoEConfig(last.gate_up._replace(split_k=2), last.down._replace(split_k=2))] * 3,
            )
        if isinstance(shape, MoEShape):
            self.kernel = moe.MoEKernel(layout, shape.activation, schedule)
            sizes = [(shape.local_experts, *shape.gate_up), (shape.local_experts, *shape.down)]
            self.expert_map = meta(shape.experts, dtype=torch.int32) if shape.expert_parallel > 1 else None
        else:
            self.kernel, sizes = linear.LinearKernel(layout, shape.outputs, schedule), [(1, *shape)]
        self.weights = [PackedWeight.empty(layout, *size, DTYPE, "meta") for size in sizes]

    def call(self, tokens, buffer=meta, ids=torch.int32, weights=torch.float32):
        """The custom op's own body: given meta tensors, the op itself would run its fake."""
        if isinstance(self.shape, MoEShape):
            out, x = buffer(tokens, self.shape.hidden), buffer(tokens, self.shape.hidden)
            routes = (meta(tokens, self.shape.top_k, dtype=dtype) for dtype in (weights, ids))
            moe._moe_op(out, x, *self.weights, *routes, self.expert_map, self.kernel.key)
        else:
            linear._linear_op(meta(tokens, self.shape.inputs), *self.weights[0], self.kernel.key)

    def start_up(self, largest_batch):
        for tokens in variant_token_counts(self.kernel, self.shape, DTYPE, largest_batch):
            self.call(tokens)
        if isinstance(self.shape, MoEShape):
            for slots, dtype in routing_check._CASES:
                routing_check.route(
                    meta(slots, dtype=dtype),
                    self.expert_map,
                    self.shape.local_experts,
                    16,
                    self.layout.overlaps_launches,
                )

    def serve(self):
        pick = random.Random(0)
        edges = {bucket + step for bucket in TOKEN_BUCKETS for step in (0, 1)}
        inside = {pick.randint(bucket // 2 + 1, bucket) for bucket in TOKEN_BUCKETS for _ in range(3)}
        edges |= {switch + step for step in (0, 1) if (switch := self.kernel.exact_tokens)}
        for tokens in edges | inside | {2 * TOKEN_BUCKETS[-1] + 3}:
            self.call(tokens)
        if isinstance(self.shape, MoEShape):
            self.call(2**18 + 1)
            self.call(7, ids=torch.int64, weights=DTYPE)
            self.call(7, ids=torch.uint32)
            for start, size in ((0, 2**30), (1, 2**20)):  # In a large workspace, and misaligned.
                self.call(7, lambda rows, width: meta(size)[start : start + rows * width].view(rows, width))  # noqa: B023

    def compiled_by(self, work):
        with record_launches() as launches:
            work()
        specialized = (specialize(launch, self.layout.arch) for launch in launches)
        return {(source.name, source.hash(), repr(options)) for source, options in specialized}


def late_compiles(gpu_name):
    """For each layer: the kernels that only requests would compile, and how many a single token leaves to them."""
    results = []
    for case in [
        ("adaptive", "v4-tp1", False),
        ("w4a16", "k3-ep8", False),
        ("w4a8", "v4-ep8", True),
        ("adaptive", "k2-mlp-gate-up-tp8", False),
    ]:
        layer = Layer(NAMED_GPUS[gpu_name], *case)
        served = layer.compiled_by(layer.serve)
        late = served - layer.compiled_by(lambda: layer.start_up(largest_batch=16))  # noqa: B023
        results.append(([name for name, *_ in late], len(served - layer.compiled_by(lambda: layer.call(1)))))  # noqa: B023
    return results


@pytest.mark.parametrize("gpu_name", ["h100", "mi300x"])
def test_start_up_launches_every_kernel_that_serves(gpu_name):
    for late, after_one_token in in_compiling_process(late_compiles, gpu_name):
        assert late == []
        assert after_one_token >= 3


def k2_compiles(gpu_name, backend):
    layers = (Layer(NAMED_GPUS[gpu_name], backend, f"k2-{layout}", False, INT4) for layout in ("tp8", "tp4", "ep8"))
    return [len(layer.compiled_by(lambda: layer.start_up(largest_batch=8192))) for layer in layers]  # noqa: B023


@pytest.mark.parametrize("gpu_name", ["h100", "mi300x", "mi355x"])
@pytest.mark.parametrize(("backend", "most"), [("adaptive", 36), ("w4a8", 30)])
def test_k2s_start_up_compiles_few_kernels(gpu_name, backend, most):
    assert 10 < max(in_compiling_process(k2_compiles, gpu_name, backend)) <= most


@pytest.mark.parametrize("workload", ["k2-tp8", "k2-ep8"])
def test_a_batch_above_the_switch_allocates_as_much_as_any_smaller_one(gpu, workload, monkeypatch):
    """vLLM profiles memory with its largest batch alone."""
    layer, sizes = Layer(gpu, "adaptive", workload, False, INT4), []
    allocate = replay.Recording.allocate
    monkeypatch.setattr(replay.Recording, "allocate", lambda self, tensors: sizes.append(len(allocate(self, tensors))))
    monkeypatch.setattr(replay.Recording, "run", lambda self, tensors, _: self.allocate(tensors))

    def peak(tokens):
        sizes.clear()
        layer.call(tokens)
        return max(sizes)

    assert peak(2048) >= max(map(peak, (1, 16, 256, 1024, 1536)))


def test_both_routing_paths_and_the_largest_batch_are_run_with_one_config():
    gpu, shape = NAMED_GPUS["h100"], WORKLOADS["v4-tp8"]
    layout = Layout(MXFP4, "w4a8", gpu.arch)
    kernel = moe.MoEKernel(layout, shape.activation, default_schedule(gpu, layout, DTYPE, shape, repeatable=True))
    assert variant_token_counts(kernel, shape, DTYPE, 8192) == (1, 513, 8192)
    assert variant_token_counts(kernel, shape, DTYPE, 10**6)[-1] == TOKEN_BUCKETS[-1] + 1
