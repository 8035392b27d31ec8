"""Vector arithmetic, with the DPP, SDWA and packed forms, and the matrix instructions."""

import operator
import re

import numpy as np

from vllm_kimi_plugin.dryrun.emulator import floats
from vllm_kimi_plugin.dryrun.emulator.floats import F32, F64, flush, fma
from vllm_kimi_plugin.dryrun.emulator.program import VCC, Operand
from vllm_kimi_plugin.dryrun.emulator.scalar import COMPARISONS, bit_field, reverse_bits
from vllm_kimi_plugin.dryrun.emulator.waves import LANES, U32, U64, as_bits, as_type

_VCC = Operand("s", VCC, 2)


def _permute_bytes(high, low, selectors):
    high, low, selectors = np.broadcast_arrays(high, low, selectors)
    table = np.stack([low, high], -1).view(np.uint8)
    selectors = np.ascontiguousarray(selectors)[..., None].view(np.uint8)
    if selectors.max() > 7:
        constants = np.broadcast_to(np.array([0, 255], np.uint8), (*table.shape[:2], 2))
        table = np.concatenate([table, (table[..., 1::2] >> 7) * np.uint8(255), constants], -1)
        selectors = np.minimum(selectors, 13)
    starts = np.arange(0, table.size, table.shape[-1]).reshape(*table.shape[:2], 1)
    return table.take(starts + selectors.astype(np.intp)).view(U32)[..., 0]


