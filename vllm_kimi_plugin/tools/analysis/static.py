"""Count the instructions of the shipped kernel configs. Needs no GPU."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple

import torch
from triton.compiler import CompiledKernel

from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES, usual_gpu
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, Tile
from vllm_kimi_plugin.kernels.hopper.assembly import hazard_count
from vllm_kimi_plugin.kernels.launch.offline import compile_launch, linear_launches, moe_launches
from vllm_kimi_plugin.kernels.launch.steps import Launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.schedule import launch_choice
from vllm_kimi_plugin.kernels.shapes import STEP, LinearShape, MoEShape, Shape
from vllm_kimi_plugin.settings import Backend
from vllm_kimi_plugin.tools.analysis.disassembly import Disassembly, disassemble_loops
from vllm_kimi_plugin.tools.analysis.layer_report import LayerReport, report_layer, two_byte_operand_loads
from vllm_kimi_plugin.tools.analysis.load_queue import replay
from vllm_kimi_plugin.tools.analysis.padding import tiles_per_expert
from vllm_kimi_plugin.tools.bench.workloads import EVERY_LAYER
from vllm_kimi_plugin.tools.children import in_workers
from vllm_kimi_plugin.tools.progress import progress
from vllm_kimi_plugin.tuning.defaults import SIMDS, default_schedule

_FLOAT_MULTIPLY = re.compile(r"FMUL|v_(pk_)?mul_f32")
_FMA_PIPE = re.compile(r"IMAD|FMUL|FFMA|FADD|H(FMA|MUL|ADD)2")
"""Every other vector instruction counts for the integer pipe."""
_BARRIER = re.compile(r"BAR\.|s_barrier")
_ATOMIC = re.compile(r"RED|ATOMG|(global|buffer)_atomic")
_DIVISION = re.compile(r"FCHK|v_div_fmas")
_COPY = re.compile(r"LDGSTS\S*\.128 ")
_VECTOR_LOAD = re.compile(r"(global|buffer)_load")
_WEIGHTS_IN_LDS = re.compile(r"local_load .*opIdx = 1")
_INT4_TABLE_MULTIPLIES = 4 / 32
"""For each weight, at most. They look like those that rescale the accumulator."""
_SIMD_REGISTERS, _MOST_WAVES = 512, 8
_SM_REGISTERS, _SM_THREADS, _SM_SHARED_BYTES, _RESERVED_SHARED_BYTES = 2**16, 2048, 228 * 1024, 1024


class Gemm(NamedTuple):
    """One GEMM kernel as a workload launches it."""

    layout: str
    kernel: str
    workload: str
    tokens: int
    config: MoEConfig | Tile
    adaptive: bool = False
    """`layout` is that of one of its readers."""

    @property
    def tile(self) -> Tile:
        return self.config if isinstance(self.config, Tile) else getattr(self.config, self.kernel)

    @property
    def shape(self) -> Shape:
        return EVERY_LAYER[self.workload]

    @property
    def columns_per_program(self) -> int:
        matrix: LinearShape = self.shape if isinstance(self.shape, LinearShape) else getattr(self.shape, self.kernel)
        return matrix.inputs // self.tile.split_k

    @property
    def unsorted(self) -> bool:
        return isinstance(self.config, MoEConfig) and self.config.unsorted

    @property
    def keeps_weights(self) -> bool:
        """Its loop is over rows."""
        columns = self.columns_per_program * self.tile.split_k
        return self.kernel == "down" and not self.unsorted and self.tile.holds(columns)

    @property
    def fused_sum(self) -> bool:
        return self.kernel == "down" and isinstance(self.config, MoEConfig) and self.config.fused_sum

    def layer_launches(self) -> list[Launch]:
        launches: Any = linear_launches if isinstance(self.config, Tile) else moe_launches
        return list(launches(self.shape, Layout.parse(self.layout), self.config, self.tokens))

    def launch(self) -> Launch:
        return next(one for one in self.layer_launches() if one.kernel.__name__.endswith(f"_{self.kernel}_kernel"))


@dataclass(frozen=True)
class KernelReport:
    arch: str
    format: str
    backend: str
    kernel: str
    model: str
    tokens: int
    """The smallest bucket that uses this config."""
    tile: dict[str, Any]
    fused_sum: bool
    mma: str
    counted: str
    """Either "loop", or "kernel" where there is no loop."""
    alu_per_weight: float
    rescale_per_weight: float
    """Float32 multiplies of the accumulator, which `alu_per_weight` leaves out."""
    spills: int
    registers: int
    shared_memory_bytes: int
    weights_in_registers: bool | None
    wgmma_serialized: bool | None
    """Each matrix instruction is awaited before the next begins."""
    wgmma_hazards: int | None = None
    """Instructions that overwrite a register which a wgmma may still read. These two are None on AMD."""
    function: str = ""
    barriers: int = 0
    """In the counted code."""
    atomics: int = 0
    """Instructions, in the whole kernel."""
    waves_per_simd: int | None = None
    """As registers and LDS allow. This and the rest are None on NVIDIA, and the last three without a loop over K."""
    weights_streamed: bool | None = None
    """They are loaded non-temporally."""
    drains: int | None = None
    """Each `s_waitcnt vmcnt(0)` in the loop."""
    streamed_bytes_in_flight: int | None = None
    """The fewest that a wave has, after any wait."""
    load_lead_steps: float | None = None
    """The least time from a load to its wait, in steps of 128 columns."""
    two_byte_operand_loads: int | None = None
    layer: LayerReport | None = None
    """These two are of `model`'s whole layer, and None for a dense one."""
    reader: str = ""
    """Either "exact" or "fp8"."""
    integer_per_weight: float | None = None
    """The part of `alu_per_weight` that takes Hopper's integer pipe, which has half the rate. None on AMD."""
    divisions: int = 0
    """IEEE divisions, in the whole kernel."""
    programs_per_sm: int | None = None
    """As registers and shared memory allow. This and the next three are None on AMD."""
    weights_prefetched: bool | None = None
    """The counted code loads them by asynchronous copies, a turn ahead or more."""
    dependent_launch: bool | None = None
    """It is launched while the kernel before it runs, and waits for that one."""
    loads_before_wait: int | None = None
    """Instructions that ask for its weights before that wait."""
    loads_before_first_wait: int | None = None
    first_loads: int | None = None
    """On AMD: the vector loads before the first wait for one, and those before the first matrix instruction."""


