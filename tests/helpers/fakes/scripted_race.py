"""A first start's child process with a scripted clock. Its times are made up, and say nothing of any GPU.

The script is a JSON file. `us` has each contender's time for decode and for prefill. `fault` strikes in race number
`at`. Unless `vllms_peers` is set, the torch reference stands in for vLLM's kernels, which spares importing vLLM.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

SCRIPT = "KIMI_TEST_SCRIPT"


def _hang(folder):
    """As a kernel that never returns would, beside a compiler's process."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    helper = subprocess.Popen(["sleep", "600"])
    (folder / "partial").write_text(f"{os.getpid()} {helper.pid}")
    (folder / "partial").replace(folder / "hanging")
    time.sleep(600)


def main(scratch):
    folder = Path(os.environ[SCRIPT]).parent
    script = json.loads(Path(os.environ[SCRIPT]).read_text())
    with (folder / "children").open("a") as children:
        print(os.getpid(), file=children)
    while len(list(folder.glob("server-*"))) < script.get("servers", 0):
        time.sleep(0.05)

    from tests.helpers.fakes.clock import FakeClock
    from vllm_kimi_plugin.integration.measure import race_process
    from vllm_kimi_plugin.kernels.reference import Reference
    from vllm_kimi_plugin.kernels.shapes import MoEShape
    from vllm_kimi_plugin.tools.dryrun.interpreter import fix_interpreter
    from vllm_kimi_plugin.tuning.timing import clock
    from vllm_kimi_plugin.tuning.timing.problem import Problem
    from vllm_kimi_plugin.tuning.timing.race import Contender

    now, shapes, batches, calls = {}, [], Problem.batches, Contender.calls

    samples = itertools.count()

    def fault():
        return script.get("fault") if max(len(shapes) - 1, 0) == script.get("at", 0) else None

    class ScriptedClock(FakeClock):
        def microseconds(self, _calls):
            if fault() == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault() == "hang":
                _hang(folder)
            noise = next(samples) if fault() == "noisy" else 0
            return script["us"][now["name"]][now["tokens"] > 256] * 1.1**noise

        def share_held_by_others(self):
            return 0.6 if fault() == "busy" else 0.01

    def short_batches(problem, tokens, *others):
        now["tokens"] = tokens
        shapes.extend({problem.shape} - set(shapes))
        return batches(problem, 1, *others)

    def named_calls(contender, *others):
        now["name"] = contender.name
        return [lambda call=call: call() * (-1 if fault() == "wrong" else 1) for call in calls(contender, *others)]

    def reference(problem):
        if isinstance(problem.shape, MoEShape):
            return lambda one: Reference().moe(one.x, *problem.weights, *one[1:], None, problem.shape.activation)
        return lambda one: Reference().linear(one.x, problem.weights[0])

    def references(race, problem):
        return [Contender(name, lambda: reference(problem)) for name in race.names if name not in ("adaptive", "w4a16")]

    fix_interpreter()
    clock.Clock, Problem.batches, Contender.calls = ScriptedClock, short_batches, named_calls
    if script.get("vllms_peers"):
        import_module("vllm_kimi_plugin").register()
        import_module("vllm_kimi_plugin.tools.dryrun.fp8_kernels").register_fp8_references()
    else:
        race_process.open_peers = lambda _device: contextlib.nullcontext(references)
    race_process.main(scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
