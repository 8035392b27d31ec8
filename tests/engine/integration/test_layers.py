"""vLLM's real MoE layer and loader, one rank at a time."""

import dataclasses
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.kernels.cases import ones
from vllm_kimi_plugin.formats import MXFP4
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tuning.timing.problem import Problem


@pytest.fixture
def load(dry_run, monkeypatch):
    """Builds a rank's layer and fills it, as far as `process_weights_after_loading`."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
    from vllm.model_executor.layers.quantization import get_quantization_config

    from vllm_kimi_plugin.integration import lone_layer
    from vllm_kimi_plugin.integration.measure import stock_peers

    def load(problem, backend, ranks=1, rank=0):
        monkeypatch.setenv("VLLM_KIMI_BACKEND", backend)
        config = get_quantization_config("compressed-tensors").from_config(dict(CONFIGS["mxfp4"]))
        parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), tp_size=ranks, tp_rank=rank)
        with mock.patch.object(FusedMoEParallelConfig, "make_no_parallel", return_value=parallel):
            layer = lone_layer.lone_layer(problem.shape, config, "model.experts", torch.bfloat16)
        stock_peers._fill(layer, problem, layer.quant_method.dialect)
        return layer

    with stock_peers.lone_engine("cpu"):
        yield load


def summed_over_ranks(load, problem, batch, backend, ranks):
    layers = [load(problem, backend, ranks, rank) for rank in range(ranks)]
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
    return sum(layer.forward_modular(*batch).float() for layer in layers)


@pytest.mark.parametrize("ranks", [2, 4])
def test_slices_of_192_and_96_give_the_unsharded_result(load, ranks):
    problem = Problem(MXFP4, MoEShape(1, 1, 128, 384), "cpu")
    [batch] = problem.batches(3, "uniform", 1)
    assert problem.error(batch, summed_over_ranks(load, problem, batch, "w4a16", ranks)) < 0.005


def test_fp8_blocks_do_not_straddle_ranks(load):
    """Three blocks with scales 1, 2 and 4, of which the second is cut in half."""
    problem = Problem(MXFP4, MoEShape(1, 1, 128, 384), "cpu")
    problem.weights = w13, w2 = ones(MXFP4, (1, 768, 128), "cpu"), ones(MXFP4, (1, 128, 384), "cpu")
    w2.scales.add_(torch.arange(3, dtype=torch.uint8).repeat_interleave(4))
    w13.scales[:, 384:].sub_(7)
    batch = torch.ones(1, 128).bfloat16(), torch.ones(1, 1), torch.zeros(1, 1).int()
    result = summed_over_ranks(load, problem, batch, "fp8-compute", 2)
    assert relative_error(result, torch.full((1, 128), 128.0 * 128 * (1 + 2 + 4))) < 1e-6


class PeakMemory(TorchDispatchMode):
    """Of the tensors made within it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        old = {id(one.untyped_storage()) for one in tree_leaves(args) if isinstance(one, torch.Tensor)}
        storages = [one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor)]
        self.live.update(storage for storage in storages if id(storage) not in old)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("backend", ["fp8-compute", "w4a8"])
def test_conversion_holds_one_layer_and_a_chunk(load, monkeypatch, backend):
    chunk = 2**16
    monkeypatch.setattr("vllm_kimi_plugin.formats.weight.CHUNK_WEIGHTS", chunk)
    monkeypatch.setenv("VLLM_KIMI_SELF_CHECK", "off")
    layer = load(Problem(MXFP4, MoEShape(64, 1, 256, 128), "cpu"), backend)
    sources = [weakref.ref(one.untyped_storage()) for one in layer.parameters()]
    with PeakMemory() as memory:
        layer.quant_method.process_weights_after_loading(layer)
    output = sum(one.nbytes for one in layer.parameters())
    assert output <= memory.peak <= output + 32 * chunk
    assert not any(source() for source in sources)
