"""Read and write files, which other processes may be using at the same time."""

import io
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError

MAX_FILE_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**20
_QUIET_SECONDS = 1


def expand_home(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise PluginError(f"cannot expand {path}: that user has no home folder here") from error


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a file, and refuse one over the limit. It may be a pipe, whose size is not known beforehand."""
    try:
        with path.open("rb") as file:
            # One read would reserve the whole limit, however small the file.
            data = b"".join(islice(iter(lambda: file.read(_CHUNK_BYTES), b""), limit // _CHUNK_BYTES + 1))
    except OSError as error:
        link = f"; it is a link to {os.readlink(path)}" if os.path.islink(path) else ""
        raise PluginError(f"cannot read {path}: {error.strerror}{link}") from error
    if len(data) > limit:
        raise PluginError(f"{path} is larger than the limit of {limit // 2**20} MiB")
    return data


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit)), encoding="utf-8-sig").read()
    except UnicodeError as error:
        raise PluginError(f"cannot read {path} as UTF-8 text: {error}") from error


def _make_folder(folder: Path) -> None:
    if str(folder).startswith("~") and not os.path.isdir(folder.parts[0]):
        raise PluginError(f"cannot expand {folder}: that user has no home folder here")
    folder.mkdir(parents=True, exist_ok=True)


def set_aside(path: Path) -> Path:
    """Rename a file that cannot be read, and never onto one that was set aside before. Hold its lock."""
    names = (path.with_suffix(f".{number}.ignored" if number > 1 else ".ignored") for number in count(1))
    try:
        return path.rename(next(name for name in names if not os.path.lexists(name)))
    except OSError as error:
        raise PluginError(f"cannot rename {path}: {error.strerror}") from error


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that a reader sees the old text or the new, never a part, even after a power cut."""
    if os.path.isdir(path):
        raise PluginError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not path.is_file():
        raise PluginError(f"cannot write {path}: it is a device or a pipe, which would be replaced")
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        _make_folder(path.parent)
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise PluginError(f"cannot write {path}: {error.strerror}") from error


def _tell(message: str) -> None:
    print(f"vllm-kimi: {message}", file=sys.stderr)


@contextmanager
def locked(path: Path, seconds: float = math.inf, say: Callable[[str], None] = _tell) -> Iterator[None]:
    """Read, change and write a file as one step. Wait that long for another process's step, and say so."""
    from filelock import FileLock, Timeout  # It imports asyncio, which most commands can do without.

    lock = FileLock(path.parent / f".{path.name}.lock")
    with ExitStack() as held:
        try:
            _make_folder(path.parent)
            try:
                held.enter_context(lock.acquire(min(seconds, _QUIET_SECONDS)))
            except Timeout:
                say(f"waiting for another process, which is using {path}")
                held.enter_context(lock.acquire(-1 if seconds == math.inf else seconds))
        except Timeout:
            raise PluginError(f"another process has held {lock.lock_file} for {seconds:.0f} seconds") from None
        except OSError as error:
            raise PluginError(f"cannot write in {path.parent}: {error.strerror}") from error
        yield
