"""Faults planted in plain kernels' assembly, which the emulator must refuse."""

import re

import pytest
import torch

from tests.helpers.kernels import plain
from vllm_kimi_plugin.tools.emulator import Fault, Unsupported, scheduler


@pytest.fixture
def plant(emulator, monkeypatch):
    """Replace what matches a pattern in every kernel that is launched from now on."""
    launch = emulator.launch

    def plant(pattern, replacement):
        def launch_edited(kernel, *arguments):
            assembly, replaced = re.subn(pattern, replacement, kernel.assembly)
            assert replaced, f"the kernel has no {pattern}"
            launch(kernel._replace(assembly=assembly), *arguments)

        monkeypatch.setattr(emulator, "launch", launch_edited)

    return plant


def matmul():
    plain.matmul(torch.randn(128, 512).half(), torch.randn(64, 512).half())


def softmax():
    plain.softmax(torch.randn(5, 1500))


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("short", ["a", "out"])
def test_one_element_too_many(short):
    """The storage goes on, so the process itself would not notice."""
    tensors = {name: torch.zeros(4000)[: 3000 if name == short else 3001] for name in ("a", "b", "out")}
    with pytest.raises(Fault, match=f"add, instruction .* out of bounds: .* to 12004 of {short}, which has 12000"):
        plain.add[(3,)](*tensors.values(), 3001, 1024)


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("index", [-1, 256, 2**28])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_a_stray_index(dtype, index):
    indices = torch.arange(256, dtype=dtype)
    indices[77] = index
    with pytest.raises(Fault, match="out of bounds"):
        plain.gather[(1,)](torch.zeros(256), indices, torch.empty(256), 256)


@pytest.mark.parametrize(
    ("kernel", "pattern", "replacement", "message"),
    [
        pytest.param(softmax, r"vmcnt\(\d+\)", "vmcnt(63)", r"v\d+ used before the s_waitcnt", id="no vmcnt"),
        pytest.param(matmul, r"vmcnt\(\d+\)", "vmcnt(63)", "before the s_waitcnt", id="no vmcnt in a pipeline"),
        pytest.param(
            matmul,
            r"lgkmcnt\(([1-9]\d*)\)",
            lambda match: f"lgkmcnt({int(match[1]) + 1})",
            r"v\d+ used before the s_waitcnt",
            id="lgkmcnt too large by one",
        ),
        pytest.param(softmax, r"lgkmcnt\(0\)", "lgkmcnt(1)", r"s\d+ used before the s_waitcnt", id="scalar load"),
        pytest.param(
            softmax, r"s_waitcnt lgkmcnt\(0\)(?=\s+s_barrier)", "s_nop 0", "unfinished at a barrier", id="early barrier"
        ),
        pytest.param(matmul, "s_barrier", "s_nop 0", "LDS race", id="no barriers in a pipeline"),
        pytest.param(softmax, "s_barrier", "s_nop 0", "LDS race", id="no barriers in a reduction"),
        pytest.param(softmax, r"(ds_read_b32 v\d+, v\d+).*", r"\1 offset:4096", "past the .* allocated", id="past LDS"),
        pytest.param(softmax, r"ds_write.*", "s_nop 0", "uninitialized", id="LDS never written"),
        pytest.param(softmax, r"v_exp_f32_e32 (v\d+), .*", r"v_mov_b32 \1, s99", "uninitialized", id="unset register"),
    ],
)
def test_a_planted_fault(plant, kernel, pattern, replacement, message):
    kernel()
    plant(pattern, replacement)
    with pytest.raises(Fault, match=message):
        kernel()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("ds_write_b32 v1, v0", "unordered writes of different values"),
        ("ds_read_b32 v2, v1\nds_write_b32 v1, v1", "write over another wave's read"),
        ("ds_write_b32 v1, v1\nds_read_b32 v2, v1", "read of another wave's write"),
    ],
)
def test_each_kind_of_lds_race(plant, code, message):
    plant("s_endpgm", f"s_waitcnt vmcnt(0) lgkmcnt(0)\ns_barrier\nv_mov_b32 v1, 0\n{code}\ns_endpgm")
    with pytest.raises(Fault, match=message):
        softmax()


def test_a_load_is_finished_only_once_vmcnt_could_not_count_it(plant):
    def use_a_load_after(later_loads):
        # These read the kernel's arguments, whose address it starts with.
        first, later = (f"global_load_dword v{target}, v1, s[0:1]\n" for target in (2, 3))
        code = f"v_mov_b32 v1, 0\n{first}{later * later_loads}v_mov_b32 v1, v2\ns_endpgm"
        plant(r"(?m)^_softmax:.*", f"_softmax:\n{code}")
        softmax()

    use_a_load_after(63)
    with pytest.raises(Fault, match="v2 used before the s_waitcnt"):
        use_a_load_after(62)


def test_a_spill_past_the_scratch_memory(plant):
    plant("s_endpgm", "scratch_store_dword off, v0, off\ns_endpgm")
    with pytest.raises(Fault, match="bytes 0 to 4 of scratch, which has 0"):
        softmax()


def test_an_endless_loop(plant, monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_STEPS", 2000)
    plant("s_endpgm", ".Lagain:\ns_branch .Lagain")
    with pytest.raises(Fault, match="_softmax does not end"):
        softmax()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("v_sin_f32_e32 v0, v0", "opcode v_sin_f32"),
        ("v_cmp_tru_f32 vcc, v0, v0", "opcode v_cmp_tru_f32"),
        ("v_pk_mad_i16 v0, v0, v0, v0", "opcode v_pk_mad_i16"),
        ("v_mfma_i32_16x16x32_i8 v[0:3], v[0:1], v[0:1], 0", "opcode v_mfma_i32_16x16x32_i8"),
        ("s_memtime s[0:1]", "opcode s_memtime"),
        ("ds_min_u32 v0, v0", "opcode ds_min_u32"),
        ("global_atomic_xor v[0:1], v0, off", "opcode global_atomic_xor"),
        ("global_load_short_d16_hi v0, v[0:1], off", "opcode global_load_short_d16_hi"),
        ("flat_load_dword v0, v[0:1]", "opcode flat_load_dword"),
        ("v_add_f32_e64 v0, v0, v0 mul:2", "modifier mul of v_add_f32"),
        ("v_mov_b32 v0, src_shared_base", "operand src_shared_base of v_mov_b32"),
        ("buffer_load_dword v0, v0, s[0:3], 0 idxen", "operand 0 idxen of buffer_load_dword"),
    ],
)
def test_what_is_unknown_is_named_even_if_never_reached(plant, line, named):
    plant("s_endpgm", f"s_endpgm\n{line}")
    with pytest.raises(Unsupported, match=f"cannot run _softmax: unknown {named} in"):
        softmax()


def test_a_kernel_that_flushes_subnormal_float16_is_refused(plant):
    plant("float_denorm_mode_16_64 3", "float_denorm_mode_16_64 0")
    with pytest.raises(Unsupported, match="flushes subnormal float16"):
        softmax()
