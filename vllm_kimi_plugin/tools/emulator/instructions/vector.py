"""The encodings of vector instructions: where their sources come from and where their results go."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vllm_kimi_plugin.tools.emulator import floats
from vllm_kimi_plugin.tools.emulator.assembly import VCC, AsmInstruction, AsmOperand
from vllm_kimi_plugin.tools.emulator.errors import Unsupported
from vllm_kimi_plugin.tools.emulator.floats import F16, F32, I32, U32, Array, DType
from vllm_kimi_plugin.tools.emulator.instructions import cross_lane, matrix
from vllm_kimi_plugin.tools.emulator.instructions.operations import CLAMPED, FLAGGED, OPERATIONS, Operation, Special
from vllm_kimi_plugin.tools.emulator.waves import Action, Waves, as_bits, as_type

_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}
"""The first bit and the width of the parts of a register that SDWA can select."""
_SDWA = ("src0_sel", "src1_sel", "dst_sel", "dst_unused")
_Reader = Callable[[Waves], Any]


def _reader(operand: AsmOperand, kind: DType | Special, field: str = "DWORD") -> _Reader:
    if kind is Special.MASK:
        return lambda waves: waves.mask(operand)
    if kind is Special.SATURATE:
        return lambda waves: waves.saturate
    dtype = F32 if isinstance(kind, Special) else kind
    (start, width), sign = _FIELDS[field], 0x8000 if dtype is F16 else 0x80000000

    def read(waves: Waves) -> Array:
        bits = waves.bits(operand, dtype)
        if width < 32:
            at_top = bits << (32 - start - width)
            bits = (at_top.view(I32 if operand.sign_extend else U32) >> (32 - width)).view(U32)
        if operand.absolute:
            bits = bits & (sign - 1)
        return as_type(bits ^ sign if operand.negate else bits, dtype)

    return read


def _elementwise(instruction: AsmInstruction, operation: Operation) -> Action:
    (target, *sources), modifiers = instruction.operands, instruction.modifiers
    sources += [target if kind is Special.TARGET else VCC for kind in operation.sources[len(sources) :]]
    readers = [
        _reader(source, kind, modifiers.get(f"src{position}_sel", "DWORD"))
        for position, (source, kind) in enumerate(zip(sources, operation.sources, strict=True))
    ]
    shuffle = cross_lane.dpp(instruction) if "row_mask" in modifiers else None
    start, width = _FIELDS[modifiers.get("dst_sel", "DWORD")]
    unused = modifiers.get("dst_unused", "UNUSED_PAD")
    if unused not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise Unsupported(f"unknown modifier dst_unused:{unused} of {instruction.opcode}")
    field = U32(((1 << width) - 1) << start)

    def run(waves: Waves) -> None:
        values, enabled = [read(waves) for read in readers], None
        if shuffle:
            values[0], enabled = shuffle(waves, values[0])
        result = operation.compute(*values)
        if result.dtype == bool:
            waves.set_mask(target, result)
            return
        bits = as_bits(result)
        if width < 32:
            bits = (bits << start) & field
            if unused == "UNUSED_PRESERVE":
                bits = bits | (waves.bits(target) & ~field)
        waves.set_bits(target.index, bits, enabled)

    return run


def _flagged(instruction: AsmInstruction, operation: Operation) -> Action:
    instruction.allow()
    target, flags_target, *sources = instruction.operands
    readers = [_reader(source, kind) for source, kind in zip(sources, operation.sources, strict=True)]

    def run(waves: Waves) -> None:
        result, flags = operation.compute(*(read(waves) for read in readers))
        waves.set_bits(target.index, as_bits(result))
        waves.set_mask(flags_target, flags)

    return run


def _half_reader(operand: AsmOperand, dtype: Any, upper: int, negate: int = 0) -> _Reader:
    """One of a packed source's two values: a register of a pair, or 16 bits of a register."""
    is_pair = np.dtype(dtype).itemsize == 4
    if is_pair and upper and operand.constant:
        raise Unsupported("the upper half of a packed constant")

    def read(waves: Waves) -> Array:
        bits = waves.bits(operand, word=upper) if is_pair else waves.bits(operand, dtype) >> (16 * upper)
        return -as_type(bits, dtype) if negate else as_type(bits, dtype)

    return read


def _packed(instruction: AsmInstruction) -> Action:
    operation = instruction.look_up(OPERATIONS, instruction.opcode.removeprefix("v_pk_"))
    instruction.allow("op_sel", "op_sel_hi", "neg_lo", "neg_hi")
    (target, *sources), modifiers = instruction.operands, instruction.modifiers

    def readers(selector: str, default: int, negation: str) -> list[_Reader]:
        uppers, negations = modifiers.get(selector, [default] * 3), modifiers.get(negation, [0] * 3)
        return list(map(_half_reader, sources, operation.sources, uppers, negations))

    halves = readers("op_sel", 0, "neg_lo"), readers("op_sel_hi", 1, "neg_hi")

    def run(waves: Waves) -> None:
        low, high = (as_bits(operation.compute(*(read(waves) for read in half))) for half in halves)
        if target.count == 1:
            waves.set_bits(target.index, low | (high << 16))
        else:
            waves.set_bits(target.index, low)
            waves.set_bits(target.index + 1, high)

    return run