def _all_gemms(layout: Layout) -> Iterator[Gemm]:
    for repeatable in (False, True):
        for name, shape in EVERY_LAYER.items():
            schedule = default_schedule(usual_gpu(layout.arch), layout, torch.bfloat16, shape, repeatable)
            switch = schedule[2] if layout.is_adaptive else None
            for tokens in sorted({*TOKEN_BUCKETS, switch or 1}):
                reader, config = launch_choice(layout, schedule, tokens)
                for kernel in ("gate_up", "down") if isinstance(shape, MoEShape) else ("linear",):
                    yield Gemm(str(reader), kernel, name, tokens, config, layout.is_adaptive)


def shipped_gemms(layouts: Iterable[Layout], every_shape: bool = False) -> list[Gemm]:
    """Each tile where its K is shortest, so that overhead counts most; with `every_shape`, at every shape and split."""
    distinct: dict[object, Gemm] = {}
    for layout in layouts:
        for gemm in sorted(_all_gemms(layout), key=lambda gemm: gemm.columns_per_program):
            tile = gemm.tile._replace(repeat=min(gemm.tile.repeat, 2))  # `wide_down` takes the count at run time.
            variant = (gemm.workload, tile) if every_shape else tile._replace(split_k=tile.split_k > 1)
            distinct.setdefault((layout, gemm.layout, gemm.kernel, gemm.fused_sum, gemm.unsorted, variant), gemm)
    return list(distinct.values())


