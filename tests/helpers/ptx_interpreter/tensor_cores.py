"""The matrix instructions. They sum in float32, without the truncation of Hopper's FP8 sums."""

import numpy as np

from tests.helpers.ptx_interpreter import matrix
from tests.helpers.ptx_interpreter.decoder import Decoder, by_all
from tests.helpers.ptx_interpreter.errors import Fault, Unsupported


def _described(cta, descriptors, rows, kind, transposed):
    """Start reading an operand from shared memory, as [warpgroups, rows, K]."""
    groups, found = descriptors.reshape(-1, 128), {}
    if (groups != groups[:, :1]).any():
        raise Fault("the threads of a warpgroup have different matrix descriptors")
    for descriptor in set(firsts := groups[:, 0].tolist()):
        data, finish = cta.shared.start_multiplying(matrix.described(descriptor, rows, transposed))
        cta.products.open.append(finish)
        values = matrix.values_of(data, kind)
        found[descriptor] = values.reshape(16, rows).T if transposed else values.reshape(rows, -1)
    return np.array([found[descriptor] for descriptor in firsts])


class TensorCoreDecoder(Decoder):
    def _write(self, names, values):
        self.registers.values.update(zip(names, values.view("u4"), strict=True))

    def _ldmatrix(self, one):
        if not {"m8n8", "b16"} <= set(one.modifiers):
            raise Unsupported
        names, place = one.operands if one.name == "ldmatrix" else one.operands[::-1]
        address, source = self.registers.address(place, True), self.registers.stacked(names)
        transposed, naming = "trans" in one.modifiers, self.registers.thread % 32 < 8 * len(names)

        def load(cta):
            rows = cta.shared.load(address()[naming], 16, self.warp[naming])
            self._write(names, matrix.from_rows(rows, len(names), transposed))

        def store(cta):
            cta.shared.store(address()[naming], matrix.to_rows(source(), transposed), self.warp[naming])

        return by_all(load if one.name == "ldmatrix" else store)

    _stmatrix = _ldmatrix

    def _mma(self, one):
        *form, result, a_kind, b_kind, _ = one.modifiers
        if form[-2:] != ["row", "col"] or result != "f32" or list(map(len, one.operands)) != [4, 4, 2, 4]:
            raise Unsupported
        a, b, c = map(self.registers.stacked, one.operands[1:])

        def multiply(cta):
            product = matrix.a_matrix(a(), a_kind) @ matrix.b_matrix(b(), b_kind)
            self._write(one.operands[0], matrix.d_registers(product) + c().view("f4"))

        return by_all(multiply)

    def _wgmma(self, one):
        if one.modifiers[0] == "fence":
            return by_all(lambda cta: None)
        if one.modifiers[0] == "commit_group":
            return by_all(lambda cta: cta.products.commit())
        if one.modifiers[0] == "wait_group":
            return by_all(lambda cta: cta.products.wait(int(one.operands[0], 0)))
        (*_, result, a_kind, b_kind), (names, left, right, keep, *flags) = one.modifiers, one.operands
        if result != "f32" or flags[:2] != ["1", "1"] or not {a_kind, b_kind} <= {"e4m3", "bf16", "f16"}:
            raise Unsupported
        in_registers, transposed = isinstance(left, list), [flag == "1" for flag in flags[2:]] or [False]
        source, stacked = self.registers.source, self.registers.stacked
        a = stacked(left) if in_registers else source(left, "b64")
        b, d, keeps = source(right, "b64"), stacked(names), source(keep, "pred")

        def multiply(cta):
            # PTX's registers are virtual, so whether the left operand's are reused too early is ptxas's affair.
            first = matrix.a_matrix(a(), a_kind) if in_registers else _described(cta, a(), 64, a_kind, transposed[0])
            second = _described(cta, b(), 2 * len(names), b_kind, transposed[-1])
            total = matrix.d_registers(first.reshape(len(second), 64, -1) @ second.transpose(0, 2, 1))
            self._write(names, np.where(keeps(), total + d().view("f4"), total))
            cta.accumulators.append(frozenset(names))
            cta.products.open.append(lambda: cta.accumulators.pop(0))

        return by_all(multiply)
