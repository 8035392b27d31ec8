"""The results so far, saved after every step."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import read_text, write_atomically
from vllm_kimi_plugin.tools.compare.command import SIDES
from vllm_kimi_plugin.tools.compare.session import Result

FORMAT_VERSION = 1
SERVER = "server"
"""Its result is the server's facts, or why it did not start."""
ERROR, SKIPPED = "error", "skipped"
ELSEWHERE = "Name another --output, or delete that one."


@dataclass(frozen=True)
class SavedResults:
    """The results of both sides so far, and the file that they are saved to."""

    path: Path
    setup: dict[str, Any]
    """What has to stay the same for results to belong together. Each side has an entry of its own."""
    results: dict[str, dict[str, Result]]
    """By side, and then by the step's name."""

    @classmethod
    def open(cls, path: Path, setup: dict[str, Any]) -> "SavedResults":
        """Return the file's results to resume from. Raise if they belong to another setup."""
        record = cls(path, setup, {side: {} for side in SIDES})
        if not path.exists():
            return record
        text = read_text(path)
        try:
            stored = json.loads(text)
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"it has version {stored['version']}, not {FORMAT_VERSION}")
            earlier = cls(path, dict(stored["setup"]), {side: dict(stored["results"][side]) for side in SIDES})
        except (ValueError, LookupError, TypeError) as error:
            raise PluginError(f"cannot resume from {path} ({type(error).__name__}: {error}). {ELSEWHERE}") from error
        # A side that has measured nothing may change, as when a flag was mistyped.
        for side in filter(earlier.has_measured, SIDES):
            for key in (key for key in setup if key == side or key not in SIDES):
                if earlier.setup.get(key) != setup[key]:
                    what = f"the {key}'s command or variables" if key in SIDES else key
                    raise PluginError(f"{path} has the results of another run, which differs in {what}. {ELSEWHERE}")
            record.results[side] = earlier.results[side]
        return record

    def is_done(self, side: str, name: str) -> bool:
        """Return whether that step has run on that side without an error."""
        return name in self.results[side] and ERROR not in self.results[side][name]

    def has_measured(self, side: str) -> bool:
        """Return whether any step has given that side a measurement."""
        return any(name != SERVER and not {ERROR, SKIPPED} & set(one) for name, one in self.results[side].items())

    def save(self, side: str, name: str, result: Result) -> None:
        """Add a step's result, and write all results to the file."""
        self.results[side][name] = result
        write_atomically(
            self.path, json.dumps({"version": FORMAT_VERSION, "setup": self.setup, "results": self.results})
        )
