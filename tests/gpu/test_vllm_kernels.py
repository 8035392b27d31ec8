"""vLLM's kernels as the plugin sets them up: stock's default, the steered ones, and fp8-compute's."""

import pytest

from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.timing.clock import Clock
from vllm_kimi_plugin.tuning.timing.problem import Problem


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("nvfp4", WORKLOADS["k2-tp8"]),
        ("int4", WORKLOADS["k2-tp8"]),
        ("int4-zp-g128", WORKLOADS["k2-tp8"]),
        ("mxfp4", WORKLOADS["v4-ep8"]),
        ("mxfp4", WORKLOADS["k3-tp8"]._replace(intermediate=96)),
        ("nvfp4", LinearShape(2112, 7168)),
        ("nvfp4", LinearShape(7168, 576)),
    ],
    ids=["k2-nvfp4", "k2-int4", "k2-zero-points", "v4", "k3-padded", "padded-rows", "padded-columns"],
)
def test_every_choice(gpu, device, name, shape):
    pytest.importorskip("vllm")
    from vllm_kimi_plugin.integration.measure.stock_peers import lone_engine, stock_peers

    clock, problem = Clock(), Problem(KERNEL_FORMATS[name], shape, device)
    with lone_engine(device):
        for index, peer in enumerate(stock_peers(problem)):
            # On AMD, stock's default may round activations to FP4.
            allowed = peer.allowed_error if index == 0 and gpu.arch.is_amd else 0.1
            for tokens in (1, 333):
                timing = peer.time(clock, problem, problem.batches(tokens, "uniform", 1))
                assert timing.failure is None, peer.name
                assert timing.error < allowed, peer.name
            peer.copies.clear()
