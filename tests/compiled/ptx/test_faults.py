"""Faults planted in the PTX of a layer's GEMMs. Each must be noticed, and as what it is."""

import re

import pytest

from tests.helpers.kernels.hopper_layers import Layer
from tests.helpers.ptx_interpreter.errors import Fault
from vllm_kimi_plugin.kernels.selfcheck.bounds import MismatchError

PREFILL, DECODE = Layer("k2-tp8", "int4", "w4a8", 2048), Layer("k2-tp8", "int4", "w4a16", 64)
WAIT, RELEASE = r"griddepcontrol\.wait;", r"griddepcontrol\.launch_dependents;"


def one_more(match):
    return f"{match[1]}{int(match[2]) + 1};"


FAULTS = {
    "copy-wait": (PREFILL, r"(cp\.async\.wait_group\s+)([1-9]);", one_more, "cp.async may not have written"),
    "wgmma-wait": (PREFILL, r"(wgmma\.wait_group\S+ )(0);", one_more, "unfinished wgmma"),
    "wgmma-ring": (PREFILL, r"(wgmma\.wait_group\S+ )1;", r"\g<1>3;", "shared memory that an unfinished wgmma reads"),
    "barrier": (PREFILL, r"(cp\.async\.wait_group\s+[1-9];\s+)bar\.sync\s+0;", r"\1", "no barrier between"),
    "proxy-fence": (PREFILL, r"fence\.proxy\.async[^;]*;", "", "no fence.proxy.async"),
    "prmt-order": (PREFILL, r"prmt\.b32 (%r\d+), (%r\d+), (%r\d+),", r"prmt.b32 \1, \3, \2,", "hidden values"),
    "a-registers": (PREFILL, r"(m64n\S+ \{.*?\}, \{%r\d+),(%r\d+),(%r\d+)", r"\1,\3,\2", "hidden values"),
    "unmasked-sum": (PREFILL, r"@%p\d+ (atom|red)\.global", r"\1.global", "in the output"),
    "overrun": (PREFILL, r"(cp\.async\.cg\S+ \[[^]]*\], \[ %rd\d+ \+ )0", r"\g<1>16", "out of bounds"),
    "no-wait": (DECODE, f"{WAIT} {RELEASE}", "", "reads block_count_ptr while the kernel before it may still run"),
    "early-release": (DECODE, f"({WAIT}) ({RELEASE})", r"\2 \1", "lets the next kernel start"),
    "stray-prefetch": (DECODE, r"(prefetch\.global\.L2 \[%rd\d+)", r"\1+1048576", "out of bounds"),
}


@pytest.mark.parametrize(("layer", "pattern", "replacement", "words"), FAULTS.values(), ids=FAULTS)
def test_it_is_noticed(driver, layer, pattern, replacement, words):
    def edit(ptx):
        return re.sub(pattern, replacement, re.sub(r"//.*|\t\.loc.*", "", ptx)) if "wgmma" in ptx else ptx

    driver.edit = edit
    with pytest.raises((Fault, MismatchError), match=words):
        layer.check()
