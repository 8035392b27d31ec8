"""Turn an instruction into a step: a function of the CTA and its active threads, which may return where to jump.

Each method is named after the instruction that it decodes.
"""

import numpy as np

from tests.helpers.ptx_interpreter import arithmetic
from tests.helpers.ptx_interpreter.errors import Fault, Unsupported
from tests.helpers.ptx_interpreter.registers import ALL


def by_all(step):
    """Make a step of a function of the CTA alone."""

    def run(cta, active):
        if active is not ALL:
            raise Unsupported("only some threads of the CTA take part")
        return step(cta)

    return run


def _nothing(cta, active):
    pass


def _is_shared(one):
    spaces = {"shared", "shared::cta", "global"} & set(one.modifiers)
    # A load through the read-only cache may be moved across a wait.
    if not spaces or "nc" in one.modifiers:
        raise Unsupported
    return spaces != {"global"}


class Decoder:
    def __init__(self, program, registers):
        self.program, self.registers = program, registers
        self.warp = (registers.thread // 32 + 1).astype("u1")[:, None]

    def decode(self, one):
        try:
            return getattr(self, f"_{one.name}", self._arithmetic)(one)
        except (Unsupported, KeyError) as error:
            raise Unsupported(f"{self.program.name}: {one.text}") from error

    def _arithmetic(self, one):
        function, result, kinds = arithmetic.decode(one.name, one.modifiers, len(one.operands) - 1)
        write = self.registers.target(one.operands[0], result)
        sources = [self.registers.source(*pair) for pair in zip(one.operands[1:], kinds, strict=True)]
        return lambda cta, active: write(function(*[source() for source in sources]), active)

    def _createpolicy(self, one):
        return _nothing

    def _bra(self, one):
        target = self.program.labels[one.operands[0]]

        def jump(cta):
            cta.launch.carried += bool(cta.accumulators)
            return target

        return by_all(jump)

    def _ret(self, one):
        return by_all(lambda cta: len(self.program.code))

    def _bar(self, one):
        if one.modifiers == ["warp", "sync"]:
            return _nothing
        if one.modifiers != ["sync"] or one.operands != ["0"]:
            raise Unsupported
        return by_all(lambda cta: cta.shared.barrier())

    def _fence(self, one):
        return by_all(lambda cta: cta.shared.proxy_fence()) if "proxy" in one.modifiers else _nothing

    def _griddepcontrol(self, one):
        def wait(cta):
            cta.is_early = False

        def launch_dependents(cta):
            if cta.is_early:
                raise Fault("lets the next kernel start while the one before may still run")

        return by_all({"wait": wait, "launch_dependents": launch_dependents}[one.modifiers[0]])

    def _prefetch(self, one):
        address = self.registers.address(one.operands[0], False)

        def note(cta, active):
            buffer, _, offsets = cta.launch.memory.locate(address()[active], 1)
            if cta.is_early:
                cta.launch.prefetched.setdefault(buffer.name, set()).update((offsets // 128).tolist())

        return note

    def _ld(self, one):
        write, width = self.registers.from_rows(one.operands[0], one.modifiers[-1])
        if "param" in one.modifiers:
            index, threads = self.program.parameters.index(one.operands[1][1:-1]), self.program.threads
            return by_all(lambda cta: write(np.tile(cta.launch.parameters[index][:width], (threads, 1)), ALL))
        address = self.registers.address(one.operands[1], _is_shared(one))
        if _is_shared(one):
            return lambda cta, active: write(cta.shared.load(address()[active], width, self.warp[active]), active)

        def load(cta, active):
            data, rows = cta.locate(address()[active], width)
            write(data.take(rows, 0), active)

        return load

    def _st(self, one):
        address = self.registers.address(one.operands[0], _is_shared(one))
        source = self.registers.rows(one.operands[1], one.modifiers[-1])
        if _is_shared(one):
            return lambda cta, active: cta.shared.store(address()[active], source()[active], self.warp[active])

        def store(cta, active):
            values = source()[active]
            data, rows = cta.locate(address()[active], values.shape[1], writes=True)
            data[rows] = values
            if (data.take(rows, 0) != values).any():
                raise Fault("threads store different values to one place in global memory")

        return store

    def _atom(self, one):
        if "add" not in one.modifiers or _is_shared(one):
            raise Unsupported
        kind, (*result, place, value) = one.modifiers[-1], one.operands
        address, source = self.registers.address(place, False), self.registers.rows(value, kind)
        write = self.registers.from_rows(result[0], kind)[0] if result else lambda rows, active: None
        dtype = arithmetic.TYPES[kind]

        def add(cta, active):
            values = source()[active]
            data, rows = cta.locate(address()[active], values.shape[1], writes=True)
            before, waiting = np.empty_like(values), cta.launch.random.permutation(len(rows))
            while len(waiting):  # Threads with one address take turns, in any order.
                first = np.unique(rows[waiting], return_index=True)[1]
                turn, waiting = waiting[first], np.delete(waiting, first)
                before[turn] = data[rows[turn]]
                data[rows[turn]] = (before[turn].view(dtype) + values[turn].view(dtype)).view("u1")
            write(before, active)

        return add

    _red = _atom

    def _cp(self, one):
        if one.modifiers == ["async", "commit_group"]:
            return by_all(lambda cta: cta.copies.commit())
        if one.modifiers == ["async", "wait_group"]:
            return by_all(lambda cta: cta.copies.wait(int(one.operands[0], 0)))
        if one.modifiers[1] not in ("ca", "cg") or len(one.operands) > 4:
            raise Unsupported
        target, source = self.registers.address(one.operands[0], True), self.registers.address(one.operands[1], False)
        width, size = int(one.operands[2], 0), self.registers.source(one.operands[-1], "u32")

        def copy(cta, active):
            sizes = size()[active]
            values, real = np.zeros((len(sizes), width), "u1"), sizes != 0
            if (sizes[real] != width).any():
                raise Unsupported("a partial copy")
            if real.any():
                data, rows = cta.locate(source()[active][real], width)
                values[real] = data.take(rows, 0)
            cta.copies.open.append(cta.shared.start_copy(target()[active], values, self.warp[active]))

        return copy

    def _by_whole_warps(self, one, step):
        members = self.registers.source(one.operands[-1], "s32")

        def run(cta):
            if (members() != -1).any():
                raise Unsupported("a partial warp")
            step()

        return by_all(run)

    def _shfl(self, one):
        write, thread = self.registers.target(one.operands[0], "b32"), self.registers.thread
        a, b, c = (self.registers.source(name, "s32") for name in one.operands[1:4])
        lane, mode = (thread % 32).astype("i4"), one.modifiers[1]

        def shuffle():
            offset, segment = b() & 31, c() >> 8 & 31
            bound, indexed = lane & segment | c() & 31 & ~segment, lane & segment | offset & ~segment
            source = {"up": lane - offset, "down": lane + offset, "bfly": lane ^ offset, "idx": indexed}[mode]
            source = np.where(source >= bound if mode == "up" else source <= bound, source, lane)
            write(a()[thread - lane + source], ALL)

        return self._by_whole_warps(one, shuffle)

    def _redux(self, one):
        _, operation, kind = one.modifiers
        reduce, dtype = {"add": np.add, "min": np.minimum, "max": np.maximum}[operation].reduce, arithmetic.TYPES[kind]
        write, source = self.registers.target(one.operands[0], kind), self.registers.source(one.operands[1], kind)
        return self._by_whole_warps(one, lambda: write(reduce(source().reshape(-1, 32), 1, dtype).repeat(32), ALL))
