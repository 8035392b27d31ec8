"""A rank's slice that ends within one of the checkpoint's groups, through vLLM's real layers and loaders."""

import dataclasses
from unittest import mock

import pytest
import torch

from tests.formats import packed
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import MoEShape

SIZE, TOKENS = 256, 32
_CUTS = {"llmc-w4a16": 4, "llmc-w4a16-g64": 8, "llmc-w4afp8": 8}
_CUTS |= {"llmc-w4a16-asym": 4, "awq": 8, "gptq": 4, "gptq-zp": 8}
each_cut = pytest.mark.parametrize(("dialect", "ranks"), _CUTS.items())
each_backend = pytest.mark.parametrize(("backend", "limit"), [("w4a16", 1e-5), ("w4a8", 0.1), ("fp8-compute", 0.1)])


@pytest.fixture
def checkpoint(dry_run, monkeypatch, dialect, backend):
    """vLLM's config of it, and three matrices."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    from vllm_kimi_plugin.integration.measure.stock_peers import lone_engine

    monkeypatch.setenv("VLLM_KIMI_BACKEND", backend)
    monkeypatch.setenv("VLLM_KIMI_DRY_RUN_KERNELS", "reference")
    # vLLM collects as it leaves, which takes a second.
    monkeypatch.setattr("gc.collect", lambda: 0)
    (config, matrices), generator = packed.load(dialect), torch.Generator().manual_seed(0)
    with lone_engine("cpu"):
        config |= {"ignore": [], "modules_in_block_to_quantize": ["a"]}
        quant_config = get_quantization_config(config.get("quant_method", "compressed-tensors")).from_config(config)
        yield quant_config, [packed.sized(matrix, SIZE, SIZE, generator) for matrix in matrices]


def tokens():
    return torch.randn(TOKENS, SIZE, generator=torch.Generator().manual_seed(0))


@each_cut
@each_backend
def test_experts(checkpoint, ranks, limit):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig

    from vllm_kimi_plugin.integration.lone_layer import lone_layer, run_experts

    (quant_config, matrices), x, total = checkpoint, tokens(), 0
    gate, up, down = (matrix.pop("value") for matrix in matrices)
    for rank in range(ranks):
        parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), tp_size=ranks, tp_rank=rank)
        with mock.patch.object(FusedMoEParallelConfig, "make_no_parallel", return_value=parallel):
            layer = lone_layer(MoEShape(1, 1, SIZE, SIZE), quant_config, "model.experts", torch.float32)
        for shard, matrix in zip(("w1", "w3", "w2"), matrices, strict=True):
            for name, tensor in matrix.items():
                name = f"w2_{name}" if shard == "w2" else f"w13_{name}"
                getattr(layer, name).weight_loader(getattr(layer, name), tensor, name, shard, 0)
        layer.quant_method.process_weights_after_loading(layer)
        total += run_experts(layer, x.clone(), torch.ones(TOKENS, 1), torch.zeros(TOKENS, 1).int())
    assert relative_error(total, (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T) < limit


@each_cut
@each_backend
def test_a_dense_layer(checkpoint, monkeypatch, ranks, limit):
    from vllm.model_executor import parameter
    from vllm.model_executor.layers import linear

    (quant_config, [matrix, *_]), x, total = checkpoint, tokens(), 0
    value = matrix.pop("value")
    for rank, columns in enumerate(x.chunk(ranks, 1)):
        for module in (linear, parameter):
            monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: ranks)
            monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda rank=rank: rank)
        layer = linear.RowParallelLinear(SIZE, SIZE, False, reduce_results=False, quant_config=quant_config, prefix="a")
        for name, tensor in matrix.items():
            getattr(layer, name).weight_loader(getattr(layer, name), tensor)
        layer.quant_method.process_weights_after_loading(layer)
        total += layer(columns.contiguous())[0]
    assert relative_error(total, x @ value.T) < limit
