"""The load check, `bench` and `tune` on vLLM's vendor methods, with torch in place of their compiled ops.

Runs in the process of `on_stage`. The stand-ins ignore the repacked weights and compute from the checkpoint's, so
they show that an op is reached with the right tokens and routes, and nothing of the weights' layout.
"""

import gc
import io
import json
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch

from tests.helpers.fakes.clock import FakeClock
from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.rehearsal.configs import files_of, write
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import INT4, MXFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.moe.activation import activate_reference
from vllm_kimi_plugin.kernels.reference import Reference
from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape
from vllm_kimi_plugin.tools.bench import benchmark
from vllm_kimi_plugin.tools.bench import tile_search as search
from vllm_kimi_plugin.tuning.timing import clock, first_race, race
from vllm_kimi_plugin.tuning.timing.problem import Problem

LAYERS = {
    "k2-int4": (INT4, MoEShape(4, 2, 256, 256)),
    "k3-mxfp4": (MXFP4, MoEShape(4, 2, 256, 256, Activation(beta=4.0, linear_beta=25.0))),
    "v4-mxfp4": (MXFP4, MoEShape(4, 2, 256, 256, Activation(limit=10.0))),
}
_SIZES = {
    "hidden_size": 256, "routed_expert_hidden_size": 256, "moe_intermediate_size": 256,
    "n_routed_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "num_experts_per_token": 2,
}  # fmt: skip


def first(tensor, *_others, **_named):
    return tensor


