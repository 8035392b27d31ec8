"""Race kernels in a process of its own, which may crash, hang or keep GPU memory without harm to the server."""

import contextlib
import gc
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.processes import Variables, python, started
from vllm_kimi_plugin.settings import Backend
from vllm_kimi_plugin.tuning.profile import Times

if TYPE_CHECKING:
    from vllm_kimi_plugin.tuning.timing.problem import Problem
    from vllm_kimi_plugin.tuning.timing.race import Contender

SECONDS = 170
_GRACE_SECONDS = 4
_REQUEST, _OUTCOME = "request", "outcome"


class Race(NamedTuple):
    format: str
    shape: Shape
    precision: str
    names: tuple[str, ...]
    """Of the contenders, the rules' choice first."""


@dataclass
class Outcome:
    units: int | None = None
    times: dict[Race, Times] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    failure: str | None = None
    is_busy: bool = False
    noisy: list[str] = field(default_factory=list)
    """For each race whose times did not settle, what was seen. That is no failure."""


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"


def race_apart(module: str, races: Sequence[Race], variables: Variables, log: Path) -> Outcome:
    """Run the races in a child, whose `module` calls `main`. Those that it finished count, however it ends."""
    with tempfile.TemporaryDirectory(prefix="vllm-kimi-") as scratch:
        Path(scratch, _REQUEST).write_bytes(pickle.dumps(list(races)))
        try:
            with started(python(module, scratch), variables, log, _GRACE_SECONDS) as child:
                status = child.wait(SECONDS)
            how = f"died of {signal.strsignal(-status)}" if status < 0 else f"ended with {status}"
            ending = f"its process {how}"
        except subprocess.TimeoutExpired:
            ending = f"it was not done within {SECONDS} seconds"
        saved = Path(scratch, _OUTCOME)
        outcome = Outcome(**pickle.loads(saved.read_bytes())) if saved.exists() else Outcome()
    if len(outcome.times) + len(outcome.noisy) < len(races):
        outcome.failure = outcome.failure or ending
    return outcome


@contextlib.contextmanager
def open_peers(device: str) -> Iterator[Callable[[Race, "Problem"], list["Contender"]]]:
    """Yield a function that builds vLLM's contenders for a race."""
    from vllm_kimi_plugin.integration.measure.stock_peers import lone_engine, stock_peers

    with lone_engine(device):
        yield lambda race, problem: stock_peers(problem, (), race.names[0], race.precision)


def _run(races: Sequence[Race], outcome: Outcome, save: Callable[[], None]) -> None:
    import torch

    from vllm_kimi_plugin.tuning.timing import first_race
    from vllm_kimi_plugin.tuning.timing.clock import Clock
    from vllm_kimi_plugin.tuning.timing.problem import Problem
    from vllm_kimi_plugin.tuning.timing.turns import BusyError, NoisyError

    try:
        clock = Clock()
        outcome.units = clock.gpu.units
        first_race.check_idle(clock)
        with open_peers(clock.device) as peers_of:
            for race in races:
                print(f"Racing {race}", flush=True)
                problem = Problem(KERNEL_FORMATS[race.format], race.shape, clock.device)
                ours = Backend.W4A16 if Backend.W4A16 in race.names else Backend.ADAPTIVE
                peers = [peer for peer in peers_of(race, problem) if peer.name in race.names]
                if not peers:
                    raise PluginError(f"vLLM offers none of {', '.join(race.names)} for a lone layer")
                try:
                    outcome.times[race], left_out = first_race.race(clock, problem, ours, peers, race.names[0])
                    outcome.left_out += left_out.values()
                except NoisyError as error:
                    outcome.noisy.append(str(error))
                save()
                del problem, peers
                gc.collect()
                torch.cuda.empty_cache()
    except Exception as error:
        outcome.failure = cause_of(error)
        outcome.is_busy = isinstance(error, BusyError)
        save()
        raise


def main(scratch: str) -> None:
    """Run the races that `race_apart` left in the folder, and save the outcome there after each."""
    # A server that is killed sends the signal. The alarm frees the GPU even if a kernel hangs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.alarm(SECONDS + 2 * _GRACE_SECONDS)
    outcome = Outcome()

    def save() -> None:
        partial = Path(scratch, "partial")
        partial.write_bytes(pickle.dumps(vars(outcome)))
        partial.replace(Path(scratch, _OUTCOME))

    _run(pickle.loads(Path(scratch, _REQUEST).read_bytes()), outcome, save)


if __name__ == "__main__":
    main(*sys.argv[1:])
