"""Run a kernel's CTAs, one at a time and in a shuffled order."""

import re
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from tests.helpers.ptx_interpreter.cta import Cta
from tests.helpers.ptx_interpreter.errors import Fault, Unsupported
from tests.helpers.ptx_interpreter.memory import GlobalMemory
from tests.helpers.ptx_interpreter.program import parse
from tests.helpers.ptx_interpreter.registers import ALL, Registers
from tests.helpers.ptx_interpreter.tensor_cores import TensorCoreDecoder


@dataclass
class Launch:
    name: str
    grid: tuple[int, int, int]
    parameters: list[np.ndarray]
    memory: GlobalMemory
    settled: set | None
    """For a programmatic dependent launch, the buffers that it may read before it waits. Otherwise None."""
    carried: int = 0
    """Branches that were taken while a wgmma ran."""
    prefetched: dict[str, set[int]] = field(default_factory=dict)
    """By argument, the lines of 128 bytes that were asked for before the wait."""
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))


class Kernel:
    def __init__(self, ptx, shared_bytes):
        self._program, self._shared_bytes = parse(ptx), shared_bytes
        self._registers = Registers(self._program)
        decoder = TensorCoreDecoder(self._program, self._registers)
        self._steps = [
            (decoder.decode(one), one.guard, one.negated, () if one.name == "wgmma" else re.findall(r"%\w+", one.text))
            for one in self._program.code
        ]

    def _run_cta(self, cta):
        values, steps, threads, at = self._registers.values, self._steps, self._program.threads, 0
        try:
            while at < len(steps):
                step, guard, negated, named = steps[at]
                active = ALL
                if guard:
                    active = ~values[guard] if negated else values[guard]
                    if not (count := np.count_nonzero(active)):
                        at += 1
                        continue
                    active = ALL if count == threads else active
                if cta.accumulators and not all(busy.isdisjoint(named) for busy in cta.accumulators):
                    raise Fault("uses the accumulator of an unfinished wgmma")
                target = step(cta, active)
                at = at + 1 if target is None else target
        except (Fault, Unsupported) as error:
            raise type(error)(f"{self._program.name}: {error}, at `{self._program.code[at].text[:100]}`") from None
        if cta.is_early:
            # The next kernel waits only for this one, and could then overtake the one before.
            raise Fault(f"{self._program.name}: ends without waiting for the kernel before it")

    def run(self, launch):
        if len(launch.parameters) != len(self._program.parameters):
            raise Fault(f"{launch.name} takes {len(self._program.parameters)} parameters")
        with np.errstate(all="ignore"):
            for index in launch.random.permutation(list(product(*map(range, launch.grid)))).tolist():
                self._registers.reset(index, launch.grid)
                self._run_cta(Cta(launch, self._shared_bytes))
