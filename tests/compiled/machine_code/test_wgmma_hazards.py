"""The checker, on small listings. `test_assembly.py` gives it real ones."""

import pytest

from vllm_kimi_plugin.kernels.hopper.sass import UnreadableCodeError, parse
from vllm_kimi_plugin.kernels.hopper.wgmma_hazards import find_hazards

OPEN = "QGMMA.64x16x32.F32.E4M3.E4M3 R24, R92, gdesc[UR4], R24"
MMA = f"{OPEN}, gsb0"
OTHER_MMA = "HGMMA.64x16x16.F32.BF16 R24, R96, gdesc[UR4], R24, gsb0"
WAIT_0, WAIT_1 = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE = "IMAD R93, R1, R2, RZ"


def hazards(*lines):
    return find_hazards(parse("".join(f"  /*{16 * index:04x}*/  {line} ;\n" for index, line in enumerate(lines))))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        pytest.param([MMA, WAIT_0, WRITE], [], id="awaited"),
        pytest.param([MMA, WAIT_1, WRITE], [2], id="newest-group"),
        pytest.param([MMA, OTHER_MMA, WAIT_1, WRITE, "MOV R96, R1"], [4], id="older-group"),
        pytest.param([OPEN, WAIT_0, WRITE], [2], id="group-not-closed"),
        pytest.param([OPEN, OTHER_MMA, WAIT_1, WRITE, WAIT_0, WRITE], [3], id="closed-by-another"),
        pytest.param([WRITE, MMA, WAIT_1, "@P0 BRA 0x0", WAIT_0], [0], id="next-turn"),
        pytest.param([MMA, "@P0 BRA 0x30", WAIT_0, WRITE], [3], id="branch-over-the-wait"),
        pytest.param([MMA, "BRA P1, 0x30", WRITE, WAIT_0], [2], id="branch-on-an-operand"),
        pytest.param([MMA, "BRA 0x30", WRITE, WAIT_0], [], id="branch-over-the-write"),
        pytest.param([MMA, "@P0 BRA 0x40", WAIT_0, "EXIT", WRITE, "BRA 0x20"], [4], id="out-of-line"),
        pytest.param([MMA, "@P0 BRA 0x30", OTHER_MMA, WAIT_1, WRITE], [4], id="paths-of-two-ages"),
        pytest.param([MMA, f"@P0 {WAIT_0}", WRITE], [2], id="guarded-wait"),
        pytest.param([MMA, f"@P0 {OTHER_MMA}", WAIT_1, WRITE], [3], id="guarded-group"),
        pytest.param([MMA, "CALL.REL.NOINC 0x40", WRITE, "EXIT", WRITE, "RET.REL.NODEC R2 0x0"], [2, 4], id="call"),
        pytest.param([MMA, "SHFL.BFLY PT, R95, R1, 0x1, 0x1f", "@!P1 LDS.128 R92, [R3]"], [1, 2], id="results"),
        pytest.param([MMA, "STS [R92], R93", "ISETP.GE.AND P0, PT, R92, R1, PT", "MOV R91, R92"], [], id="reads"),
        pytest.param([MMA, "QGMMA.64x128x32.F32.E4M3.E4M3 R32, R4, gdesc[UR4], R32"], [1], id="accumulator"),
        pytest.param(["HGMMA.64x16x16.F32 R24, gdesc[UR4], R24, gsb0", WRITE], [], id="from-shared-memory"),
    ],
)
def test_hazards(lines, expected):
    assert hazards(*lines) == expected


@pytest.mark.parametrize(
    "lines",
    [[], [WRITE], [MMA, "BRX R2 -0x20"], [MMA, "BRA 0x900"], ["QGMMA.NEW R24, R92"], [MMA.replace("R92", "R93")]],
    ids=["empty", "no-wgmma", "indirect-jump", "cut-short", "unknown-form", "unaligned"],
)
def test_code_that_is_not_understood_does_not_pass(lines):
    with pytest.raises(UnreadableCodeError):
        hazards(*lines)
