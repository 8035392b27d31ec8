"""A new process on a pretended GPU. tests/helpers/rehearsal/stage.py is quicker, but has AITER and no interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from vllm_kimi_plugin.tools.rehearsal.platform import pretend


def on_platform(gpu_name, aiter, function, *arguments):
    """Call a function there. Its module must not import vLLM at the top."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pretend, (gpu_name, aiter)) as pool:
        return pool.submit(function, *arguments).result()
