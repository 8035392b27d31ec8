"""One rank's experts behind vLLM's own dispatch classes, and after vLLM's own EPLB code has moved them."""

import dataclasses
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.helpers.fakes.all2all import LIBRARIES, MOST_TOKENS, RANKS
from tests.helpers.fakes.quantization import CONFIGS
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import FORMATS, MXFP4
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.tuning.timing.problem import Problem

FUSED_MOE = "vllm.model_executor.layers.fused_moe"
# DeepEP's backends round this hidden size up to 256.
SHAPE = MoEShape(experts=6, top_k=2, hidden=128, intermediate=128, expert_parallel=RANKS)
# Expert 0 gets all but one token, expert 2 none, and the last token needs no expert here.
ROUTES = torch.tensor([[0, 4], [1, 0], [3, 0], [0, 1], [5, 3]])


@pytest.fixture
def load(dry_run, monkeypatch):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
    from vllm.model_executor.layers.quantization import get_quantization_config

    from vllm_kimi_plugin.integration import lone_layer
    from vllm_kimi_plugin.integration.measure import stock_peers

    def load(problem, dialect, backend, **parallel):
        monkeypatch.setenv("VLLM_KIMI_BACKEND", backend)
        monkeypatch.setattr(lone_layer, "TOKEN_BUCKETS", [MOST_TOKENS])
        config = get_quantization_config("compressed-tensors").from_config(dict(CONFIGS[dialect]))
        parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), **parallel)
        with mock.patch.object(FusedMoEParallelConfig, "make_no_parallel", return_value=parallel):
            layer = lone_layer.lone_layer(problem.shape, config, "model.experts", torch.bfloat16)
        stock_peers._fill(layer, problem, layer.quant_method.dialect)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    # Other tests cover it, and it would take most of the time here.
    monkeypatch.setattr("vllm_kimi_plugin.integration.verified.check_layer", mock.Mock(return_value=0.0))
    with stock_peers.lone_engine("cpu"):
        yield load


@pytest.fixture
def library(load, monkeypatch, all2all):
    """vLLM imports these classes only where there is a GPU, and the library."""
    from vllm.distributed import get_ep_group
    from vllm.distributed.device_communicators.all2all import FlashInferNVLinkOneSidedManager
    from vllm.forward_context import DPMetadata, get_forward_context
    from vllm.model_executor.layers.fused_moe import all2all_utils

    for package in ("deep_ep", "mori", "flashinfer.fused_moe"):
        monkeypatch.setitem(sys.modules, package, mock.MagicMock())
    for module, prefix in (("deepep_ll", "DeepEPLL"), ("deepep_v2", "DeepEPV2"), ("mori", "Mori")):
        found = vars(import_module(f"{FUSED_MOE}.prepare_finalize.{module}"))
        for name in found.keys() & {f"{prefix}PrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"}:
            monkeypatch.setattr(all2all_utils, name, found[name], raising=False)
    monkeypatch.setattr(all2all_utils.DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", [256])
    # vLLM wants AITER on beside MoRI.
    monkeypatch.setattr("vllm._aiter_ops.rocm_aiter_ops.is_fused_moe_enabled", lambda: "mori" in all2all)

    library = LIBRARIES[all2all](SHAPE.local_experts)
    manager = mock.Mock(FlashInferNVLinkOneSidedManager, world_size=RANKS, dp_world_size=RANKS, rank=0)
    manager.get_handle.return_value = manager.get_communication.return_value = library
    monkeypatch.setattr(get_ep_group(), "device_communicator", SimpleNamespace(all2all_manager=manager, destroy=list))
    sizes = [len(ROUTES)] * RANKS
    monkeypatch.setattr(get_forward_context(), "dp_metadata", DPMetadata(torch.tensor(sizes), sizes))
    return library


@pytest.mark.parametrize("all2all", LIBRARIES)
def test_dispatch_and_combine_give_the_references_result(load, library, all2all):
    from vllm_kimi_plugin.integration import verified

    problem = Problem(MXFP4, SHAPE, "cpu")
    layer = load(problem, "mxfp4", "w4a16", dp_size=RANKS, all2all_backend=all2all)
    x, weights = 4 * torch.randn(len(ROUTES), SHAPE.hidden).bfloat16(), torch.rand(ROUTES.shape)
    width = layer.moe_config.hidden_dim
    assert width == (256 if "deepep" in all2all else SHAPE.hidden)
    assert layer.quant_method.weights(layer)[0].size[1] == SHAPE.hidden
    assert verified.check_layer.call_args.args[-1] == (all2all == "deepep_low_latency")

    ids = ROUTES.to(layer.quant_method.topk_indices_dtype)
    result = layer.forward_modular(torch.nn.functional.pad(x, (0, width - SHAPE.hidden)), weights, ids)
    expected = Reference().moe(x, *problem.weights, weights, ROUTES, problem.expert_map, SHAPE.activation)
    assert relative_error(result[:, : SHAPE.hidden], expected) < 0.006
    assert not result[:, SHAPE.hidden :].any()
    if "mori" in all2all:  # The stale rows that this step's tokens could have reached went to no expert.
        assert library.unread[:2].eq(0).all()


@pytest.mark.parametrize("all2all", LIBRARIES)
@pytest.mark.parametrize("switch", [RANKS * len(ROUTES) - 1, RANKS * len(ROUTES)], ids=["fp8", "exact"])
def test_adaptive_switches_by_the_tokens_sent_and_not_by_the_padding(load, library, all2all, switch, monkeypatch):
    monkeypatch.setenv("VLLM_KIMI_SELF_CHECK", "off")
    monkeypatch.setattr("vllm_kimi_plugin.tuning.profile.default_exact_tokens", lambda *_: switch)
    problem = Problem(MXFP4, SHAPE, "cpu")
    layer = load(problem, "mxfp4", "adaptive", dp_size=RANKS, all2all_backend=all2all)
    x, weights = 4 * torch.randn(len(ROUTES), SHAPE.hidden).bfloat16(), torch.rand(ROUTES.shape)
    padded = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - SHAPE.hidden))
    result = layer.forward_modular(padded, weights, ROUTES.to(layer.quant_method.topk_indices_dtype))
    exact = Reference().moe(x, *problem.weights, weights, ROUTES, problem.expert_map, SHAPE.activation)
    assert (relative_error(result[:, : SHAPE.hidden], exact) < 0.006) == (switch == RANKS * len(ROUTES))


