"""Control flow, and running a grid."""

import functools
import re
from collections import Counter

import numpy as np

from vllm_kimi_plugin.dryrun.emulator import memory, scalar, vector
from vllm_kimi_plugin.dryrun.emulator.program import EXEC, VCC, Fault, Program
from vllm_kimi_plugin.dryrun.emulator.waves import LANES, U32, Waves

_WAVES_AT_ONCE = 128
_MOST_STEPS = 5_000_000
_BRANCHES = {
    "s_branch": lambda w: np.ones(1, bool),
    "s_cbranch_scc0": lambda w: ~w.scc,
    "s_cbranch_scc1": lambda w: w.scc,
    "s_cbranch_vccz": lambda w: ~w.s[VCC : VCC + 2].any(0),
    "s_cbranch_vccnz": lambda w: w.s[VCC : VCC + 2].any(0),
    "s_cbranch_execz": lambda w: ~w.s[EXEC : EXEC + 2].any(0),
    "s_cbranch_execnz": lambda w: w.s[EXEC : EXEC + 2].any(0),
}
_CLASSES = {
    "mfma": "v_mfma", "valu": "v_", "lds": "ds_", "vmem": "buffer_|global_", "smem": "s_load",
    "wait": "s_waitcnt|s_nop", "barrier": "s_barrier", "salu": "s_",
}  # fmt: skip


def _wait(instruction):
    counts = {name: int(count) for name, count in re.findall(r"(\w+)\((\d+)\)", instruction.text)}

    def run(w):
        if "vmcnt" in counts:
            w.wait("vm", counts["vmcnt"])
        if "lgkmcnt" in counts:
            w.wait("lds", counts["lgkmcnt"])
        if counts.get("lgkmcnt") == 0:  # Scalar loads return in any order.
            w.wait("smem", 0)

    return run


def _decode(instruction, arch):
    name = instruction.name
    if name in _BRANCHES or name in ("s_barrier", "s_endpgm"):
        return None
    if name in ("s_nop", "s_setprio"):
        return lambda w: None
    if name == "s_waitcnt":
        return _wait(instruction)
    if instruction.text.startswith("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1)"):
        return lambda w: setattr(w, "saturate", bool(instruction.operands[1].value))
    if name.startswith(("s_load", "ds_", "buffer_", "global_")):
        return memory.decode(instruction)
    return vector.decode(instruction, arch) if name.startswith("v_") else scalar.decode(instruction)


@functools.cache
def load(text):
    program, unknown = Program(text), {}
    for instruction in program.code:
        try:
            instruction.run = _decode(instruction, program.arch)
        except (KeyError, AttributeError):
            unknown[instruction.name] = instruction.text
    if unknown:
        raise NotImplementedError(f"{program.name}: " + "; ".join(unknown.values()))
    return program


class Launch:
    """One run of a grid. `garbage` seeds what registers and LDS hold at the start."""

    def __init__(self, program, global_memory, kernarg_address, warps, lds_bytes, garbage):
        self.program, self.memory, self.kernarg_address = program, global_memory, kernarg_address
        self.warps, self.lds_bytes = warps, lds_bytes
        self.noise, self.random = np.random.default_rng(garbage), np.random.default_rng(0)
        self.counts, self.executed = Counter(), [0] * len(program.code)
        writes = " ".join(one.name for one in program.code if one.name.startswith("ds_write"))
        self.lds_cell = 1 if "_b8" in writes else 2 if "_b16" in writes else 4

    def _garbage(self, count):
        return self.noise.integers(2**32, size=count, dtype=U32)

    def _start(self, ids):
        settings, count = self.program.settings, len(ids) * self.warps
        group, wave = np.divmod(np.arange(count), self.warps)
        v = self._garbage((settings["next_free_vgpr"], 1, 64)) ^ self._garbage((1, count, 1))
        s = self._garbage((128, count))
        v[0], s[EXEC:] = wave[:, None] * 64 + LANES, 0xFFFFFFFF
        # The kernel loads its own arguments if entered at the top, as on firmware that does not preload them.
        first = 2 * (settings["user_sgpr_dispatch_ptr"] + settings["user_sgpr_queue_ptr"])
        s[first], s[first + 1] = self.kernarg_address % 2**32, self.kernarg_address >> 32
        axes = [axis for axis in range(3) if settings[f"system_sgpr_workgroup_id_{'xyz'[axis]}"]]
        for i, axis in enumerate(axes):
            s[settings["user_sgpr_count"] + i] = ids[group, axis]
        return Waves(self, group, wave, v, s)

    def _advance(self, w, ready):
        """Run to a barrier and return the waves, or to the end. Waves that branch away are added to `ready`."""
        code, executed = self.program.code, self.executed
        for _ in range(_MOST_STEPS):
            instruction = code[w.pc]
            executed[w.pc] += len(w.wave)
            w.pc += 1
            try:
                if w.pending:
                    w.check_ready(instruction.registers)
                if instruction.run:
                    instruction.run(w)
                elif instruction.name == "s_endpgm":
                    return None
                elif instruction.name == "s_barrier":
                    if any(not registers for registers, _ in w.queues["lds"]):
                        raise Fault("an LDS write is unfinished at a barrier")
                    return w
                elif (taken := _BRANCHES[instruction.name](w)).any():
                    if not taken.all():
                        ready.append(w.select(~taken))
                        w = w.select(taken)
                    w.pc = self.program.labels[instruction.operands[0].value]
            except Fault as fault:
                raise Fault(f"{self.program.name}, instruction {w.pc - 1} `{instruction.text}`: {fault}") from None
        raise Fault(f"{self.program.name} does not end")

    def run(self, grid):
        ids = np.indices(grid[::-1]).reshape(3, -1)[::-1].T
        step = max(1, _WAVES_AT_ONCE // self.warps)
        with np.errstate(all="ignore"):
            for start in range(0, len(ids), step):
                batch = ids[start : start + step]
                self.lds = memory.Lds(len(batch), self.lds_bytes, self.lds_cell, self._garbage)
                ready = [self._start(batch)]
                while ready:
                    parked = []
                    while ready:
                        parked.append(self._advance(ready.pop(), ready))
                    ready = [w for w in parked if w is not None]
                    self.lds.phase += 1
        for instruction, count in zip(self.program.code, self.executed):
            self.counts[next(key for key, pattern in _CLASSES.items() if re.match(pattern, instruction.name))] += count
        return self.counts
