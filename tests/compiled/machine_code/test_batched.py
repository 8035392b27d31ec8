"""The batched format at real sizes, compiled: its own kernel, and the GEMMs that the standard format does not have."""

from dataclasses import asdict

import pytest
import torch

from tests.helpers.forks import in_compiling_process
from tests.helpers.kernels.targets import assert_targets, each_arch
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.hardware import ARCHITECTURES, NAMED_GPUS
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, config_for
from vllm_kimi_plugin.kernels.launch.offline import compile_launch, moe_launches, specialize
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.moe.batched import batched_config, expert_chunks
from vllm_kimi_plugin.kernels.pack import PackedWeight
from vllm_kimi_plugin.tools.analysis.disassembly import disassemble
from vllm_kimi_plugin.tools.analysis.released import batched_launches
from vllm_kimi_plugin.tools.analysis.static import Gemm, inspect_gemm
from vllm_kimi_plugin.tools.bench.workloads import MOE_WORKLOADS, formats_of
from vllm_kimi_plugin.tuning.defaults import default_schedule

# vLLM's default of 256 tokens from each of 8 ranks.
CAPACITY = 2048


def new_gemms(arch, workloads, backend):
    """Those that differ from the standard format's."""
    gpu, found, own, most = next(gpu for gpu in NAMED_GPUS.values() if gpu.arch.name == arch), {}, {}, 0

    def code(launch):
        source, options = specialize(launch, gpu.arch)
        return source.hash(), repr(options)

    for workload in workloads:
        shape, layout = MOE_WORKLOADS[workload], Layout(FORMATS[formats_of(workload)[0]], backend, gpu.arch)
        schedule = default_schedule(gpu, layout, torch.bfloat16, shape)
        for tokens in TOKEN_BUCKETS[3 : CAPACITY.bit_length()]:
            config = batched_config(schedule, tokens)
            compacting, *rest = batched_launches(shape, layout, config, tokens, CAPACITY)
            most = max(most, 1 + len(rest))
            standard = set(map(code, moe_launches(shape, layout, config, tokens)))
            # So `bench --static` reports on the very code that the batched format runs, but for these.
            own |= {code(one): one for one in (compacting, *rest) if code(one) not in standard}
            if config != config_for(schedule, tokens):
                found.setdefault(code(rest[-1]), Gemm(str(layout), "down", workload, tokens, config))
    # In the standard format, Hopper's exact gate/up gathers its inputs itself.
    gathers = {"_gate_up_kernel"} if (arch, backend) == ("sm90", "w4a16") else set()
    assert {launch.kernel.__name__ for launch in own.values()} == {"_compact_kernel", *gathers}
    for launch in own.values():
        compiled = compile_launch(launch, gpu.arch)
        assert disassemble(compiled, gpu.arch).spills == 0
        assert compiled.metadata.shared <= gpu.arch.shared_memory_bytes
    assert most == 4 - len(gathers)
    return list(found.values())


def reports(*case):
    return [asdict(inspect_gemm(gemm)) for gemm in new_gemms(*case)]


def count_new_gemms():
    return [len(new_gemms(arch, ["k2-ep8"], "w4a8")) for arch in ARCHITECTURES]


def test_four_launches_and_no_spill():
    assert all(in_compiling_process(count_new_gemms))


@pytest.mark.slow
@each_arch
@pytest.mark.parametrize("backend", ["w4a8", "w4a16"])
def test_machine_code(arch, backend):
    kernels = reports(arch, ["k2-ep8", "k3-ep8", "v4-ep8"], backend)
    assert kernels or backend == "w4a16"
    for kernel in kernels:
        assert_targets(kernel)


@pytest.mark.parametrize(("tokens_per_rank", "groups"), [(256, 1), (512, 2), (8192, 24)])
def test_no_buffer_is_beyond_32_bit_offsets(tokens_per_rank, groups):
    shape, layout = MOE_WORKLOADS["k2-ep8"], Layout(FORMATS["int4"], "w4a8", ARCHITECTURES["gfx942"])
    x = torch.empty(shape.local_experts, 8 * tokens_per_rank, shape.hidden, dtype=torch.bfloat16, device="meta")
    w2 = PackedWeight.empty(layout, shape.local_experts, *shape.down, x.dtype, "meta")
    chunks = expert_chunks(x, w2)
    assert (len(chunks), sum(len(x[chunk]) for chunk in chunks)) == (groups, len(x))
    assert max(x[chunk].nbytes for chunk in chunks) < 2**31
    with pytest.raises(ValueError, match="lower --max-num-batched-tokens"):
        expert_chunks(x.new_empty(1, 2**18, shape.hidden), w2)
