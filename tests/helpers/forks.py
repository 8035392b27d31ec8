"""Run a function in a process of its own, without importing torch for each."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.helpers.kernels.preloaded"])


def _call(variables, function, arguments):
    with mock.patch.dict(os.environ, variables, clear=True):
        return function(*arguments)


def in_compiling_process(function, *arguments):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"), ProcessPoolExecutor(1, _FORKS) as pool:
        return pool.submit(_call, dict(os.environ), function, arguments).result()
