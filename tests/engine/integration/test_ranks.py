"""One rank's failed self-check moves every rank."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module


def layout_on_rank(rank, rendezvous):
    import torch
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    from tests.helpers.selection import deployment, layer, select
    from vllm_kimi_plugin import register
    from vllm_kimi_plugin.integration.ranks import Ranks
    from vllm_kimi_plugin.integration.verified import verified_kernel
    from vllm_kimi_plugin.kernels.selfcheck import layers as selfcheck
    from vllm_kimi_plugin.kernels.shapes import LinearShape
    from vllm_kimi_plugin.tools.dryrun.interpreter import fix_interpreter

    def faulty(kernel, x, weight, call=selfcheck.LinearKernel.__call__):
        return call(kernel, x * (2 if rank == 1 and not kernel.layout.portable else 1), weight)

    register()
    fix_interpreter()
    selfcheck.LinearKernel.__call__ = faulty
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(2, rank, rendezvous, rank, "gloo")
        distributed.initialize_model_parallel(tensor_model_parallel_size=2)
        dense = layer(shape=LinearShape(128, 128))
        return str(verified_kernel(dense, select(dense), deployment(), torch.float32, Ranks()).layout)


def layouts_of_two_ranks(rendezvous):
    """vLLM is imported once, and the ranks are forks."""
    os.environ["VLLM_KIMI_DRY_RUN"] = "mi300x"
    import_module("vllm.config")
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(layout_on_rank, range(2), [rendezvous] * 2, timeout=300))


def test_ranks_fall_back_together(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        layouts = pool.submit(layouts_of_two_ranks, f"file://{tmp_path}/store").result()
    assert layouts == ["nvfp4/adaptive/gfx942/portable"] * 2
