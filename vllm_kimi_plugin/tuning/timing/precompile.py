"""Compile kernels on all cores, so that the launches which follow find them in Triton's cache."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from triton import knobs

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.kernels.config import Config, MoEConfig
from vllm_kimi_plugin.kernels.launch.offline import compile_launch, linear_launches, moe_launches, specialize
from vllm_kimi_plugin.kernels.launch.steps import Launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.shapes import MoEShape, Shape
from vllm_kimi_plugin.tuning.timing.problem import DTYPE

_MOST_THREADS = 16


def _launches(shape: Shape, layout: Layout, config: Config, tokens: int) -> list[Launch]:
    if isinstance(shape, MoEShape):
        assert isinstance(config, MoEConfig)
        return moe_launches(shape, layout, config, tokens, DTYPE)
    assert not isinstance(config, MoEConfig)
    return linear_launches(shape, layout, config, tokens, DTYPE)


def precompile(shape: Shape, layout: Layout, cases: Iterable[tuple[Config, int]]) -> None:
    """Compile the kernels of each config and token count. One that does not compile raises again when it is run."""
    if knobs.runtime.interpret:
        return
    # Threads will do: Triton's passes release the GIL, and ptxas is a program of its own.
    pool, compiling = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)), {}
    try:
        for config, tokens in cases:
            try:
                for launch in _launches(shape, layout, config, tokens):
                    source, options = specialize(launch, layout.arch)
                    if (key := (source.hash(), repr(options))) not in compiling:
                        compiling[key] = pool.submit(compile_launch, launch, layout.arch)
            except ValueError as error:
                logger.debug("vllm-kimi: %s cannot be launched: %s", config, error)
        for future in compiling.values():
            if failure := future.exception():
                logger.debug("vllm-kimi: a kernel for %s does not compile: %s", shape, failure)
    finally:
        pool.shutdown(cancel_futures=True)