@dataclass
class Ops:
    problem: Problem
    gain: float | None = 1
    """None makes them raise."""
    inputs: torch.Tensor = None
    calls: list = field(default_factory=list)
    """The type of each one's tokens."""

    def called(self, tokens):
        self.calls.append(tokens.dtype)
        if self.gain is None:
            raise RuntimeError("no kernel image")
        return self.gain

    def experts(self, x, weights, ids):
        gain, activation = self.called(x), self.problem.shape.activation
        return (gain * Reference().moe(x.float(), *self.problem.weights, weights, ids, None, activation)).to(x.dtype)

    def flydsl(self, *, hidden_states, topk_weights, topk_ids, **_others):
        return self.experts(hidden_states, topk_weights, topk_ids)

    def aiter(self, x, _w1, _w2, weights, ids, *_others, **_named):
        return self.experts(x, weights, ids)

    def align(self, ids, *_others, **_named):
        self.ids = ids.flatten()

    def process_input(self, *, inputs, outputs, activation_type, **_others):
        """Leaves the values in 16 bits, beside the buffer that vLLM has for them."""
        if activation_type != "none":
            inputs = activate_reference(*inputs.float().chunk(2, -1), self.problem.shape.activation)
        self.inputs = inputs.float().flatten(0, -2)
        return outputs, None, None

    def quantize(self, inputs, *_others):
        self.inputs = inputs.float()

    def humming_gemm(self, *, inputs, outputs, top_k, **_others):
        rows, self.inputs = inputs.float() if self.inputs is None else self.inputs, None
        gain, is_down = self.called(inputs), top_k == 1
        for expert in self.ids.unique().tolist():
            [slots] = (self.ids == expert).nonzero(as_tuple=True)
            result = Reference().linear(rows[slots // top_k], self.problem.weights[is_down][expert])
            outputs.view(len(self.ids), -1)[slots] = (result * (gain if is_down else 1)).to(outputs.dtype)

    def install_rocm(self):
        shuffle = import_module("aiter.ops.shuffle")
        shuffle.shuffle_weight.side_effect = first
        shuffle.shuffle_scale_for_int4.side_effect = lambda scales, **_: scales.unflatten(1, (-1, 2)).mT
        shuffle.pack_int8_to_packed_int4.side_effect = lambda values: values.flatten()[::2]
        shuffle.shuffle_weight_a16w4.side_effect = shuffle.shuffle_scale_a16w4.side_effect = first
        shuffle.shuffle_scale.side_effect = import_module("aiter.utility.fp4_utils").e8m0_shuffle.side_effect = first
        import_module("aiter").dtypes.i4x2 = torch.uint8
        import_module("vllm.model_executor.layers.fused_moe.fused_flydsl_moe")
        torch.ops.vllm.fused_flydsl_moe_impl, torch.ops.vllm.rocm_aiter_fused_moe = self.flydsl, self.aiter

    def install_cuda(self):
        from humming import device, ops
        from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe

        def weighted_sum(inputs, topk_weights, outputs, **_others):
            outputs.copy_((inputs * topk_weights[..., None]).sum(1))

        hopper = device.DeviceInfo(0)
        device.DeviceInfo.__new__ = lambda *_: hopper
        torch.cuda.device = lambda _device: nullcontext()
        ops.repack_weight, ops.process_mxfp4_w4a8_weight = lambda inputs, **_: inputs, first
        ops.convert_weight = lambda inputs, *_, check_only=False, **_others: torch.tensor(0) if check_only else inputs
        ops.unpack_weight = lambda words, _bits, dtype=torch.int32: words.repeat_interleave(8, -1).to(dtype)
        ops.pack_weight, torch.Tensor.cuda = lambda numbers, _bits: numbers[..., ::8].int(), first
        ops.process_input, ops.humming_gemm = self.process_input, self.humming_gemm
        torch.ops._C.per_token_group_fp8_quant = self.quantize
        torch.ops._moe_C.moe_align_block_size, fused_humming_moe.moe_fused_mul_sum = self.align, weighted_sum


@contextmanager
def observed(ops, gain):
    """Yields what will hold the plugin's log and the calls that reached a compiled op."""
    from vllm_kimi_plugin.integration.decisions import logger

    seen, lines = SimpleNamespace(), []
    ops.gain, ops.calls = gain, []
    logger.setLevel("INFO")
    with mock.patch.object(logger, "filters", [lambda record: lines.append(record.getMessage())]):
        yield seen
    seen.log, seen.calls = "\n".join(lines), ops.calls


def _update(module, fill):
    """As a worker does it, which has frozen vLLM's variables by then. Returns the tensors that moved or changed."""
    from vllm import envs
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    from vllm_kimi_plugin.integration.loading import updates
    from vllm_kimi_plugin.integration.state import state

    def tensors():
        quant = module.quant_method.moe_quant_config
        held = [*module.named_parameters(), ("the kernel's w1_scale", quant.w1_scale), ("w2_scale", quant.w2_scale)]
        return {(name, one.data_ptr(), one.view(torch.uint8).numpy().tobytes()) for name, one in held}

    before, model, config = tensors(), torch.nn.ModuleDict({"experts": module}), get_current_vllm_config()
    model.load_weights = lambda _weights: fill()
    updates.follow(model, config)
    for parameter in module.parameters():
        parameter.data.view(torch.uint8).zero_()
    envs.enable_envs_cache()
    initialize_layerwise_reload(model)
    model.load_weights([])
    finalize_layerwise_reload(model, config.model_config)
    state.updates[-1].refuse_a_mix()
    envs.disable_envs_cache()
    return {name for name, *_ in tensors() ^ before}


def load_check(ops, gain, model, moe_backend, is_updated=False):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import override_forward_context
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    from vllm_kimi_plugin.integration import lone_layer
    from vllm_kimi_plugin.integration.measure import stock_peers

    source = files_of(model)["config.json"]
    method, quantization = {
        "k2-int4": ("compressed-tensors", CONFIGS["int4"]),
        "k3-mxfp4": ("mxfp4", {}),
        "v4-mxfp4": ("deepseek_v4_fp8", source.get("quantization_config")),
    }[model]
    # There is no forward context while a model loads.
    with stock_peers.lone_engine("cpu"), override_forward_context(None), observed(ops, gain) as seen:
        config, seen.error = get_current_vllm_config(), None
        config.kernel_config.moe_backend = moe_backend
        config.model_config.hf_config.model_type = source["model_type"]
        quant_config = get_quantization_config(method).from_config(dict(quantization))
        module = lone_layer.lone_layer(ops.problem.shape, quant_config, "model.experts", torch.bfloat16)
        record_metadata_for_reloading(module)
        fill = partial(stock_peers._fill, module, ops.problem, stock_peers.usual_layer(ops.problem).scheme)
        fill()
        try:
            module.quant_method.process_weights_after_loading(module)
        except PluginError as error:
            seen.error = str(error)
        seen.changed = is_updated and _update(module, fill)
    return seen


def command(ops, gain, *arguments):
    from vllm_kimi_plugin.cli.main import main

    with observed(ops, gain) as seen, redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as error:
        seen.status = main(list(map(str, arguments)))
    seen.out, seen.error = json.loads(out.getvalue()) if "--json" in arguments else out.getvalue(), error.getvalue()
    return seen


def first_start(ops, gain, names):
    """What its child process does."""
    from vllm_kimi_plugin.integration.measure import race_process

    race = race_process.Race(ops.problem.format.name, ops.problem.shape, "fp8", (*names, "adaptive"))
    outcome = race_process.Outcome()
    with observed(ops, gain) as seen, redirect_stdout(io.StringIO()), suppress(PluginError):
        race_process._run([race], outcome, lambda: None)
    seen.times, seen.failure = outcome.times.get(race), outcome.failure
    return seen


def prepare(gpu_name, ops):
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    import vllm_kimi_plugin

    vllm_kimi_plugin.register()
    from vllm_kimi_plugin.integration.device import Device
    from vllm_kimi_plugin.integration.measure import stock_peers

    registry._run_in_subprocess, gc.collect = lambda inspect: inspect(), lambda *_generation: 0
    Device.torch_device, Device.checked_token_counts, type(current_platform).device_type = "cpu", (1, 5), "cpu"
    clock.Clock, FakeClock.gpu, torch.cuda.device_count = FakeClock, NAMED_GPUS[gpu_name], lambda: 1
    (ops.install_rocm if FakeClock.gpu.arch.is_amd else ops.install_cuda)()

    # The plugin's own kernels are not at issue, and vLLM's others have no stand-ins.
    def ours(_problem, _gpu, backend, _schedule):
        return SimpleNamespace(name=backend, time=lambda *_: race.Timing(1000.0), calls=lambda _: [dict])

    benchmark.plugin_contender = search.plugin_contender = first_race.plugin_contender = ours
    search.precompile = first_race.precompile = search.check_layer = lambda *_: None
    peers, batches = stock_peers.stock_peers, Problem.batches
    Problem.batches = lambda problem, tokens, *others: batches(problem, min(tokens, 16), *others)

    def vendor_peers(problem, *options):
        ops.problem = problem
        return [peer for peer in peers(problem, *options) if peer.name.startswith(("humming", "flydsl"))]

    stock_peers.stock_peers = vendor_peers


def first_start_on_hopper(number_format):
    ops = Ops(Problem(number_format, LAYERS["k2-int4"][1], "cpu"))
    prepare("h100", ops)
    return first_start(ops, 1, ("humming",))


def survey(gpu_name, model, folder):
    """By what ran, and by the gain of the ops."""
    number_format, shape = LAYERS[model]
    ops, files = Ops(Problem(number_format, shape, "cpu")), files_of(model)
    prepare(gpu_name, ops)
    text = files["config.json"]["text_config"]
    text |= {name: size for name, size in _SIZES.items() if name in text}
    benchmark.WORKLOADS["k2-tp8"] = shape
    bench = "bench", "--model=k2-tp8", "--format", number_format.name, "--tokens=4", "--routing=uniform"
    tune = "tune", write(folder, files), "--gpus=1"
    # `auto` takes FlyDSL on gfx942 only once it is measured.
    moe_backend = "flydsl" if gpu_name == "mi300x" else "auto"

    found = {("load", gain): load_check(ops, gain, model, moe_backend) for gain in (1, 1.2, 2, None)}
    found["update"] = load_check(ops, 1, model, moe_backend, is_updated=True)
    found |= {("bench", gain): command(ops, gain, *bench, "--json") for gain in (1, 2, None)}
    found["bench", "text"] = command(ops, None, *bench)
    found["tune", None] = command(ops, None, *tune, "--json")
    found["tune", "resumed"] = command(ops, 1, *tune)
    found["tune", 1] = command(ops, 1, *tune, "--again", "--json")
    names = ("humming-fp8", "humming") if gpu_name == "h100" else ("flydsl",)
    found |= {("first", gain): first_start(ops, gain, names) for gain in (1, 2)}
    return found


def updated_on_aiter(model):
    ops = Ops(Problem(*LAYERS[model], "cpu"))
    prepare("mi355x", ops)
    return load_check(ops, 1, model, "auto", is_updated=True)


def aiter_activations_when_timing_k3():
    from vllm._aiter_ops import rocm_aiter_ops

    ops = Ops(Problem(*LAYERS["k3-mxfp4"], "cpu"))
    prepare("mi355x", ops)
    from vllm_kimi_plugin.tools.bench.peers import open_peers

    with open_peers("vllm", "cpu", all_kernels=False) as peers_of:
        peers_of(ops.problem)
        return rocm_aiter_ops.get_fused_moe_situv2_activation()
