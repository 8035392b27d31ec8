import torch

from tests.helpers.forks import in_compiling_process
from vllm_kimi_plugin.hardware import ARCHITECTURES
from vllm_kimi_plugin.kernels.launch.offline import compile_launch
from vllm_kimi_plugin.kernels.launch.steps import record_launches
from vllm_kimi_plugin.kernels.moe.routing import route
from vllm_kimi_plugin.kernels.shapes import MAX_EXPERTS


def shared_memory_at_the_limit():
    with torch.device("meta"), record_launches() as launches:
        route(torch.empty(1, 8, dtype=torch.int32), torch.empty(MAX_EXPERTS, dtype=torch.int32), MAX_EXPERTS, 16)
    return {arch: compile_launch(launches[0], arch).metadata.shared for arch in ARCHITECTURES.values()}


def test_routing_fits_shared_memory_at_its_limit():
    for arch, used in in_compiling_process(shared_memory_at_the_limit).items():
        assert used <= arch.shared_memory_bytes, arch.name