@pytest.mark.parametrize("all2all", ["deepep_low_latency"])
def test_the_load_check_runs_the_batched_format(load, library, all2all, monkeypatch):
    from vllm_kimi_plugin.kernels.moe.layer import MoEKernel

    def wrong_when_full(kernel, out, *arguments, real=MoEKernel.batched):
        real(kernel, out, *arguments)
        out[-1, -1] *= 1.1

    monkeypatch.setattr(MoEKernel, "batched", wrong_when_full)
    with pytest.raises(PluginError, match="FAILED ITS SELF-CHECK"):
        load(Problem(MXFP4, SHAPE, "cpu"), "mxfp4", "w4a16", dp_size=RANKS, all2all_backend=all2all)


@pytest.mark.parametrize("backend", ["adaptive", "w4a8", "w4a16", "fp8-compute"])
@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4"])
def test_results_are_unchanged_after_eplb_has_moved_the_experts(load, monkeypatch, name, backend):
    from vllm.distributed.device_communicators.pynccl_wrapper import ncclDataTypeEnum
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    monkeypatch.setenv("VLLM_KIMI_SELF_CHECK", "off")
    layer = load(Problem(FORMATS[name], MoEShape(3, 1, 128, 128), "cpu"), name, backend, enable_eplb=True)
    x, weights, ids = torch.randn(2, 128).bfloat16(), torch.rand(2, 1), torch.tensor([[0], [2]])
    before, tensors = layer.forward_modular(x, weights, ids).clone(), layer.get_expert_weights()
    assert all(ncclDataTypeEnum.supports_torch_dtype(tensor.dtype) for tensor in tensors)

    old, new, buffers = torch.tensor([[0, 1, 2]]), torch.tensor([[2, 0, 0]]), list(map(torch.empty_like, tensors))
    group, communicator = torch.distributed.group.WORLD, mock.Mock(needs_recv_rows=False)
    rearrange_expert_weights_inplace(old, new, [tensors], buffers, group, communicator)
    assert torch.equal(layer.forward_modular(x, weights, torch.tensor([[2], [0]])), before)
