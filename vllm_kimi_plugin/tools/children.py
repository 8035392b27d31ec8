"""Share work among child processes, and say why one has failed. `processes` starts and stops programs."""

import contextlib
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from vllm_kimi_plugin.processes import end_with_parent


def failure_of(log: str) -> str:
    """Return the lines of a child's log that say why it failed."""
    # A worker's error is far above the end of the log, which only says that the engine died. A warning may quote one.
    causes = re.findall(r"(?<!`)\b\w+Error: .*|Value error, .*|(?<=: )error: .*", log)
    return "\n".join(dict.fromkeys(causes) or log.splitlines()[-20:])


def _bind_to(parent: int) -> None:
    end_with_parent()
    if os.getppid() != parent:  # It was killed while this worker started.
        os._exit(1)


def worker_pool(jobs: int, start_method: str) -> ProcessPoolExecutor:
    """Return a pool of worker processes, none of which outlives this process."""
    return ProcessPoolExecutor(jobs, multiprocessing.get_context(start_method), _bind_to, (os.getpid(),))


def in_workers(jobs: int, work: Callable[..., Any], cases: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    """Yield `work(*case)` for each case in order, computed by that many new Python processes."""
    from unittest import mock  # It imports asyncio, which most commands can do without.

    with contextlib.ExitStack() as stack:
        # multiprocessing takes no flags for the workers or for its resource tracker. They all start here.
        with mock.patch.dict(os.environ, PYTHONSAFEPATH="1"):
            pool = worker_pool(jobs, "spawn")
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(work, *zip(*cases, strict=True))
        yield from results
