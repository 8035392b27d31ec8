"""Read and write text files, which other processes may be using at the same time."""

import fcntl
import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from vllm_kimi_plugin.errors import PluginError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PluginError(f"cannot read {path} as UTF-8 text: {error}") from error


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PluginError(f"cannot write {path}: {error.strerror}") from error


def _lock_within(lock: IO[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise PluginError(f"another process has held {lock.name} for {seconds:.0f} seconds") from None
            time.sleep(0.05)


@contextmanager
def locked(path: Path, seconds: float = math.inf) -> Iterator[None]:
    """For reading, changing and writing a file as one step. It waits that long for another process's step."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f".{path.name}.lock").open("w")
    except OSError as error:
        raise PluginError(f"cannot write in {path.parent}: {error.strerror}") from error
    with lock:
        _lock_within(lock, seconds)
        yield
