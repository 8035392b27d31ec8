"""Rehearse in other processes, because a pretended platform cannot be left again.

A child pretends the GPU and imports vLLM once. Each call then runs in a fork of that child.
"""

import gc
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from subprocess import PIPE
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.patches import probes
from vllm_kimi_plugin.processes import python, started
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.tools.children import worker_pool
from vllm_kimi_plugin.tools.rehearsal.report import Report

Rehearse = Callable[[Sequence[str]], Report]
"""It takes the arguments of `vllm serve`."""
_PRELOADED = (
    "vllm_kimi_plugin.tools.rehearsal.run", "vllm.v1.worker.gpu.model_runner", "vllm.compilation.backends",
    "vllm.distributed.device_communicators.flashinfer_all_reduce",
)  # fmt: skip
_UNKNOWN_VLLM = "This says nothing of the command. This vLLM may be one that the rehearsal does not know."


class CrashError(PluginError):
    """The rehearsal itself failed, which says nothing of the command."""


@contextmanager
def fork_server(
    gpu_name: str, variables: Mapping[str, str | None], prepare: Callable[[], object] = bool, verbose: bool = False
) -> Iterator[Callable[..., Any]]:
    """Yield a function that takes a function and its arguments, and calls it on that pretended GPU.

    `prepare` runs once, before the first fork. With `verbose`, vLLM's log goes to standard error.
    """
    with tempfile.TemporaryDirectory(prefix="vllm-kimi-") as scratch:
        log = None if verbose else Path(scratch, "log")
        variables = {**variables, "VLLM_CACHE_ROOT": scratch, "TRITON_INTERPRET": "0"}
        with started(python(__name__, gpu_name), variables, log, stdin=PIPE, stdout=PIPE) as child:
            requests: Any = child.stdin
            answers: Any = child.stdout

            def call(function: Callable[..., Any], *arguments: Any, in_fork: bool = True) -> Any:
                try:
                    pickle.dump((in_fork, pickle.dumps(partial(function, *arguments))), requests)
                    requests.flush()
                    result, error = pickle.load(answers)
                except (BrokenPipeError, EOFError):
                    result, error = None, CrashError(f"the rehearsal itself ended with status {child.wait()}")
                if isinstance(error, CrashError) and log:
                    last_words = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
                    raise CrashError(f"{error}. `vllm-kimi rehearse --verbose` shows why. {last_words}")
                if error:
                    raise error
                return result

            call(prepare, in_fork=False)
            yield call


def _preload() -> None:
    if probes.gap(Feature.REHEARSE):
        return  # Each rehearsal will say so.
    run, *_ = map(import_module, _PRELOADED)
    run.command.make_parser()


def rehearse_in_fork(gpu_name: str, arguments: Sequence[str]) -> Report:
    """Rehearse in this process, which a fork server has made. The server's folder takes the files."""
    if cause := probes.gap(Feature.REHEARSE):
        return Report(gpu_name, error=cause, fix=_UNKNOWN_VLLM)
    from vllm_kimi_plugin.tools.rehearsal.run import rehearse_here

    return rehearse_here(gpu_name, arguments, Path(os.environ["VLLM_CACHE_ROOT"]))


@contextmanager
def rehearsals(gpu_name: str, variables: Mapping[str, str]) -> Iterator[Rehearse]:
    """Yield a function that rehearses one command after another on that GPU, each within seconds."""
    with fork_server(gpu_name, variables, _preload) as call:
        yield partial(call, rehearse_in_fork, gpu_name)


def rehearse(gpu_name: str, arguments: Sequence[str], verbose: bool = False) -> Report:
    """Rehearse `vllm serve` with these arguments. With `verbose`, vLLM's log goes to standard error."""
    try:
        with fork_server(gpu_name, {}, verbose=verbose) as call:
            report: Report = call(rehearse_in_fork, gpu_name, arguments)
            return report
    except CrashError as error:
        return Report(gpu_name, error=str(error), fix=_UNKNOWN_VLLM)


def _call(pickled: bytes) -> Any:
    return pickle.loads(pickled)()


def _call_in_fork(pickled: bytes) -> tuple[Any, BaseException | None]:
    with worker_pool(1, "fork") as pool:
        future = pool.submit(_call, pickled)
        if error := future.exception():
            error.add_note(str(error.__cause__))  # The fork's traceback would be lost on the way.
            return None, CrashError("the rehearsal's process died") if isinstance(error, BrokenProcessPool) else error
        return future.result(), None


def _serve(gpu_name: str) -> None:
    gc.disable()  # Nearly all that is made stays to the end, and looking through it takes seconds.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # vLLM logs to standard output.
    import_module("vllm_kimi_plugin.tools.rehearsal.platform").pretend(gpu_name)
    while requests.peek(1):
        in_fork, pickled = pickle.load(requests)
        pickle.dump(_call_in_fork(pickled) if in_fork else (_call(pickled), None), answers)
        answers.flush()
    os._exit(0)  # vLLM's exit handlers would look for the devices.


if __name__ == "__main__":
    import_module(__spec__.name)._serve(*sys.argv[1:])  # Under its own name, so that what it sends can be unpickled.
