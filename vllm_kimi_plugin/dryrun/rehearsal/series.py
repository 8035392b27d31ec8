"""Many rehearsals for one GPU. A child imports vLLM once, and each rehearsal runs in a fork of it."""

import gc
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from vllm_kimi_plugin.dryrun.rehearsal.report import Report
from vllm_kimi_plugin.errors import PluginError

Rehearse = Callable[[Sequence[str]], Report]
"""Takes the arguments of `vllm serve`."""
_PRELOADED = (
    "vllm_kimi_plugin.dryrun.rehearsal.run", "vllm.v1.worker.gpu.model_runner", "vllm.compilation.backends",
    "vllm.distributed.device_communicators.flashinfer_all_reduce",
)  # fmt: skip


@contextmanager
def rehearsals(gpu_name: str, variables: Mapping[str, str]) -> Iterator[Rehearse]:
    with (
        tempfile.TemporaryDirectory(prefix="vllm-kimi-") as scratch,
        Path(scratch, "log").open("w") as log,
        subprocess.Popen(
            # -P: a checkpoint's own modules must not be importable just because it is the working directory.
            [sys.executable, "-P", "-m", __name__, gpu_name, scratch],
            env={**os.environ, **variables, "VLLM_CACHE_ROOT": scratch, "TRITON_INTERPRET": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as child,
    ):

        def rehearse(arguments: Sequence[str]) -> Report:
            assert child.stdin
            assert child.stdout
            print(json.dumps(arguments), file=child.stdin, flush=True)
            if answer := child.stdout.readline():
                return Report(**json.loads(answer))
            last_words = "".join(Path(log.name).read_text(errors="replace").strip().splitlines()[-1:])
            raise PluginError(f"the rehearsal itself failed: {last_words} `vllm-kimi rehearse --verbose` shows why.")

        yield rehearse


def _main(gpu_name: str, scratch: str) -> int:
    gc.disable()
    # vLLM logs to standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from vllm_kimi_plugin.dryrun.rehearsal.platform import pretend

    pretend(gpu_name)
    run, *_ = map(import_module, _PRELOADED)
    run.command.make_parser()
    for line in sys.stdin:
        if not (fork := os.fork()):
            try:
                report = run.rehearse_here(gpu_name, json.loads(line), Path(scratch))
                print(json.dumps(asdict(report)), file=answers, flush=True)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if os.waitpid(fork, 0)[1]:
            return 1
    return 0


if __name__ == "__main__":
    # vLLM's exit handlers would look for the devices.
    os._exit(_main(*sys.argv[1:]))
