"""How a first start's measurement ended, so that one which failed is not made again at every start."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from vllm_kimi_plugin import __version__
from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.kernels import REVISION
from vllm_kimi_plugin.storage import read_bytes, write_atomically
from vllm_kimi_plugin.tuning.profile import UNREADABLE, installed_versions

FORMAT_VERSION = 1
_VENDOR_LIBRARIES = ("amd-aiter", "aiter", "flydsl", "humming-kernels", "flashinfer-python")


class Attempt(NamedTuple):
    units: int | None = None
    """Of the GPU. Only a process that has initialized it can count them."""
    failure: str | None = None
    busy_gpu: str | None = None
    """The host and device, if the failure holds for that one alone."""


def attempt_path(folder: Path, *circumstances: object) -> Path:
    """Any change of circumstances or of versions gives another."""
    libraries = [found.version for name in _VENDOR_LIBRARIES for found in metadata.distributions(name=name)]
    facts = repr((__version__, REVISION, installed_versions(), libraries, circumstances))
    return folder / "attempts" / f"{hashlib.sha256(facts.encode()).hexdigest()[:16]}.json"


def write_attempt(path: Path, attempt: Attempt) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, **attempt._asdict()}))


def read_attempt(path: Path) -> Attempt:
    """Read the record of a first start. One that is missing or cannot be read stands for no attempt."""
    try:
        stored = json.loads(read_bytes(path))
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(f"its version is {stored['version']}")
        return Attempt(stored["units"] and int(stored["units"]), stored["failure"], stored["busy_gpu"])
    except UNREADABLE as error:
        logger.debug("vllm-kimi: no earlier measurement in %s: %s", path, error)
        return Attempt()
