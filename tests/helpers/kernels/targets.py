"""The limits that every default GEMM's machine code is held to."""

import pytest

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES

each_arch = pytest.mark.parametrize("arch", ARCHITECTURES)
# ALU instructions a weight.
EXACT_GATE_UP = {
    "sm90": {"int4": 1.7, "mxfp4": 2.5, "nvfp4": 2.7},
    "gfx942": {"int4": 1.5, "mxfp4": 1.9, "nvfp4": 2.4},
    "gfx950": {"int4": 1.5, "mxfp4": 0.8, "nvfp4": 2.4},
}
EXACT_INTEGER_PIPE = {"int4": 1.0, "mxfp4": 1.8, "nvfp4": 1.8}
# Sharing its packing with the exact reader may cost the FP8 one 10% over a packing of its own.
FP8_GATE_UP = {
    "sm90": {"int4": 2.63, "mxfp4": 1.83, "nvfp4": 2.08},
    "gfx942": {"int4": 2.70, "mxfp4": 1.40, "nvfp4": 1.69},
    "gfx950": {"int4": 2.67, "mxfp4": 0.326, "nvfp4": 1.66},
}
FP8_ANY_GEMM = {
    "sm90": {"int4": 2.83, "mxfp4": 1.91, "nvfp4": 2.18},
    "gfx942": {"int4": 3.0, "mxfp4": 1.70, "nvfp4": 1.98},
    "gfx950": {"int4": 2.93, "mxfp4": 1.48, "nvfp4": 1.87},
}
# To give each SIMD a wave at one token, a lane gets as few as 32 weights, beside which its set-up counts for much.
NARROW_DOWN = 5.2
# Programs on one of Hopper's multiprocessors. A cap on registers that gave five to all would make them spill.
DECODE_PROGRAMS = {
    "_wide_down_kernel": {"fp8": 5, "exact": 4},
    "_down_kernel": {"fp8": 5, "exact": 4},
    "_unsorted_down_kernel": {"fp8": 4, "exact": 3},
}
# For Kimi K3, and with zero points.
LARGE_UNSORTED_PROGRAMS = 3


# Gate/up of INT4 with zero points or float16 scales.
COMMUNITY_GATE_UP = {"exact": 2.2, "fp8": 3.2}


def _assert_alu(kernel):
    arch, name, is_fp8 = kernel["arch"], kernel["format"], kernel["reader"] == "fp8"
    if kernel["kernel"] == "gate_up":
        assert kernel["alu_per_weight"] <= (FP8_GATE_UP if is_fp8 else EXACT_GATE_UP)[arch][name], kernel
        assert is_fp8 or arch != "sm90" or kernel["integer_per_weight"] <= EXACT_INTEGER_PIPE[name], kernel
    is_narrow = arch != "sm90" and kernel["function"] == "_unsorted_down_kernel"
    assert not is_fp8 or kernel["alu_per_weight"] <= (NARROW_DOWN if is_narrow else FP8_ANY_GEMM[arch][name]), kernel


def assert_targets(kernel):
    arch, is_community = kernel["arch"], kernel["format"] not in FORMATS
    is_fp8, is_loop = kernel["reader"] == "fp8", kernel["drains"] is not None
    if not is_community:
        _assert_alu(kernel)
    elif kernel["kernel"] == "gate_up":
        assert kernel["alu_per_weight"] <= COMMUNITY_GATE_UP[kernel["reader"]], kernel
    assert kernel["rescale_per_weight"] <= 1.2, kernel
    assert kernel["spills"] == 0, kernel
    assert kernel["shared_memory_bytes"] <= ARCHITECTURES[arch].shared_memory_bytes, kernel
    assert kernel["two_byte_operand_loads"] == (None if kernel["kernel"] == "linear" else 0), kernel
    assert kernel["weights_in_registers"], kernel
    assert kernel["divisions"] == 0, kernel
    if arch == "sm90":
        assert kernel["mma"].endswith(".E4M3.E4M3" if is_fp8 else "x16.F32" if is_community else ".BF16"), kernel
        assert (kernel["wgmma_serialized"], kernel["wgmma_hazards"]) == (False, 0), kernel
        assert kernel["function"] != "_short_down_kernel" or kernel["barriers"] <= 3, kernel
        assert kernel["dependent_launch"], kernel
        if kernel["tokens"] <= 256 and kernel["tile"]["block_m"] == 16 and kernel["function"] in DECODE_PROGRAMS:
            assert kernel["weights_prefetched"], kernel
            assert kernel["loads_before_wait"] > 0, kernel
            programs = DECODE_PROGRAMS[kernel["function"]][kernel["reader"]]
            is_large = kernel["model"].startswith("k3") or "-zp-" in kernel["format"]
            if kernel["function"] == "_unsorted_down_kernel" and is_large:
                programs = LARGE_UNSORTED_PROGRAMS
            assert kernel["programs_per_sm"] >= programs, kernel
            assert (
                kernel["function"] != "_wide_down_kernel"
                or kernel["tile"]["unroll"] > 2
                or (kernel["programs_per_sm"] >= 6)
            ), kernel
        return
    if is_fp8:
        assert kernel["mma"].endswith(("_fp8_fp8", "_f8f6f4")), kernel
        assert kernel["mma"].startswith("v_mfma_scale_") or (arch, kernel["format"]) != ("gfx950", "mxfp4"), kernel
    assert (kernel["atomics"] > 0) == kernel["fused_sum"], kernel
    if kernel["kernel"] == "gate_up" and kernel["tile"]["stream"]:
        assert kernel["weights_streamed"], kernel
        assert not is_loop or (kernel["drains"] == 0 and kernel["streamed_bytes_in_flight"] >= 4096), kernel
    if (arch, kernel["function"]) == ("gfx942", "_unsorted_gate_up_kernel"):
        # A loop's first turn adds one step's loads to those of the ring. Beyond one token, LLVM may defer as many.
        share = kernel["tile"]["ring"] / (kernel["tile"]["ring"] + (is_loop or kernel["tokens"] > 1))
        assert kernel["loads_before_first_wait"] >= share * kernel["first_loads"] > 0, kernel
    if arch == "gfx942" and kernel["tokens"] > 256:
        assert kernel["waves_per_simd"] >= 2, kernel
        assert not is_loop or kernel["load_lead_steps"] >= 1, kernel