def _to_integer(x, dtype):
    return np.clip(np.nan_to_num(np.trunc(x).astype(F64)), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _low24(x):
    return x << 8 >> 8


def _median(a, b, c):
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


def _lanes_below(mask, first):
    return np.bitwise_count(mask & ((1 << np.clip(LANES - first, 0, 32)) - 1).astype(U32))


# Source types are those of `waves.TYPES`, with m for a lane mask and d for the destination as a float32.
# The result's dtype decides what is written; a 16-bit result clears the upper half, as on all gfx9.
_OPERATIONS = {
    **dict.fromkeys(["mov_b32", "accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"], ("u", lambda a: a)),
    "mov_b64": ("U", lambda a: a),
    "cndmask_b32": ("uum", lambda a, b, m: np.where(m, b, a)),
    "not_b32": ("u", operator.invert),
    "bfrev_b32": ("u", reverse_bits),
    "and_b32": ("uu", operator.and_),
    "or_b32": ("uu", operator.or_),
    "xor_b32": ("uu", operator.xor),
    "or3_b32": ("uuu", lambda a, b, c: a | b | c),
    "and_or_b32": ("uuu", lambda a, b, c: a & b | c),
    "bfi_b32": ("uuu", lambda a, b, c: a & b | ~a & c),
    "bfe_u32": ("uuu", lambda a, b, c: a >> (b & 31) & (1 << (c & 31)) - 1),
    "bfe_i32": ("iuu", lambda a, b, c: bit_field(a, b & 31, c & 31).astype(U32)),
    "alignbit_b32": ("uuu", lambda a, b, c: ((a.astype(U64) << 32 | b) >> (c & 31)).astype(U32)),
    "perm_b32": ("uuu", _permute_bytes),
    "lshlrev_b32": ("uu", lambda n, a: a << (n & 31)),
    "lshrrev_b32": ("uu", lambda n, a: a >> (n & 31)),
    "ashrrev_i32": ("ii", lambda n, a: a >> (n & 31)),
    "lshlrev_b16": ("ww", lambda n, a: a << (n & 15)),
    "lshrrev_b16": ("ww", lambda n, a: a >> (n & 15)),
    "ashrrev_i16": ("ss", lambda n, a: a >> (n & 15)),
    "lshlrev_b64": ("uU", lambda n, a: a << (n & 63)),
    "lshrrev_b64": ("uU", lambda n, a: a >> (n & 63)),
    "ashrrev_i64": ("iI", lambda n, a: a >> (n & 63)),
    "lshl_or_b32": ("uuu", lambda a, n, c: a << (n & 31) | c),
    "lshl_add_u32": ("uuu", lambda a, n, c: (a << (n & 31)) + c),
    "lshl_add_u64": ("UuU", lambda a, n, c: (a << (n & 7)) + c),
    "add_lshl_u32": ("uuu", lambda a, b, n: a + b << (n & 31)),
    "add3_u32": ("uuu", lambda a, b, c: a + b + c),
    "xad_u32": ("uuu", lambda a, b, c: (a ^ b) + c),
    "mul_lo_u32": ("uu", operator.mul),
    "mul_lo_u16": ("ww", operator.mul),
    "mad_legacy_u16": ("www", lambda a, b, c: a * b + c),
    "mul_hi_u32": ("uu", lambda a, b: (a.astype(U64) * b >> 32).astype(U32)),
    "mul_hi_i32": ("ii", lambda a, b: (a.astype(np.int64) * b >> 32).astype(U32)),
    "mul_hi_u32_u24": ("uu", lambda a, b: (_low24(a).astype(U64) * _low24(b) >> 32).astype(U32)),
    "mbcnt_lo_u32_b32": ("uu", lambda a, b: _lanes_below(a, 0) + b),
    "mbcnt_hi_u32_b32": ("uu", lambda a, b: _lanes_below(a, 32) + b),
    "mul_f32": ("ff", operator.mul),
    "mul_f16": ("hh", operator.mul),
    "fma_f32": ("fff", fma),
    "fmaak_f32": ("fff", fma),
    "fmamk_f32": ("fff", fma),
    "fmac_f32": ("ffd", fma),
    "ldexp_f32": ("fi", np.ldexp),
    "rndne_f32": ("f", np.rint),
    "trunc_f32": ("f", np.trunc),
    # Exactly rounded here; the hardware's are within one unit in the last place.
    "exp_f32": ("f", lambda a: flush(np.exp2(a.astype(F64)).astype(F32))),
    **dict.fromkeys(["rcp_f32", "rcp_iflag_f32"], ("f", lambda a: flush(1 / flush(a)))),
    "div_fixup_f32": ("fff", floats.div_fixup),
    "div_fmas_f32": ("fffm", floats.div_fmas),
    "cvt_f32_f16": ("h", lambda a: a.astype(F32)),
    "cvt_f32_u32": ("u", lambda a: a.astype(F32)),
    "cvt_f32_i32": ("i", lambda a: a.astype(F32)),
    "cvt_f32_bf16": ("w", floats.from_bf16),
    "cvt_u32_f32": ("f", lambda a: _to_integer(a, U32)),
    "cvt_i32_f32": ("f", lambda a: _to_integer(a, np.int32)),
    "cvt_pk_bf16_f32": ("ff", lambda a, b: floats.to_bf16(a) | floats.to_bf16(b) << 16),
    "pack_b32_f16": ("hh", lambda a, b: as_bits(a) | as_bits(b) << 16),
    **{f"cvt_f32_ubyte{n}": ("u", lambda a, n=n: (a >> 8 * n & 255).astype(F32)) for n in range(4)},
}
for _suffix, _kind in {"u32": "u", "i32": "i", "f32": "f", "u16": "w", "i16": "s", "f16": "h"}.items():
    _OPERATIONS |= {
        f"add_{_suffix}": (_kind * 2, operator.add),
        f"sub_{_suffix}": (_kind * 2, operator.sub),
        f"subrev_{_suffix}": (_kind * 2, lambda a, b: b - a),
        f"min_{_suffix}": (_kind * 2, np.fmin),
        f"max_{_suffix}": (_kind * 2, np.fmax),
    }
for _kind in "uif":
    _OPERATIONS |= {
        f"min3_{_kind}32": (_kind * 3, lambda a, b, c: np.fmin(np.fmin(a, b), c)),
        f"max3_{_kind}32": (_kind * 3, lambda a, b, c: np.fmax(np.fmax(a, b), c)),
        f"med3_{_kind}32": (_kind * 3, _median),
    }
for _kind in "ui":
    _OPERATIONS |= {
        f"mul_{_kind}32_{_kind}24": (_kind * 2, lambda a, b: _low24(a) * _low24(b)),
        f"mad_{_kind}32_{_kind}24": (_kind * 3, lambda a, b, c: _low24(a) * _low24(b) + c),
    }

_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}
_DPP = {"quad_perm", "row_shr", "row_shl", "row_ror", "row_bcast", "row_mirror", "row_half_mirror", "row_newbcast"}
_SDWA = {"src0_sel", "src1_sel", "dst_sel", "dst_unused"}


def _allow(instruction, *names):
    """A modifier that would be ignored must not pass for one that was obeyed."""
    if unknown := instruction.modifiers.keys() - set(names):
        raise KeyError(unknown)


def _signs(bits, operand, kind):
    sign = 0x8000 if kind == "h" else 0x80000000
    bits = bits & sign - 1 if operand.absolute else bits
    return bits ^ sign if operand.negate else bits