def _packed_move(instruction: AsmInstruction) -> Action:
    """Each source gives one register, and `op_sel_hi` plays no part."""
    instruction.allow("op_sel", "op_sel_hi")
    (target, *sources), uppers = instruction.operands, instruction.modifiers.get("op_sel", [0, 0])
    readers = [_half_reader(source, U32, upper) for source, upper in zip(sources, uppers, strict=True)]

    def run(waves: Waves) -> None:
        low, high = (read(waves).copy() for read in readers)
        waves.set_bits(target.index, low)
        waves.set_bits(target.index + 1, high)

    return run


def _mixed_fma(instruction: AsmInstruction) -> Action:
    """`op_sel_hi` marks the sources that are float16, and `op_sel` says which half they are in."""
    (result_form,) = instruction.match(r"v_fma_mix(_f32|lo_f16|hi_f16)")
    instruction.allow("op_sel", "op_sel_hi")
    (target, *sources), modifiers = instruction.operands, instruction.modifiers
    forms = zip(sources, modifiers.get("op_sel_hi", [0] * 3), modifiers.get("op_sel", [0] * 3), strict=True)
    readers = [_reader(one, F16, f"WORD_{upper}") if is_f16 else _reader(one, F32) for one, is_f16, upper in forms]

    def run(waves: Waves) -> None:
        result = floats.fma(*(read(waves).astype(F32) for read in readers))
        if result_form == "_f32":
            waves.set_bits(target.index, as_bits(result))
        else:
            waves.set_half(target.index, as_bits(floats.to_f16(result, waves.saturate)), result_form == "hi_f16")

    return run


def _to_fp8(instruction: AsmInstruction, arch: str) -> Action:
    instruction.allow("op_sel")
    target, first, second, *scales = instruction.operands
    *source_halves, upper = instruction.modifiers.get("op_sel", [0])
    if any(source_halves) or any(scale.constant != 1.0 for scale in scales):
        raise Unsupported(f"{instruction.opcode} with a scale other than 1, or from half a register")
    readers = _reader(first, F32), _reader(second, F32)

    def run(waves: Waves) -> None:
        low, high = (floats.to_e4m3(read(waves), arch, waves.saturate) for read in readers)
        waves.set_half(target.index, low | (high << 8), upper)

    return run


def _from_fp4(instruction: AsmInstruction) -> Action:
    """`op_sel` picks a byte of two codes. Only the scale's exponent counts."""
    (result_type,) = instruction.match(r"v_cvt_scalef32_pk_(bf16|f16)_fp4")
    instruction.allow("op_sel")
    (target, codes, scale), (odd, upper, *_) = instruction.operands, instruction.modifiers.get("op_sel", [0, 0])

    def run(waves: Waves) -> None:
        byte, power = waves.bits(codes) >> (8 * odd + 16 * upper), (waves.bits(scale) & 0x7F800000).view(F32)
        values = (floats.E2M1[(byte >> shift) & 15] * power for shift in (0, 4))
        low, high = (floats.to_bf16(one) if result_type == "bf16" else as_bits(one.astype(F16)) for one in values)
        waves.set_bits(target.index, low | (high << 16))

    return run


def _truth_table(instruction: AsmInstruction) -> Action:
    """Bit `4a + 2b + c` of the table is the result for source bits a, b and c."""
    (width,) = instruction.match(r"v_bitop3_b(16|32)")
    instruction.allow("bitop3")
    (target, *sources), table = instruction.operands, instruction.modifiers.get("bitop3", 0)
    true_rows = [(row >> 2, (row >> 1) & 1, row & 1) for row in range(8) if (table >> row) & 1]

    def run(waves: Waves) -> None:
        a, b, c = ((~bits, bits) for bits in map(waves.bits, sources))
        result = np.zeros((len(waves), 64), U32)
        for a_bit, b_bit, c_bit in true_rows:
            result |= a[a_bit] & b[b_bit] & c[c_bit]
        if width == "16":
            waves.set_half(target.index, result, upper=False)
        else:
            waves.set_bits(target.index, result)

    return run


def decode(instruction: AsmInstruction, arch: str) -> Action:
    """Return the function that executes a vector ALU instruction."""
    name = instruction.opcode.removeprefix("v_")
    if name in CLAMPED and "clamp" in instruction.modifiers:
        instruction.allow("clamp")
        return _elementwise(instruction, CLAMPED[name])
    if name in OPERATIONS:
        instruction.allow(*_SDWA, *cross_lane.DPP_MODIFIERS)
        return _elementwise(instruction, OPERATIONS[name])
    if name in FLAGGED:
        return _flagged(instruction, FLAGGED[name])
    if name.startswith("mfma"):
        return matrix.decode(instruction, arch)
    if name.startswith("pk_"):
        return _packed_move(instruction) if name == "pk_mov_b32" else _packed(instruction)
    if name.startswith("fma_mix"):
        return _mixed_fma(instruction)
    if name.startswith("bitop3"):
        return _truth_table(instruction)
    if name in ("cvt_pk_fp8_f32", "cvt_scalef32_pk_fp8_f32"):
        return _to_fp8(instruction, arch)
    if name.endswith("_fp4"):
        return _from_fp4(instruction)
    return cross_lane.decode(instruction)
