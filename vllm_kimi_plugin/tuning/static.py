"""Count the instructions of the shipped kernel configs. Needs no GPU."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.assembly import hazard_count
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, MoEConfig, Tile
from vllm_kimi_plugin.kernels.launch import Launch
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.offline import compile_launch, linear_launches, moe_launches
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.tuning.defaults import default_schedule
from vllm_kimi_plugin.tuning.disassembly import Disassembly, disassemble
from vllm_kimi_plugin.tuning.workloads import LINEAR_WORKLOADS, MOE_WORKLOADS, WORKLOADS

_FLOAT_MULTIPLY = re.compile(r"FMUL|v_(pk_)?mul_f32")


class Gemm(NamedTuple):
    """One GEMM kernel as a workload launches it."""

    layout: str
    kernel: str
    workload: str
    tokens: int
    config: MoEConfig | Tile

    @property
    def tile(self) -> Tile:
        return self.config if isinstance(self.config, Tile) else getattr(self.config, self.kernel)

    @property
    def columns_per_program(self) -> int:
        shape = WORKLOADS[self.workload]
        matrix: LinearShape = shape if isinstance(shape, LinearShape) else getattr(shape, self.kernel)
        return matrix.inputs // self.tile.split_k

    @property
    def fused_sum(self) -> bool:
        return self.kernel == "down" and isinstance(self.config, MoEConfig) and self.config.fused_sum

    def launch(self) -> Launch:
        layout = Layout.parse(self.layout)
        if isinstance(self.config, Tile):
            launches = linear_launches(LINEAR_WORKLOADS[self.workload], layout, self.config, self.tokens)
        else:
            launches = moe_launches(MOE_WORKLOADS[self.workload], layout, self.config, self.tokens)
        return next(launch for launch in launches if launch.kernel.__name__ == f"_{self.kernel}_kernel")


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
    """Instructions that overwrite a register which a wgmma may still read. The last three are None on AMD."""


def _all_gemms(layout: Layout) -> Iterator[Gemm]:
    gpu = next(gpu for gpu in NAMED_GPUS.values() if gpu.arch == layout.arch)
    for repeatable in (False, True):
        for name, shape in WORKLOADS.items():
            configs = default_schedule(gpu, layout, torch.bfloat16, shape, repeatable)
            for tokens, config in zip(TOKEN_BUCKETS, configs, strict=True):
                for kernel in ("gate_up", "down") if name in MOE_WORKLOADS else ("linear",):
                    yield Gemm(str(layout), kernel, name, tokens, config)


def shipped_gemms(layouts: Iterable[Layout], every_shape: bool = False) -> list[Gemm]:
    """Each tile where its K is shortest, so that overhead counts most; with `every_shape`, at every shape and split."""
    distinct: dict[object, Gemm] = {}
    for layout in layouts:
        for gemm in sorted(_all_gemms(layout), key=lambda gemm: gemm.columns_per_program):
            variant = (gemm.workload, gemm.tile) if every_shape else gemm.tile._replace(split_k=gemm.tile.split_k > 1)
            distinct.setdefault((gemm.layout, gemm.kernel, gemm.fused_sum, variant), gemm)
    return list(distinct.values())


def _weights_per_lane(code: Disassembly, layout: Layout, tile: Tile) -> float:
    """How many weights each lane unpacks in the counted code, from the shapes of its matrix instructions."""
    lanes = 128 if "GMMA" in code.mma[0] else layout.arch.warp_size
    shapes = (re.findall(r"(\d+)x(\d+)x(\d+)", line)[0] for line in code.mma)
    return sum(int(m) * int(n) * int(k) for m, n, k in shapes) / tile.block_m / lanes


def inspect_gemm(gemm: Gemm) -> KernelReport:
    layout = Layout.parse(gemm.layout)
    compiled = compile_launch(gemm.launch(), layout.arch)
    code = disassemble(compiled, layout.arch)
    weights = _weights_per_lane(code, layout, gemm.tile)
    # w4a16 multiplies the weights too, and that is unpacking.
    rescales = sum(bool(_FLOAT_MULTIPLY.match(line)) for line in code.vector_alu) if layout.is_fp8 else 0
    in_registers = serialized = hazards = None
    if not layout.arch.is_amd:
        in_registers = all(re.match(r"\S+ R\d+, R\d+, gdesc", line) for line in code.mma)
        serialized = sum(line == "WARPGROUP.DEPBAR.LE gsb0, 0x0" for line in code.loop) >= len(code.mma)
        hazards = hazard_count(compiled)
    return KernelReport(
        arch=layout.arch.name,
        format=layout.format.name,
        backend=layout.backend,
        kernel=gemm.kernel,
        model=gemm.workload,
        tokens=gemm.tokens,
        tile=gemm.tile._asdict(),
        fused_sum=gemm.fused_sum,
        mma=code.mma[0].split()[0],
        counted="loop" if code.has_loop else "kernel",
        alu_per_weight=round((len(code.vector_alu) - rescales) / weights, 3),
        rescale_per_weight=round(rescales / weights, 3),
        spills=code.spills,
        registers=code.registers,
        shared_memory_bytes=compiled.metadata.shared,
        weights_in_registers=in_registers,
        wgmma_serialized=serialized,
        wgmma_hazards=hazards,
    )
