"""Start other programs, so that none outlives this one and none imports from the working directory.

The working directory may be a checkpoint, whose Python files must not run just because they are there.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_LIBC, _PR_SET_PDEATHSIG = ctypes.CDLL(None), 1

Variables = Mapping[str, str | None]
"""Changes to this process's environment for a child. None removes a variable."""


def python(module: str, *arguments: object) -> list[str]:
    """Return the command that runs a module with this process's Python."""
    # PYTHONSAFEPATH would reach the scripts that AITER builds with too, and they import the files beside them.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def end_with_parent() -> None:
    """Have Linux terminate this process when the thread that started it ends, as it does if the parent is killed."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def start(command: Sequence[str], variables: Variables, **options: Any) -> subprocess.Popen[bytes]:
    """Start a program in a process group of its own."""
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    options = {"stdin": subprocess.DEVNULL, **options}
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def stop(process: subprocess.Popen[bytes], seconds: float = 15) -> None:
    """End a program and all that it started. They get that long to clean up, as AITER must after a build."""

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        # A process that is stuck in a GPU's driver does not even die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)

    try:
        send(signal.SIGTERM)
    finally:
        send(signal.SIGKILL)


@contextlib.contextmanager
def started(
    command: Sequence[str], variables: Variables, log_path: Path | None, grace: float = 15, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program for the length of the block. Its output goes to the log, or else to standard error."""
    with log_path.open("wb") if log_path else contextlib.nullcontext(2) as log:
        process = start(command, variables, preexec_fn=end_with_parent, **{"stdout": log, "stderr": log, **options})
    try:
        yield process
    finally:
        stop(process, grace)
