"""Read a checkpoint's configs and safetensors headers, and nothing else of it."""

import json
import os
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import read_bytes

MAX_CONFIG_BYTES = 16 * 2**20
MAX_INDEX_BYTES = 256 * 2**20
MAX_HEADER_BYTES = 64 * 2**20
MAX_NESTING = 32

_INDEX = "model.safetensors.index.json"


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    data = read_bytes(path, limit)
    try:
        value = json.loads(data)
    except ValueError as error:
        raise PluginError(f"{path} is not valid JSON: {error}") from error
    except RecursionError:
        value = ...
    if value is ... or _too_deep(value):
        raise PluginError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels")
    if not isinstance(value, dict):
        raise PluginError(f"{path} does not hold a JSON object")
    return value


def _shard_bytes(path: Path) -> int:
    """safetensors' own reader maps the whole file, which a limit on address space forbids."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = file.read(header_bytes if header_bytes <= MAX_HEADER_BYTES else 0)
            data_bytes = file.seek(0, os.SEEK_END) - 8 - header_bytes
    except OSError as error:
        raise PluginError(f"cannot read {path}: {error.strerror}") from error
    if header_bytes > MAX_HEADER_BYTES:
        limit = f"the limit of {MAX_HEADER_BYTES // 2**20} MiB"
        raise PluginError(f"{path} claims a header over {limit}. Is it a safetensors file, and not a Git LFS pointer?")
    try:
        tensors = json.loads(header)
        end = max((one["data_offsets"][1] for name, one in tensors.items() if name != "__metadata__"), default=0)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise PluginError(f"{path} is truncated or damaged (in its header). Download it again.") from error
    if end != data_bytes:
        cause = f"its header lists {end} bytes of tensors, and it has {data_bytes}"
        raise PluginError(f"{path} is truncated or damaged ({cause}). Download it again.")
    return data_bytes


def shard_paths(folder: Path) -> list[Path]:
    """Return the files that a checkpoint's tensors should be in."""
    if not (folder / _INDEX).exists():
        return [folder / "model.safetensors"]
    names = read_json(folder / _INDEX, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(names, dict):
        raise PluginError(f"{folder / _INDEX} has no weight_map")
    return [folder / name for name in set(map(str, names.values()))]


def stored_bytes(folder: Path) -> int | None:
    """Return the size of the tensors, or None unless every shard is there. Raises for a damaged shard."""
    shards = shard_paths(folder)
    sizes = [_shard_bytes(shard) for shard in shards if shard.is_file()]
    return sum(sizes) if len(sizes) == len(shards) else None
