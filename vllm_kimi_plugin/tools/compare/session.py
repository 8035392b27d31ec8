"""One side's running server, as a step sees it."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.processes import python, started
from vllm_kimi_plugin.settings import LOOPBACK
from vllm_kimi_plugin.tools.children import failure_of
from vllm_kimi_plugin.tools.compare.command import Command
from vllm_kimi_plugin.tools.gauges import merge_workers
from vllm_kimi_plugin.tools.server import HOST, Server

Result = dict[str, Any]


class NotApplicableError(PluginError):
    """This model or command has nothing for the step to measure."""


@dataclass(frozen=True)
class Session:
    """A running server, with what a step needs to know about its model."""

    server: Server
    command: Command
    model_name: str
    max_model_len: int

    @classmethod
    def open(cls, server: Server, command: Command) -> "Session":
        card = server.ask("/v1/models")["data"][0]
        return cls(server, command, card["id"], card["max_model_len"])

    def ask(self, route: str, **request: Any) -> Any:
        return self.server.ask(route, model=self.model_name, **request)

    def facts(self) -> Result:
        """Return the date, and what the server says of its length limit, its KV cache and its kernels."""
        # vLLM leaves it out with --disable-log-stats.
        engines = self.server.gauges("vllm:cache_config_").get("info", [])
        sizes = [engine.get("kv_cache_size_tokens", "") for engine in engines]
        return {
            "date": datetime.now(UTC).date().isoformat(),
            "max_model_len": self.max_model_len,
            "kv_cache_tokens": sum(map(int, sizes)) if sizes and all(map(str.isdecimal, sizes)) else None,
            "gauges": merge_workers(self.server.gauges()),
        }

    @contextmanager
    def client(self, name: str, module: str, arguments: Sequence[str], output_flag: str) -> Iterator[Path]:
        """Run a program to its end, and yield the folder that it wrote to."""
        log_path = self.server.log_path.with_suffix(f".{name.replace(' ', '-')}.log")
        # Both clients would send loopback through a proxy, and the user's OpenAI key with it.
        direct = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST)))
        variables = {**LOOPBACK, **self.command.variables(), "no_proxy": direct, "OPENAI_API_KEY": ""}
        with tempfile.TemporaryDirectory() as folder:
            with started(python(module, *arguments, output_flag, folder), variables, log_path) as child:
                status = child.wait()
            if status:
                raise PluginError(f"{name} failed: {failure_of(log_path.read_text(errors='replace'))}")
            yield Path(folder)
