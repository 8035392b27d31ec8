"""Those of vLLM's kernels that `auto` never chooses, which only `bench` times."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor
from vllm.model_executor.layers import fused_moe
from vllm.platforms import current_platform

from vllm_kimi_plugin.formats import INT4, NVFP4
from vllm_kimi_plugin.integration.measure import stock_peers
from vllm_kimi_plugin.kernels.shapes import MoEShape
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel
from vllm_kimi_plugin.tuning.timing.problem import Batch, Problem
from vllm_kimi_plugin.tuning.timing.race import Contender, Run

_OTHER_KERNELS = (
    VllmKernel.MARLIN,
    VllmKernel.TRITON,
    VllmKernel.CUTLASS,
    VllmKernel.FLASHINFER_CUTLASS,
    VllmKernel.AITER,
    VllmKernel.EMULATION,
)
"""vLLM refuses those that do not suit the GPU or the format."""


def _tuned_triton_tiles(problem: Problem) -> dict[int, dict[str, int]]:
    """By token count, vLLM's tiles for its INT4 Triton kernel on an MI355X. It has none for gfx942."""
    shape = problem.shape
    if problem.format != INT4 or not isinstance(shape, MoEShape):
        return {}
    name = f"E={shape.local_experts},N={shape.intermediate},device_name=AMD_Instinct_MI355X,dtype=int4_w4a16.json"
    path = Path(fused_moe.__file__).with_name("configs") / name
    table = json.loads(path.read_bytes()) if path.exists() else {}
    return {int(tokens): tile for tokens, tile in table.items() if tokens.isdigit()}


def _with_tiles(load: Callable[[], Run], tiles: Mapping[int, dict[str, int]]) -> Run:
    run = load()

    def run_tuned(batch: Batch) -> Tensor:
        nearest = min(tiles, key=lambda tokens: abs(tokens - len(batch.x)))
        override = fused_moe.override_config(dict(tiles[nearest]))
        override.__enter__()
        try:
            return run(batch)
        finally:  # If it saw an error, vLLM's context would leave the tile in place for the other contenders.
            override.__exit__(None, None, None)

    return run_tuned


def every_peer(problem: Problem) -> list[Contender]:
    """Return all of vLLM's kernels that may suit the problem, with its own choice first."""
    # Asked for a dense kernel that the format lacks, vLLM would run its default without a word.
    has_marlin = problem.format == NVFP4 and current_platform.is_cuda()
    others = _OTHER_KERNELS if isinstance(problem.shape, MoEShape) else [VllmKernel.MARLIN] * has_marlin
    peers = stock_peers.stock_peers(problem, others)
    if current_platform.is_rocm() and (tiles := _tuned_triton_tiles(problem)):
        plain = [peer for peer in peers if peer.name == VllmKernel.TRITON]
        peers += [
            Contender("triton-tuned", partial(_with_tiles, one.load, tiles), free_scratch=one.free_scratch)
            for one in plain
        ]
    return peers
