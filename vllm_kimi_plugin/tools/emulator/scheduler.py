"""Run a grid: a batch of workgroups at a time, and each batch from one barrier to the next."""

from collections import Counter

import numpy as np

from vllm_kimi_plugin.tools.emulator.assembly import EXEC, SCALAR_REGISTERS
from vllm_kimi_plugin.tools.emulator.errors import Fault, Unsupported
from vllm_kimi_plugin.tools.emulator.floats import U32, Array
from vllm_kimi_plugin.tools.emulator.global_memory import GlobalMemory
from vllm_kimi_plugin.tools.emulator.instructions.control import BRANCHES
from vllm_kimi_plugin.tools.emulator.lds import Lds
from vllm_kimi_plugin.tools.emulator.program import Program
from vllm_kimi_plugin.tools.emulator.waves import LANES, Surroundings, Waves

_WAVES_AT_ONCE = 128
_MOST_STEPS = 5_000_000
"""Between two barriers."""


def _smallest_lds_write(program: Program) -> int:
    writes = " ".join(step.instruction.opcode for step in program.steps if "ds_write" in step.instruction.opcode)
    return 1 if "_b8" in writes else 2 if "_b16" in writes else 4


class Scheduler:
    """One run of a grid. `garbage_seed` decides what registers and LDS hold at the start."""

    def __init__(
        self, program: Program, memory: GlobalMemory, kernarg: int, group_waves: int, lds_bytes: int, garbage_seed: int
    ) -> None:
        self._program, self._memory, self._kernarg = program, memory, kernarg
        self._group_waves, self._lds_bytes = group_waves, lds_bytes
        self._noise = np.random.default_rng(garbage_seed)
        self._executed = [0] * len(program.steps)

    def _garbage(self, *shape: int) -> Array:
        return self._noise.integers(2**32, size=shape, dtype=U32)

    def _start(self, group_ids: Array, surroundings: Surroundings) -> Waves:
        settings, count = self._program.settings, len(group_ids) * self._group_waves
        group, wave = np.divmod(np.arange(count), self._group_waves)
        vgprs = self._garbage(settings["next_free_vgpr"], 1, 64) ^ self._garbage(1, count, 1)
        sgprs = self._garbage(SCALAR_REGISTERS, count)
        vgprs[0] = wave[:, None] * 64 + LANES
        sgprs[EXEC.index :] = 0xFFFFFFFF
        # The kernel loads its own arguments if entered at the top, as on firmware that does not preload them.
        pointer = 2 * (settings["user_sgpr_dispatch_ptr"] + settings["user_sgpr_queue_ptr"])
        sgprs[pointer + 1], sgprs[pointer] = divmod(self._kernarg, 2**32)
        axes = [axis for axis, name in enumerate("xyz") if settings[f"system_sgpr_workgroup_id_{name}"]]
        for register, axis in enumerate(axes, settings["user_sgpr_count"]):
            sgprs[register] = group_ids[group, axis]
        scratch = self._garbage(settings["private_segment_fixed_size"] // 4, count, 64)
        return Waves(surroundings, group, wave, vgprs, sgprs, scratch)

    def _advance(self, waves: Waves, ready: list[Waves]) -> Waves | None:
        """Run to a barrier and return the waves, or to the end. Waves that branch another way are added to `ready`."""
        program, executed = self._program, self._executed
        for _ in range(_MOST_STEPS):
            instruction, _, action, needs = program.steps[waves.pc]
            executed[waves.pc] += len(waves)
            waves.pc += 1
            try:
                waves.require_loaded(needs)
                if action:
                    action(waves)
                elif instruction.opcode == "s_endpgm":
                    return None
                elif instruction.opcode == "s_barrier":
                    if waves.is_writing_lds():
                        raise Fault("an LDS write is unfinished at a barrier")
                    return waves
                elif (taken := BRANCHES[instruction.opcode](waves)).any():
                    if not taken.all():
                        ready.append(waves.select(~taken))
                        waves = waves.select(taken)
                    waves.pc = program.labels[instruction.operands[0].text]
            except (Fault, Unsupported) as error:
                raise type(error)(f"{program.name}, instruction {waves.pc - 1} `{instruction.text}`: {error}") from None
        raise Fault(f"{program.name} does not end")

    def _run_batch(self, group_ids: Array, surroundings: Surroundings) -> None:
        ready = [self._start(group_ids, surroundings)]
        while ready:
            at_barrier = []
            while ready:
                if (waves := self._advance(ready.pop(), ready)) is not None:
                    at_barrier.append(waves)
            surroundings.lds.pass_barrier()
            ready = at_barrier

    def run(self, grid: tuple[int, int, int]) -> Counter[str]:
        """Returns the instructions of each class that the waves executed, and the bytes that they moved."""
        group_ids = np.indices(grid[::-1]).reshape(3, -1)[::-1].T
        batch_size, cell_bytes = _WAVES_AT_ONCE // self._group_waves, _smallest_lds_write(self._program)
        counts: Counter[str] = Counter()
        # The same in every run, so that only the garbage differs.
        atomic_order = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            for start in range(0, len(group_ids), batch_size):
                batch = group_ids[start : start + batch_size]
                lds = Lds(len(batch), self._lds_bytes, cell_bytes, self._noise)
                self._run_batch(batch, Surroundings(self._memory, lds, counts, atomic_order))
        for step, count in zip(self._program.steps, self._executed, strict=True):
            counts[step.instruction_class] += count
        return counts
