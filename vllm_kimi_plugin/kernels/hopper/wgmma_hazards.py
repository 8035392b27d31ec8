"""Find writes to registers that an unfinished `wgmma` still reads.

A wgmma reads its weights from four registers while later instructions run. ptxas 12.8 to 13.0
can reuse them too early (https://github.com/triton-lang/triton/issues/9433):

    QGMMA R24, R92, ..., gsb0       reads R92 to R95, and closes a group
    WARPGROUP.DEPBAR.LE gsb0, 0x1   the newest group may still run
    IMAD R92, ...                   a hazard
"""

import re

from vllm_kimi_plugin.kernels.hopper.sass import Instruction, UnreadableCodeError, successors

_WGMMA = re.compile(r"\wGMMA\.64x(?P<columns>\d+)x\S+ R(?P<total>\d+), (?:R(?P<weights>\d+)\S*, )?gdesc")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\w+)$")
# The result is the first operand, or follows one predicate. FCHK's operands only look so.
_RESULT = re.compile(r"(?!FCHK)\S+ (?:P\w+, )?R(\d+)\b")

# Operands of 64 and 128 bits are aligned, so each lies within one quad of four registers.
_QUAD = 4
_OPEN = -1

_Reads = dict[int, int]
"""The quads being read, each with the number of groups closed since its own, or `_OPEN`."""


def _after(instruction: Instruction, reads: _Reads) -> _Reads:
    """A guarded instruction may or may not run, so it starts a read but ends none."""
    text, guarded = instruction
    if wgmma := _WGMMA.match(text):
        closes = text.endswith("gsb0")
        if closes and not guarded:
            reads = {quad: age + 1 for quad, age in reads.items()}
        if wgmma["weights"]:
            quad = int(wgmma["weights"]) // _QUAD
            reads = {**reads, quad: min(reads.get(quad, 0), 0 if closes else _OPEN)}
    elif (wait := _WAIT.match(text)) and not guarded:
        reads = {quad: age for quad, age in reads.items() if age < int(wait[1], 16)}
    return reads


def _written_quads(text: str) -> range:
    if wgmma := _WGMMA.match(text):
        first, count = int(wgmma["total"]), int(wgmma["columns"]) // 2
    elif result := _RESULT.match(text):
        first, count = int(result[1]), 1
    else:
        return range(0)
    return range(first // _QUAD, (first + count - 1) // _QUAD + 1)


def _require_known_wgmmas(code: list[Instruction]) -> None:
    wgmmas = [text for text, _ in code if "GMMA" in text.split()[0]]
    if not wgmmas:
        raise UnreadableCodeError("no wgmma was found in the listing")
    for text in wgmmas:
        wgmma = _WGMMA.match(text)
        if not wgmma or int(wgmma["weights"] or 0) % _QUAD:
            raise UnreadableCodeError(f"cannot tell what `{text}` reads")


def find_hazards(code: list[Instruction]) -> list[int]:
    """Return the indices of the instructions that are a hazard on any path through a kernel that has wgmmas."""
    _require_known_wgmmas(code)
    edges = successors(code)
    before: dict[int, _Reads] = {0: {}}
    waiting = {0}
    while waiting:
        index = min(waiting)
        waiting.remove(index)
        reads = _after(code[index], before[index])
        for target in edges[index]:
            # Where paths meet, the younger read counts: a wait ends it last.
            known = before.get(target, {})
            younger = {quad: age for quad, age in reads.items() if quad not in known or age < known[quad]}
            if younger or target not in before:
                before[target] = known | younger
                waiting.add(target)
    return sorted(index for index, reads in before.items() if reads.keys() & _written_quads(code[index].text))
