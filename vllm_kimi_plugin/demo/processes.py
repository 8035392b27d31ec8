"""Start other programs so that none outlives this one."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def failure_of(log: str) -> str:
    # A worker's error is far above the end of the log, which only says that the engine died. A warning may quote one.
    causes = re.findall(r"(?<!`)\b\w+Error: .*|Value error, .*|(?<=: )error: .*", log)
    return "\n".join(dict.fromkeys(causes) or log.splitlines()[-20:])


def stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=15)
    finally:
        # Workers outlive a server that is stopped while it starts.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def started(command: Sequence[str], variables: Mapping[str, str], log_path: Path) -> Iterator[subprocess.Popen[bytes]]:
    """However the block ends, no process of the command's is left. If this one is killed, it gets a SIGTERM."""
    # Linux sends the signal when the parent's thread ends, and only the main thread lasts as long as the process.
    is_main = threading.current_thread() is threading.main_thread()
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, env={**os.environ, **variables}, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            start_new_session=True,
            preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM) if is_main else None,
        )  # fmt: skip
    try:
        yield process
    finally:
        stop(process)
