"""The targets that need no GPU."""

import json
import math
import subprocess
import sys

import pytest
import torch

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.offline import moe_launches
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.workloads import MOE_WORKLOADS

each_model = pytest.mark.parametrize("model", MOE_WORKLOADS)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    "shapes", [[], pytest.param(["--every-shape"], marks=pytest.mark.slow)], ids=["shortest-k", "every-shape"]
)
def test_machine_code(arch, shapes):
    command = [
        sys.executable,
        "-m",
        "vllm_kimi_plugin.cli.main",
        "bench",
        "--static",
        "--json",
        "--arch",
        arch,
        *shapes,
    ]
    kernels = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len({(kernel["format"], kernel["kernel"]) for kernel in kernels}) == 9
    for kernel in kernels:
        assert kernel["alu_per_weight"] <= (3.0 if kernel["format"] == "int4" else 2.0), kernel
        assert kernel["rescale_per_weight"] <= 1.2, kernel
        assert kernel["spills"] == 0, kernel
        assert kernel["shared_memory_bytes"] <= ARCHITECTURES[arch].shared_memory_bytes, kernel
        if arch == "sm90":
            assert kernel["mma"].endswith(".E4M3.E4M3"), kernel
            assert (kernel["weights_in_registers"], kernel["wgmma_serialized"]) == (True, False), kernel
            assert kernel["wgmma_hazards"] == 0, kernel
        else:
            assert kernel["mma"].endswith(("_fp8_fp8", "_f8f6f4")), kernel
        if (arch, kernel["format"]) == ("gfx950", "mxfp4"):
            assert kernel["mma"].startswith("v_mfma_scale_"), kernel


def launches_by_tokens(gpu, number_format, model):
    layout, shape = Layout(number_format, "w4a8", gpu.arch), MOE_WORKLOADS[model]
    configs = default_schedule(gpu, layout, torch.bfloat16, shape)
    return {
        tokens: moe_launches(shape, layout, config, tokens)
        for tokens, config in zip(TOKEN_BUCKETS, configs, strict=True)
    }


@each_model
def test_launches_and_scratch(gpu, model):
    launches, shape = launches_by_tokens(gpu, FORMATS["mxfp4"], model), MOE_WORKLOADS[model]
    assert max(len(launches[tokens]) for tokens in TOKEN_BUCKETS if tokens <= 256) <= 6

    # With expert parallelism, a rank gets only its share of the token's experts.
    busy_share = max(1, shape.top_k // shape.expert_parallel) / shape.top_k
    gemms = [one for one in launches[1] if "BLOCK_N" in one.kwargs]
    assert [math.prod(one.grid) * busy_share >= gpu.units for one in gemms] == [True, True]

    for tokens in (512, 16384):
        largest = max(one.numel() for launch in launches[tokens] for one in launch.args[:1])
        assert largest <= tokens * max(shape.hidden, shape.top_k * shape.intermediate)