def _read(w, operand, kind, field="DWORD"):
    if kind == "m":
        return w.mask(operand)
    kind = "f" if kind == "d" else kind
    bits = w.bits(operand, kind)
    if field != "DWORD":
        start, width = _FIELDS[field]
        bits = bits << 32 - start - width
        bits = ((bits.view(np.int32) if operand.sign_extend else bits) >> 32 - width).view(U32)
    return as_type(_signs(bits, operand, kind), kind)


def _dpp_lanes(modifiers):
    """Each lane's source lane, whether that exists, and whether the lane is written."""
    (name,) = _DPP & modifiers.keys()
    n, row, column = modifiers[name], LANES & ~15, LANES & 15
    source, valid = {
        "quad_perm": lambda: (LANES & ~3 | np.array(n)[LANES & 3], True),
        "row_shr": lambda: (LANES - n, column >= n),
        "row_shl": lambda: (LANES + n, column + n < 16),
        "row_ror": lambda: (row | column - n & 15, True),
        "row_mirror": lambda: (LANES ^ 15, True),
        "row_half_mirror": lambda: (LANES ^ 7, True),
        "row_newbcast": lambda: (row | n, True),
        "row_bcast": lambda: (row - 1 if n == 15 else np.full(64, 31), LANES > n),
    }[name]()
    return source % 64, valid, (modifiers["row_mask"] >> LANES // 16 & modifiers["bank_mask"] >> column // 4 & 1) == 1


def _elementwise(instruction, kinds, function):
    _allow(instruction, *_DPP, *_SDWA, "row_mask", "bank_mask", "bound_ctrl")
    (target, *sources), modifiers = instruction.operands, instruction.modifiers
    sources += [target if kinds[-1] == "d" else _VCC] * (len(kinds) - len(sources))
    fields = [modifiers.get(f"src{i}_sel", "DWORD") for i in range(len(kinds))]
    dpp = _dpp_lanes(modifiers) if "row_mask" in modifiers else None
    start, width = _FIELDS[modifiers.get("dst_sel", "DWORD")]
    keep = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[modifiers.get("dst_unused", "UNUSED_PAD")]

    def run(w):
        values, enabled = [_read(w, *source) for source in zip(sources, kinds, fields)], None
        if dpp:
            lanes, valid, enabled = dpp
            valid = valid & w.lanes()[:, lanes]
            values[0] = np.where(valid, values[0][:, lanes], 0)
            enabled = enabled if "bound_ctrl" in modifiers else enabled & valid
        result = function(w, *values)
        if result.dtype == bool:
            return w.set_mask(target, result)
        bits = as_bits(result)
        if width < 32:
            place = U32((1 << width) - 1 << start)
            bits = bits << start & place | (w.v[target.value] & ~place if keep else 0)
        w.set_bits(target.value, bits, enabled)

    return run


def _comparison(name):
    if name in ("o", "u"):
        return lambda _, a, b: (np.isnan(a) | np.isnan(b)) == (name == "u")
    if name == "lg":
        return lambda _, a, b: (a < b) | (a > b)
    if len(name) == 3:
        return lambda w, a, b: ~_comparison(name[1:])(w, a, b)
    return lambda _, a, b: COMPARISONS[name](a, b)


def _class(_, x, mask):
    bits = x.view(U32) & 0x7FFFFFFF
    size = (bits > 0).astype(U32) + (bits >= 0x800000) + (bits >= 0x7F800000)
    index = np.where(np.isnan(x), bits >> 22 & 1, np.where(np.signbit(x), 5 - size, 6 + size))
    return mask >> index & 1 == 1


def _with_flag(instruction, kinds, function):
    """The second operand gets a bit for each lane."""
    _allow(instruction)
    target, flags, *sources = instruction.operands

    def run(w):
        result, flag = function(*(_read(w, *source) for source in zip(sources, kinds, strict=True)))
        w.set_bits(target.value, as_bits(result))
        w.set_mask(flags, flag)

    return run


def _carried(total):
    return total.astype(U32), total >> 32 != 0


def _multiply_add(a, b, c):
    total = a.astype(c.dtype) * b + c
    return total, total < c


_WITH_FLAG = {
    "div_scale_f32": ("fff", floats.div_scale),
    "mad_u64_u32": ("uuU", _multiply_add),
    "mad_i64_i32": ("iiI", _multiply_add),
    "add_co_u32": ("uu", lambda a, b: _carried(a.astype(np.int64) + b)),
    "sub_co_u32": ("uu", lambda a, b: _carried(a.astype(np.int64) - b)),
    "subrev_co_u32": ("uu", lambda a, b: _carried(b.astype(np.int64) - a)),
    "addc_co_u32": ("uum", lambda a, b, c: _carried(a.astype(np.int64) + b + c)),
    "subb_co_u32": ("uum", lambda a, b, c: _carried(a.astype(np.int64) - b - c)),
    "subbrev_co_u32": ("uum", lambda a, b, c: _carried(b.astype(np.int64) - a - c)),
}


def _packed(instruction):
    _allow(instruction, "op_sel", "op_sel_hi", "neg_lo", "neg_hi")
    (target, *sources), get = instruction.operands, instruction.modifiers.get
    moving = instruction.name == "v_pk_mov_b32"
    kinds, function = ("uu", None) if moving else _OPERATIONS[instruction.name[5:]]
    halves = [(get("op_sel", [0] * 3), get("neg_lo", [0] * 3)), (get("op_sel_hi", [1] * 3), get("neg_hi", [0] * 3))]

    def half(w, source, kind, upper, negate):
        if kind in "uf":
            bits = w.bits(source, word=upper)
            if source.kind == "c" and upper and source.value:
                raise NotImplementedError("the upper half of a constant")
        else:
            bits = w.bits(source, kind) >> 16 * upper
        value = as_type(bits, kind)
        return -value if negate else value

    def run(w):
        if moving:
            low, high = (half(w, source, "u", upper, 0).copy() for source, upper in zip(sources, halves[0][0]))
        else:
            low, high = (as_bits(function(*(half(w, *one) for one in zip(sources, kinds, *each)))) for each in halves)
        if target.count == 1:
            return w.set_bits(target.value, low | high << 16)
        w.set_bits(target.value, low)
        w.set_bits(target.value + 1, high)

    return run


def _set_half(w, target, bits, upper):
    w.set_bits(target.value, w.v[target.value] & U32(0xFFFF0000 >> 16 * upper) | (bits & 0xFFFF) << 16 * upper)


def _mixed_fma(instruction):
    _allow(instruction, "op_sel", "op_sel_hi")
    (target, *sources), get = instruction.operands, instruction.modifiers.get
    forms = list(zip(sources, get("op_sel_hi", [0] * 3), get("op_sel", [0] * 3)))

    def run(w):
        a, b, c = (
            (_read(w, source, "h", f"WORD_{upper}") if is_half else _read(w, source, "f")).astype(F32)
            for source, is_half, upper in forms
        )
        if instruction.name == "v_fma_mix_f32":
            return w.set_bits(target.value, as_bits(fma(a, b, c)))
        _set_half(w, target, as_bits(floats.to_f16(fma(a, b, c), w.saturate)), "mixhi" in instruction.name)

    return run


def _to_fp8(instruction, arch):
    _allow(instruction, "op_sel")
    target, first, second, *scale = instruction.operands
    *source_halves, upper = instruction.modifiers.get("op_sel", [0])
    if any(source_halves) or any(one.value != 1.0 for one in scale):
        raise KeyError("a scale other than 1")

    def run(w):
        low, high = (floats.to_e4m3(_read(w, source, "f"), arch, w.saturate) for source in (first, second))
        _set_half(w, target, low | high << 8, upper)

    return run


def _truth_table(instruction):
    _allow(instruction, "bitop3")
    (target, *sources), table = instruction.operands, instruction.modifiers.get("bitop3", 0)

    def run(w):
        a, b, c = ((~bits, bits) for bits in map(w.bits, sources))
        result = sum(a[row >> 2] & b[row >> 1 & 1] & c[row & 1] for row in range(8) if table >> row & 1)
        if instruction.name.endswith("b16"):
            return _set_half(w, target, result, 0)
        w.set_bits(target.value, result)

    return run


def _across_lanes(instruction):
    _allow(instruction)
    name, (target, source, *lane) = instruction.name, instruction.operands

    def run(w):
        every = np.arange(len(w))
        if name == "v_readfirstlane_b32":
            w.set_scalar(target, w.v[source.value][every, w.lanes().argmax(1)])
        elif name == "v_readlane_b32":
            w.set_scalar(target, w.v[source.value][every, w.scalar(lane[0]) & 63])
        elif name == "v_writelane_b32":
            w.v[target.value][every, w.scalar(lane[0]) & 63] = w.scalar(source)
        else:
            # The target's odd runs of lanes change places with the source's even runs.
            run_length = int(name[10:12])
            odd = LANES & run_length != 0
            first, second = (w.v[one.value][:, LANES ^ run_length] for one in (target, source))
            w.set_bits(target.value, second, odd)
            w.set_bits(source.value, first, ~odd)

    return run


def _matrix(instruction, arch):
    scaled, size, depth, kind = re.fullmatch(r"v_mfma_(scale_)?f32_(16|32)x\2x(\d+)_(\w+)", instruction.name).groups()
    _allow(instruction, *(["op_sel", "op_sel_hi", "cbsz", "blgp"] if kind == "f8f6f4" else []))
    (target, left, right, addend, *scales), get = instruction.operands, instruction.modifiers.get
    size, depth = int(size), int(depth)
    groups = 64 // size
    kinds = [{0: "fp8_fp8", 4: "fp4"}[get(key, 0)] for key in ("cbsz", "blgp")] if kind == "f8f6f4" else [kind] * 2
    nibbles = np.stack([floats.E2M1[np.arange(256) & 15], floats.E2M1[np.arange(256) >> 4]], -1)
    decoders = {
        "f32": lambda words: words.view(F32),
        "f16": lambda words: words.view(np.float16).astype(F32),
        "bf16": lambda words: floats.from_bf16(words.view(np.uint16)),
        "fp8_fp8": lambda words: floats.E4M3[arch].take(words.view(np.uint8)),
        "fp4": lambda words: nibbles.take(words.view(np.uint8), 0),
    }
    decoders = [decoders[one] for one in kinds]

    def operand(w, i):
        """[waves, size, depth]. Lane groups take turns along the depth, four registers at a time."""
        source = (left, right)[i]
        values = decoders[i](w.words(source)).reshape(len(w), groups, size, -(-source.count // 4), -1)
        values = values.transpose(0, 2, 3, 1, 4).reshape(len(w), size, depth)
        if not scaled:
            return values
        byte = get("op_sel", [0, 0])[i] + 2 * get("op_sel_hi", [0, 0])[i]
        exponents = np.broadcast_to(w.bits(scales[i]) >> 8 * byte & 255, (len(w), 64)).reshape(-1, groups, size)
        factors = np.where(exponents == 255, np.nan, np.exp2(exponents - 127.0))
        return values * factors.transpose(0, 2, 1).repeat(32, 2)

    def run(w):
        product = operand(w, 0) @ operand(w, 1).transpose(0, 2, 1)
        # Lane groups take turns down the rows, four at a time.
        product = product.reshape(len(w), -1, groups, 4, size).transpose(1, 3, 0, 2, 4).reshape(-1, len(w), 64)
        old = w.bits(addend) if addend.kind == "c" else w.v[addend.value : addend.value + addend.count]
        w.v[target.value : target.value + target.count] = (product + old.view(F32)).astype(F32).view(U32)

    return run


def decode(instruction, arch):
    name = instruction.name[2:]
    if name.startswith("mfma"):
        return _matrix(instruction, arch)
    if name.startswith("pk_"):
        return _packed(instruction)
    if name.startswith("fma_mix"):
        return _mixed_fma(instruction)
    if name.startswith("bitop3"):
        return _truth_table(instruction)
    if name in ("cvt_pk_fp8_f32", "cvt_scalef32_pk_fp8_f32"):
        return _to_fp8(instruction, arch)
    if re.fullmatch(r"(read|readfirst|write)lane_b32|permlane(16|32)_swap_b32", name):
        return _across_lanes(instruction)
    if name in _WITH_FLAG:
        return _with_flag(instruction, *_WITH_FLAG[name])
    if name == "cmp_class_f32":
        return _elementwise(instruction, "fu", _class)
    if match := re.fullmatch(r"cmp_(\w+)_(\w+)", name):
        kind = {"u32": "u", "i32": "i", "f32": "f", "u64": "U", "i64": "I", "u16": "w", "i16": "s", "f16": "h"}[
            match[2]
        ]
        return _elementwise(instruction, kind * 2, _comparison(match[1]))
    if name == "cvt_f16_f32":
        return _elementwise(instruction, "f", lambda w, a: floats.to_f16(a, w.saturate))
    if name == "cvt_pk_f16_f32":
        return _elementwise(
            instruction, "ff",
            lambda w, a, b: as_bits(floats.to_f16(a, w.saturate)) | as_bits(floats.to_f16(b, w.saturate)) << 16,
        )  # fmt: skip
    if name == "sub_u32" and instruction.modifiers.pop("clamp", False):
        return _elementwise(instruction, "uu", lambda _, a, b: a - np.minimum(a, b))
    kinds, function = _OPERATIONS[name]
    return _elementwise(instruction, kinds, lambda _, *values: function(*values))
