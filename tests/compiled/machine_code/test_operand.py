"""The operand kernel moves whole vectors. The GEMMs' tests cover what it computes."""

import itertools
import re

import pytest
import torch

from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.hardware import ARCHITECTURES
from vllm_kimi_plugin.kernels.gemm.operand import make_operand
from vllm_kimi_plugin.kernels.launch.offline import compile_launch
from vllm_kimi_plugin.kernels.launch.steps import record_launches
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.tools.analysis.disassembly import disassemble

ACCESS = re.compile(r"\b(?:LDG|STG)\S*|\b(?:global|buffer|flat)_(?:load|store)\S*")
WIDE_LOAD = re.compile(r"LDG\S*\.128|_load_dwordx4")
WIDE_STORE = re.compile(r"STG\S*\.(64|128)|_store_dwordx[24]")
WORD_STORE = re.compile(r"STG\.E$|_store_dword$")


def global_accesses(arch_name, widths):
    arch, accesses = ARCHITECTURES[arch_name], {}
    # Formats differ only where the order of the columns does.
    layouts = [Layout(NVFP4, "w4a16", arch), Layout(NVFP4, "w4a8", arch), Layout(MXFP4, "w4a8", arch)]
    layouts.append(Layout(INT4, "w4a8", arch))
    for layout, width in itertools.product(layouts, widths):
        with record_launches() as launches:
            make_operand(torch.empty(64, width, dtype=torch.bfloat16, device="meta"), layout)
        code = disassemble(compile_launch(launches[0], arch), arch)
        accesses[str(layout), width] = ACCESS.findall("\n".join(code.loop))
    return accesses


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    "widths",
    [(384, 7168), pytest.param((256, 512, 768, 1024, 1536, 2048, 3072, 3584, 4096), marks=pytest.mark.slow)],
    ids=["two-widths", "other-widths"],
)
def test_no_narrow_load_or_store(arch, widths):
    for (layout, width), accesses in global_accesses(arch, widths).items():
        assert any(map(WIDE_LOAD.search, accesses)), (layout, width, accesses)
        assert any(map(WIDE_STORE.search, accesses)), (layout, width, accesses)
        # A row's float32 scale is stored by itself.
        others = [one for one in accesses if not WIDE_LOAD.search(one) and not WIDE_STORE.search(one)]
        assert all(map(WORD_STORE.search, others)), (layout, width, others)
        assert len(others) <= ("w4a8" in layout or arch != "sm90"), (layout, width, others)
