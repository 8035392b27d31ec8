"""What the engine's workers chose, for other programs: a file with one JSON object a line."""

import json
from collections.abc import Mapping
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.settings import CHOICES_FILE

FORMAT_VERSION = 1


def append_choice(path: Path, choice: Mapping[str, str]) -> None:
    """In one write, since every rank appends to the same file."""
    try:
        with path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps({'version': FORMAT_VERSION, **choice})}\n".encode())
    except OSError as error:
        raise PluginError(f"cannot write {CHOICES_FILE}={path}: {error.strerror}") from error


def read_choices(path: Path) -> list[dict[str, str]]:
    """An engine that took no layer over leaves no file."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [{key: value for key, value in json.loads(line).items() if key != "version"} for line in lines]
