"""The user's `vllm serve` command, and what each side adds to it."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import Architecture
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.storage import read_text
from vllm_kimi_plugin.tools.recipes import recipe_variables

BASELINE, PLUGIN = SIDES = ("baseline", "plugin")

_SECRETS = ("api-key", "hf-token")
_NOT_ON_LOOPBACK = ("uds", "ssl-keyfile", "ssl-certfile", "headless", "grpc", "nnodes")
_SHOWN_VARIABLES = (*settings.CHOICES, settings.DISABLED_OVERLAYS)


def _by_flag(words: Sequence[str]) -> Iterator[tuple[str, list[str], Sequence[str]]]:
    """Each flag's name, values and words. vLLM's own parser would take a quarter of a minute to import."""
    starts = [index for index, word in enumerate(words) if index == 0 or re.match(r"--?[A-Za-z]", word)]
    for start, end in pairwise([*starts, len(words)]):
        flag, *value = words[start].split("=", 1)
        yield flag.removeprefix("--").replace("_", "-"), [*value, *words[start + 1 : end]], words[start:end]


def _flags_in_file(path: Path) -> dict[str, list[str]]:
    import yaml

    try:
        entries = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise PluginError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    if not isinstance(entries, dict):
        raise PluginError(f"{path} must map flags of vllm serve to their values")
    return {str(key).replace("_", "-"): [str(value)] for key, value in entries.items() if value is not None}


@dataclass(frozen=True)
class Command:
    """A parsed `vllm serve` command."""

    model: str
    arguments: tuple[str, ...]
    """Without secrets, since vLLM may log its command line."""
    flags: Mapping[str, list[str]]
    """With those of a `--config` file."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Command":
        """Read the words of a `vllm serve` command, and refuse flags that `compare` cannot work with."""
        words = words[2:] if list(words[:2]) == ["vllm", "serve"] else words
        if not words or words[0].startswith("-"):
            raise PluginError("name the MODEL first, as in `vllm-kimi compare -- MODEL --tensor-parallel-size 8`")
        groups = list(_by_flag(words[1:]))
        flags = {name: values for name, values, _ in groups}
        if flags.get("config"):
            flags = {**_flags_in_file(Path(flags["config"][-1])), **flags}
        command = cls(words[0], tuple(word for name, _, each in groups if name not in _SECRETS for word in each), flags)
        if refused := [
            name for name in _NOT_ON_LOOPBACK if command.has(name) and (name, flags[name]) != ("nnodes", ["1"])
        ]:
            raise PluginError(f"compare serves plain HTTP on this machine's loopback, so leave --{refused[0]} out")
        return command

    def has(self, flag: str) -> bool:
        """Say whether a flag is given. A config file may name it only to switch it off."""
        return flag in self.flags and self.flags[flag] not in (["False"], [""])

    def __str__(self) -> str:
        return shlex.join(["vllm", "serve", self.model, *self.arguments])

    def variables(self) -> dict[str, str]:
        """Return what the server and its clients need in their environment."""
        # A bare --hf-token, or `true` in a file, means the token that is stored already.
        tokens = [value for value in self.flags.get("hf-token", ()) if value not in ("True", "False", "")]
        return {"HF_TOKEN": tokens[-1]} if tokens else {}

    def tokenizer_arguments(self) -> list[str]:
        """For `vllm bench`."""
        values = {"tokenizer": [self.model], **{name: one for name, one in self.flags.items() if self.has(name)}}
        named = [f"--{name}={values[name][-1]}" for name in ("tokenizer", "tokenizer-mode") if values.get(name)]
        return named + ["--trust-remote-code"] * ("trust-remote-code" in values)


@dataclass(frozen=True)
class Side:
    command: Command
    variables: Mapping[str, str]

    def describe(self) -> dict[str, Any]:
        """`digest` covers the rest of what could change a result, which may be private."""
        variables = {**os.environ, **self.variables}
        tuning = {name: variables[name] for name in sorted(variables) if name.startswith(("VLLM_", "AITER_"))}
        tuning.pop("VLLM_API_KEY", None)
        flags = sorted((name, values) for name, values in self.command.flags.items() if name not in _SECRETS)
        shown = {name: value for name, value in tuning.items() if name in _SHOWN_VARIABLES or name.startswith(AITER)}
        return {
            "command": str(self.command),
            "variables": {name: value for name, value in shown.items() if value},
            "digest": hashlib.sha256(repr((tuning, flags)).encode()).hexdigest()[:16],
        }


def make_sides(words: Sequence[str], baseline_flags: str, arch: Architecture, has_aiter: bool) -> dict[str, Side]:
    """The baseline has what vLLM's recipes switch on, unless the user has set it. Overlays apply to both."""
    try:
        extra = shlex.split(baseline_flags)
    except ValueError as error:
        raise PluginError(f"cannot split --baseline-flags into words: {error}") from error
    stock = {settings.BACKEND: settings.Backend.STOCK.value, settings.NVFP4_BACKEND: "", settings.AITER_TABLES: "off"}
    stock |= recipe_variables(arch, has_aiter)
    plugin = Side(Command.parse(words), {})
    return {BASELINE: Side(Command.parse([*words, *extra]), stock), PLUGIN: plugin}