def _weights_per_lane(code: Disassembly, layout: Layout, height: float) -> float:
    """How many weights each lane multiplies in the counted code, from the shapes of its matrix instructions."""
    return code.multiply_adds / height / (128 if "GMMA" in code.mma[0] else layout.arch.warp_size)


def _alu_counts(code: Disassembly, layout: Layout) -> tuple[int, int, int]:
    """Vector ALU instructions other than rescaling, those that rescale, and those of Hopper's integer pipe."""
    # The exact reader multiplies the weights too, and that is unpacking.
    rescales = sum(bool(_FLOAT_MULTIPLY.match(line)) for line in code.vector_alu) if layout.is_fp8 else 0
    return len(code.vector_alu) - rescales, rescales, sum(not _FMA_PIPE.match(line) for line in code.vector_alu)


def _per_weight(gemm: Gemm, code: Disassembly, layout: Layout, height: float) -> list[float]:
    counts: Iterable[float] = _alu_counts(code, layout)
    if gemm.keeps_weights:
        # What lies outside the loop is shared by an expert's tiles.
        assert isinstance(gemm.shape, MoEShape)
        tiles = tiles_per_expert(gemm.shape, gemm.tile, gemm.tokens)
        whole = _alu_counts(replace(code, loop=list(code.whole)), layout)
        counts = (inside + (total - inside) / tiles for inside, total in zip(counts, whole, strict=True))
    alu, rescales, integers = (count / _weights_per_lane(code, layout, height) for count in counts)
    unpacking = min(rescales, _INT4_TABLE_MULTIPLIES) if layout.format.is_integer else 0
    return [round(count, 3) for count in (alu + unpacking, rescales - unpacking, integers)]


def _before(pattern: str, lines: Iterable[str]) -> list[str]:
    return list(takewhile(lambda line: not re.search(pattern, line), lines))


