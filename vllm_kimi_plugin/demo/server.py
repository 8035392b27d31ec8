"""Run the real `vllm serve` on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.selection.choices import read_choices
from vllm_kimi_plugin.settings import CHOICES_FILE, LOOPBACK

_HOST = "127.0.0.1"
_PATIENCE_SECONDS = 900
_CHOICES = "choices.jsonl"
_CHOICE = re.compile(
    r"vllm-kimi: (?P<kind>[\w ]+): format=(?P<format>\S+) "
    r"backend=(?P<backend>\S+) kernel=(?P<kernel>.+?) \((?P<why>.*)\)"
)

# A proxy in the environment must not be asked for loopback.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def parse_choices(log: str) -> list[dict[str, str]]:
    """What the workers logged for each kind of layer."""
    return [match.groupdict() for match in _CHOICE.finditer(log)]


def failure_of(log: str) -> str:
    # A worker's error is far above the end of the log, which only says that the engine died.
    return "\n".join(dict.fromkeys(re.findall(r"\w+Error: .*|Value error, .*", log)) or log.splitlines()[-20:])


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    url: str
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def choices(self) -> list[dict[str, str]]:
        return read_choices(self.log_path.with_name(_CHOICES))

    def complete(self, **request: Any) -> dict[str, Any]:
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        post = urllib.request.Request(f"{self.url}/v1/completions", body, headers)
        with _opener.open(post, timeout=_PATIENCE_SECONDS) as response:
            choice: dict[str, Any] = json.load(response)["choices"][0]
        return choice

    def wait_until_ready(self, seconds: Iterable[int]) -> None:
        for _ in seconds:
            if self.process.poll() is not None:
                break
            with contextlib.suppress(OSError), _opener.open(f"{self.url}/health", timeout=5):
                return
            time.sleep(1)
        raise PluginError(f"vllm serve did not start: {failure_of(self.log())}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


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
def serve(
    model: Path,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    watch: Callable[[range], Iterable[int]] = iter,
) -> Iterator[Server]:
    """Yields once it answers. However the block ends, no process of the server's is left."""
    port = _free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model.absolute())]
    command += ["--host", _HOST, "--port", str(port), *arguments]
    # An empty key keeps one that the user has set for their own server from locking us out.
    variables = {**os.environ, **LOOPBACK, "VLLM_API_KEY": "", **environment}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        variables[CHOICES_FILE] = str(Path(folder, _CHOICES))
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            server = Server(process, f"http://{_HOST}:{port}", Path(log.name))
            server.wait_until_ready(watch(range(_PATIENCE_SECONDS)))
            yield server
        finally:
            stop(process)
