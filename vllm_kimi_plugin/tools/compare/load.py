"""One level of load, from `vllm bench serve`."""

import base64
import io
import json
import resource
import uuid
from collections import Counter
from typing import NamedTuple

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.compare.session import NotApplicableError, Result, Session
from vllm_kimi_plugin.tools.server import RefusedError

IMAGE_SIDE = 512
TURNS = 4
"""The requests of each user."""
_KEPT = ("completed", "failed", "output_throughput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms")
_WITH_IMAGES = (
    "--backend=openai-chat",
    "--endpoint=/v1/chat/completions",
    "--dataset-name=random-mm",
    "--random-mm-base-items-per-request=1",
    '--random-mm-limit-mm-per-prompt={"image": 1, "video": 0}',
    f"--random-mm-bucket-config={{({IMAGE_SIDE}, {IMAGE_SIDE}, 1): 1.0}}",
)


class Load(NamedTuple):
    """Describes the requests of one run of `vllm bench serve`."""

    users: int
    input_len: int
    output_len: int
    images: bool = False
    cached_len: int = 0
    """If set, each user is an agent with a context of this length, and each request is one of that agent's turns."""

    def _dataset(self) -> list[str]:
        if not self.cached_len:
            lengths = f"--random-input-len={self.input_len}", f"--random-output-len={self.output_len}"
            return [*(_WITH_IMAGES if self.images else ("--dataset-name=random",)), *lengths]
        sizes = {"prefix-len": self.cached_len, "suffix-len": self.input_len, "output-len": self.output_len}
        sizes["num-prefixes"] = self.requests // TURNS
        return [
            "--dataset-name=prefix_repetition",
            *(f"--prefix-repetition-{key}={size}" for key, size in sizes.items()),
        ]

    @property
    def requests(self) -> int:
        """Return how many requests are timed."""
        return TURNS * max(2, self.users)

    def arguments(self) -> list[str]:
        """Return the flags of `vllm bench serve` that make this load."""
        # Both sides get the same prompts, and each step others. Random prompts are runs of token ids, so two steps'
        # would now and then start alike: the salt keeps them, and a run before, out of the prefix cache.
        return [
            *self._dataset(),
            f"--max-concurrency={self.users}",
            f"--num-prompts={self.requests}",
            # A whole wave, since a batch size may compile a kernel when it is first seen.
            f"--num-warmups={self.users}",
            f"--seed={2 * self.users + self.images}",
            f"--extra-body={json.dumps({'cache_salt': uuid.uuid4().hex})}",
            "--ignore-eos",
            "--temperature=0",
        ]


def _require_images(session: Session) -> None:
    from PIL import Image

    Image.new("RGB", (64, 64)).save(picture := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    try:
        session.ask("/v1/chat/completions", messages=[{"role": "user", "content": content}], max_tokens=1)
    except RefusedError as error:
        raise NotApplicableError(f"the server takes no image: {error}") from error


def _allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files would fail requests that the server is not to blame for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (needed := count + 256) > hard:
        raise PluginError(f"{count} users need {needed} open files, and `ulimit -Hn` is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


def measure_load(load: Load, session: Session) -> Result:
    """Put the load on a running server, and return its throughput and latencies."""
    if load.images:
        _require_images(session)
    if load.input_len + load.output_len > session.max_model_len:
        raise PluginError(f"--input-len and --output-len add up to more than the model's {session.max_model_len}")
    if (length := load.cached_len + load.input_len + load.output_len) > session.max_model_len:
        raise NotApplicableError(
            f"an agent's {length:,} tokens are over the server's --max-model-len; lower --cached-len"
        )
    _allow_connections(load.users)
    arguments = ["bench", "serve", f"--base-url={session.server.url}", f"--model={session.model_name}"]
    arguments += [*session.command.tokenizer_arguments(), *load.arguments()]
    arguments += ["--disable-tqdm", "--save-result", "--save-detailed", "--result-filename=result.json"]
    with session.client("vllm bench", "vllm.entrypoints.cli.main", arguments, "--result-dir") as folder:
        result = json.loads((folder / "result.json").read_text())
    errors = Counter(error.strip().splitlines()[-1] for error in result["errors"] if error.strip())
    if not result["completed"]:
        raise PluginError(f"all {result['failed']} requests failed: {'; '.join(list(errors)[:3])}")
    return {"users": load.users, **{key: result[key] for key in _KEPT}, "errors": dict(errors.most_common(3))}