def _hopper_facts(gemm: Gemm, compiled: CompiledKernel, loops: list[Disassembly]) -> dict[str, Any]:
    code, threads = loops[0], 32 * gemm.tile.num_warps
    by_registers = _SM_REGISTERS // (threads * -(-code.registers // 8) * 8)
    by_memory = _SM_SHARED_BYTES // (compiled.metadata.shared + _RESERVED_SHARED_BYTES)
    early = _before("ACQBULK", code.whole)  # That is `griddepcontrol.wait`.
    copied_bytes = 16 * sum(bool(_COPY.match(line)) for line in code.loop)
    weight_bytes = _weights_per_lane(code, Layout.parse(gemm.layout), gemm.tile.block_m) / 2
    return {
        "programs_per_sm": min(by_registers, by_memory, _SM_THREADS // threads),
        "weights_prefetched": not gemm.keeps_weights and copied_bytes >= weight_bytes,
        "dependent_launch": compiled.metadata.launch_pdl and len(early) < len(code.whole),
        "loads_before_wait": sum(line.startswith("CCTL.E.PF2") for line in early),
        "weights_in_registers": all(re.match(r"\S+ R\d+, R\d+, gdesc", line) for code in loops for line in code.mma),
        "wgmma_serialized": any(code.loop.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") >= len(code.mma) for code in loops),
        "wgmma_hazards": hazard_count(compiled),
    }


def _amd_facts(gemm: Gemm, compiled: CompiledKernel, loops: dict[float, Disassembly]) -> dict[str, Any]:
    layout, tile = Layout.parse(gemm.layout), gemm.tile
    tallest = loops[max(loops)]
    programs = layout.arch.shared_memory_bytes // max(compiled.metadata.shared, 1)
    by_registers = _SIMD_REGISTERS // (-(-tallest.registers // 8) * 8)
    facts: dict[str, Any] = {
        "waves_per_simd": min(_MOST_WAVES, by_registers, programs * tile.num_warps // SIMDS),
        "weights_in_registers": not re.search(_WEIGHTS_IN_LDS, compiled.asm["ttgir"]),
        "wgmma_serialized": None,
        "loads_before_first_wait": sum(bool(_VECTOR_LOAD.match(line)) for line in _before("vmcnt", tallest.whole)),
        "first_loads": sum(bool(_VECTOR_LOAD.match(line)) for line in _before("v_mfma", tallest.whole)),
    }
    queues = {height: replay(code.loop) for height, code in loops.items()}
    if tallest.has_loop and not gemm.keeps_weights:
        steps = _weights_per_lane(tallest, layout, tile.block_m) * 64 * tile.num_warps / (tile.block_n * STEP)
        facts |= {
            "drains": max(queue.drains for queue in queues.values()),
            "streamed_bytes_in_flight": min(queue.streamed_in_flight for queue in queues.values()),
            "load_lead_steps": round(min(queues[h].lead * steps / len(code.mma) for h, code in loops.items()), 2),
        }
    whole = replace(tallest, loop=list(tallest.whole))
    weight_bytes = 32 * _weights_per_lane(whole, layout, fmean(tile.block_m >> i for i in range(tile.heights)))
    return facts | {"weights_streamed": replay(whole.loop).streamed_bytes >= weight_bytes}


def _by_height(tile: Tile, loops: list[Disassembly]) -> dict[float, Disassembly]:
    """If a short K has left a height without a loop, the whole kernel counts, at their mean."""
    heights = [tile.block_m >> i for i in range(tile.heights)]
    if len(loops) == len(heights):
        return dict(zip(heights, loops, strict=True))
    return {fmean(heights): replace(loops[0], loop=list(loops[0].whole), has_loop=False)}


def inspect_gemm(gemm: Gemm) -> KernelReport:
    """Where a tile has several heights, each figure is the worst of their loops."""
    layout, tile = Layout.parse(gemm.layout), gemm.tile
    compiled = compile_launch(gemm.launch(), layout.arch)
    loops = _by_height(tile, disassemble_loops(compiled, layout.arch))
    code = loops[max(loops)]
    alu, rescales, integers = map(
        max, zip(*(_per_weight(gemm, one, layout, height) for height, one in loops.items()), strict=True)
    )
    is_amd = layout.arch.is_amd
    facts = _amd_facts(gemm, compiled, loops) if is_amd else _hopper_facts(gemm, compiled, [*loops.values()])
    if isinstance(gemm.shape, MoEShape):
        facts["layer"] = report_layer(layout, gemm.shape)
        facts["two_byte_operand_loads"] = two_byte_operand_loads(layout, gemm.shape)
    return KernelReport(
        arch=layout.arch.name,
        format=layout.format.name,
        backend=Backend.ADAPTIVE if gemm.adaptive else layout.backend,
        reader="fp8" if layout.is_fp8 else "exact",
        integer_per_weight=None if layout.arch.is_amd else integers,
        kernel=gemm.kernel,
        model=gemm.workload,
        tokens=gemm.tokens,
        tile=tile._asdict(),
        fused_sum=gemm.fused_sum,
        mma=code.mma[0].split()[0],
        counted="loop" if code.has_loop else "kernel",
        alu_per_weight=alu,
        rescale_per_weight=rescales,
        spills=code.spills,
        registers=code.registers,
        shared_memory_bytes=compiled.metadata.shared,
        function=compiled.name,
        barriers=sum(bool(_BARRIER.match(line)) for line in code.loop),
        atomics=sum(bool(_ATOMIC.match(line)) for line in code.whole),
        divisions=sum(bool(_DIVISION.match(line)) for line in code.whole),
        **facts,
    )


def inspect_shipped(cases: Iterable[tuple[str, str, str]], every_shape: bool, jobs: int) -> Iterable[KernelReport]:
    """Report on the shipped GEMMs of each architecture, backend and format, compiled in that many processes."""
    layouts = [Layout(KERNEL_FORMATS[name], backend, ARCHITECTURES[arch]) for arch, backend, name in cases]
    gemms = [(gemm,) for gemm in shipped_gemms(layouts, every_shape)]
    return progress(in_workers(jobs, inspect_gemm, gemms), "Compiling", len(gemms))
