"""Run the real `vllm serve` on loopback, and ask it."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.processes import python, started
from vllm_kimi_plugin.selection.gauges import PREFIX, Gauges
from vllm_kimi_plugin.settings import LOOPBACK
from vllm_kimi_plugin.tools.children import failure_of
from vllm_kimi_plugin.tools.gauges import choices_in, samples_of
from vllm_kimi_plugin.tools.progress import progress

HOST = "127.0.0.1"
_PATIENCE_SECONDS = 900

# A proxy in the environment must not be asked for loopback.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class RefusedError(PluginError):
    """The server is well, and will not take this request."""


@contextlib.contextmanager
def _response(url: str, body: Mapping[str, Any] | None, seconds: float | None) -> Iterator[http.client.HTTPResponse]:
    data = None if body is None else json.dumps(body).encode()
    try:
        with _opener.open(
            urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=seconds
        ) as response:
            yield response
    except urllib.error.HTTPError as error:
        message = error.read().decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = json.loads(message)["error"]["message"]
        if error.code == http.HTTPStatus.BAD_REQUEST:
            raise RefusedError(" ".join(message.split())) from error
        raise PluginError(f"{url} answered {error.code}: {' '.join(message.split())[:300]}") from error
    except (OSError, http.client.HTTPException) as error:
        raise PluginError(f"no answer from {url}: {getattr(error, 'reason', error)}") from error


def fetch(url: str, body: Mapping[str, Any] | None = None, seconds: float = _PATIENCE_SECONDS) -> str:
    """Posts the body, if there is one."""
    with _response(url, body, seconds) as response:
        return response.read().decode(errors="replace")


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    url: str
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def gauges(self, name_starts: str = PREFIX) -> Gauges:
        return samples_of(fetch(f"{self.url}/metrics"), name_starts)

    def choices(self) -> list[dict[str, str]]:
        return choices_in(self.gauges())

    def ask(self, route: str, **request: Any) -> Any:
        return json.loads(fetch(self.url + route, request or None))

    def complete(self, **request: Any) -> dict[str, Any]:
        choice: dict[str, Any] = self.ask("/v1/completions", **request)["choices"][0]
        return choice

    def stream(self, route: str, **request: Any) -> Iterator[dict[str, Any]]:
        """Each event as it arrives. There is no time limit, since the emulator may take very long over a prompt."""
        with _response(self.url + route, {**request, "stream": True}, seconds=None) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                event = json.loads(data)
                if "error" in event:
                    raise PluginError(f"vllm serve failed: {event['error']['message']}\n{failure_of(self.log())}")
                yield event
        raise PluginError(f"vllm serve stopped before the end of its answer: {failure_of(self.log())}")

    def is_well(self) -> bool:
        try:
            fetch(f"{self.url}/health", seconds=30)
        except PluginError:
            return False
        return True

    def wait_until_ready(self, seconds: Iterable[int]) -> None:
        for _ in seconds:
            if self.process.poll() is not None:
                break
            if self.is_well():
                return
            time.sleep(1)
        raise PluginError(f"vllm serve did not start: {failure_of(self.log())}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serve(
    model: Path | str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    seconds: int = _PATIENCE_SECONDS,
    log_path: Path | None = None,
) -> Iterator[Server]:
    """Start `vllm serve`, and yield it once it answers. However the block ends, none of its processes is left."""
    port, name = _free_port(), str(model.absolute()) if isinstance(model, Path) else model
    command = python("vllm.entrypoints.cli.main", "serve", name, *arguments)
    # Last, so that they win. An empty key keeps one that the user has set for their own server from locking us out.
    command += ["--host", HOST, "--port", str(port), "--api-key", ""]
    with tempfile.TemporaryDirectory() as folder:
        log_path = log_path or Path(folder, "log")
        with started(command, {**LOOPBACK, **environment}, log_path) as process:
            server = Server(process, f"http://{HOST}:{port}", log_path)
            server.wait_until_ready(progress(range(seconds), "Seconds until giving up on vllm serve"))
            yield server
