"""Work for a process without TRITON_INTERPRET."""

import torch

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.config import MoEConfig, Tile, config_for
from vllm_kimi_plugin.kernels.launch.offline import compile_launch, linear_launches, moe_launches, specialize
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.batched import batched_config
from vllm_kimi_plugin.kernels.shapes import STEP
from vllm_kimi_plugin.tools.analysis.released import batched_launches
from vllm_kimi_plugin.tools.bench.workloads import LINEAR_WORKLOADS, MOE_WORKLOADS
from vllm_kimi_plugin.tuning.defaults import default_schedule

_GEMMS = "_gate_up_kernel", "_down_kernel", "_linear_kernel"


def _launches(gpu, layout, workload, tokens, dtype=torch.bfloat16):
    shape, matrix = MOE_WORKLOADS[workload], LINEAR_WORKLOADS["k2-mlp-down-tp8"]
    config = config_for(default_schedule(gpu, layout, dtype, shape), tokens)
    tile = config_for(default_schedule(gpu, layout, dtype, matrix), tokens)
    return moe_launches(shape, layout, config, tokens, dtype) + linear_launches(matrix, layout, tile, tokens, dtype)


def compile_variants(gpu_name):
    """For each kernel: its name, layout, shared memory, and whether it uses the byte permute of ours.

    A GEMM takes seconds, so each is compiled in the first variant that launches it, and each variant gets one at least.
    """
    gpu, results = NAMED_GPUS[gpu_name], []
    for number_format, backend, portable, workload, tokens, dtype in [
        ("int4", "w4a8", True, "v4-ep8", 1, torch.bfloat16),
        ("mxfp4", "w4a16", False, "v4-tp8", 16, torch.float32),
        ("nvfp4", "w4a16", False, "k2-tp8", 1024, torch.bfloat16),
        ("mxfp4", "w4a8", True, "k3-tp8", 512, torch.bfloat16),
        ("nvfp4", "w4a8", False, "k2-tp8", 1, torch.float16),
        ("int4", "w4a16", False, "k3-tp8", 1, torch.float16),
    ]:
        layout = Layout(FORMATS[number_format], backend, gpu.arch, portable)
        shape = MOE_WORKLOADS[workload]
        config = batched_config(default_schedule(gpu, layout, dtype, shape), 16)
        # machine_code/test_batched.py compiles the GEMMs that follow it.
        compacting = batched_launches(shape, layout, config, 16, 256, dtype)[0]
        launches = [*_launches(gpu, layout, workload, tokens, dtype), compacting]
        if workload == "v4-tp8":  # Only Hopper's defaults have the wide down GEMM, but any profile may.
            wide = MoEConfig(Tile(16, 64, 4, 2), Tile(16, 64, 4, 2, unroll=shape.down.padded[1] // STEP, repeat=2))
            launches += moe_launches(shape, layout, wide, tokens, dtype)
        gemms = [one for one in launches if one.kernel.__name__.endswith(_GEMMS)]
        done = {name for name, *_ in results}
        new = {one.kernel.__name__: one for one in gemms if one.kernel.__name__ not in done}.values()
        for launch in [*(one for one in launches if not one.kernel.__name__.endswith(_GEMMS)), *(new or gemms[:1])]:
            compiled = compile_launch(launch, gpu.arch)
            permutes = any(name in compiled.asm["ttir"] for name in ("prmt.b32", "llvm.amdgcn.perm"))
            results.append((launch.kernel.__name__, str(layout), compiled.metadata.shared, permutes))
    return results


def specializations(gpu_name, token_counts):
    """What Triton would compile for each list of token counts."""
    gpu = NAMED_GPUS[gpu_name]
    layout = Layout(FORMATS["nvfp4"], "w4a8", gpu.arch)

    def key(launch):
        source, options = specialize(launch, gpu.arch)
        return source.hash(), repr(options)

    return [{key(one) for n in counts for one in _launches(gpu, layout, "v4-ep8", n)} for counts in token_counts]
