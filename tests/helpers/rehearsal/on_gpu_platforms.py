"""Build vLLM's real layers on a pretended GPU, and report what each got. Runs in a process of `on_stage`."""

import contextlib
import copy
import itertools
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import torch

from tests.helpers.fakes.quantization import CONFIGS
from vllm_kimi_plugin.integration.state import state
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS

DIALECTS = {**CONFIGS, "k3": {"quant_method": "mxfp4"}, "v4": {**CONFIGS["fp8"], "quant_method": "deepseek_v4_fp8"}}
DIALECTS["v4-nvfp4"] = {**CONFIGS["v4-nvfp4"], "quant_method": "deepseek_v4_fp8"}
del DIALECTS["fp8"]
for name in ("gptq", "gptq-zp"):  # vLLM would read this from the shards' headers.
    DIALECTS[name] = {**CONFIGS[name], "modules_in_block_to_quantize": ["mlp"]}
DENSE = "k2-mlp-down-tp8"
# Moonshot and DeepSeek publish these for one model each; the other dialects can hold any.
CASES = [
    (dialect, workload)
    for dialect in DIALECTS
    for workload in (*(f"{model}-{layout}" for model in ("k2", "k3", "v4") for layout in ("tp8", "ep8")), DENSE)
    if dialect[:2] not in ("k3", "v4") or workload.startswith(dialect[:2])
]

# By a part of the class's name. The first match counts.
_KERNELS = [
    ("KimiMoE", "plugin"), ("KimiLinear", "plugin"), ("Emulation", "emulation"), ("Humming", "humming"),
    ("Marlin", "marlin"), ("Machete", "machete"),
    ("Flydsl", "flydsl"), ("AiterInt4", "flydsl"), ("Aiter", "aiter"), ("QuarkW4A8", "aiter"), ("DeepG", "deep-gemm"),
    ("FlashInfer", "flashinfer"), ("Cutlass", "cutlass"), ("Triton", "triton"), ("DotScaled", "triton"),
    ("Torch", "torch"), ("AutoAWQLinear", "triton"), ("MoeWNA16", "triton"),
]  # fmt: skip
_WNA16_PROCESS = (
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe."
    "compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod.process_weights_after_loading"
)


def kernel_of(module):
    method = module.quant_method
    if type(method).__name__ == "INCLinearMethod":
        method = getattr(method.scheme, "linear_method", method.scheme)
    held = [value for owner in (method, getattr(module, "scheme", method)) for value in vars(owner).values()]
    kernels = [
        type(value) for value in held if type(value).__name__.endswith("Kernel") and "vllm." in type(value).__module__
    ]
    name = (getattr(method, "experts_cls", None) or next(iter(kernels), type(method))).__name__
    kernel = next((kernel for part, kernel in _KERNELS if part in name), name)
    # Humming's activations are settled only as its weights are converted.
    wants_fp8 = hasattr(method, "is_k3_situ_aiter") and method.activation_key
    return "humming-fp8" if kernel == "humming" and wants_fp8 else kernel


class Builder:
    def __init__(self):
        from vllm import distributed
        from vllm.config import DeviceConfig, VllmConfig

        import vllm_kimi_plugin

        os.environ["VLLM_KIMI_SELF_CHECK"] = "off"
        vllm_kimi_plugin.register()
        self.config = VllmConfig(device_config=DeviceConfig("cpu"))
        distributed.parallel_state._TP = SimpleNamespace(world_size=1, rank_in_group=0, ranks=[0])
        torch.set_default_dtype(torch.bfloat16)

    @contextlib.contextmanager
    def model(self, dialect, **variables):
        """Yields the quantization config."""
        from vllm._aiter_ops import rocm_aiter_ops
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.quantization import get_quantization_config

        quantization = copy.deepcopy(DIALECTS[dialect])
        model_type = {"k3": "kimi_k3", "v4": "deepseek_v4"}.get(dialect[:2], "other")
        fields = {
            "model_type": model_type,
            "quantization_config": quantization,
            "num_hidden_layers": 43,
            "index_topk": 2048,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
        }
        hf_config = SimpleNamespace(**fields, to_dict=lambda: fields)
        self.config.model_config = mock.MagicMock(
            dtype=torch.bfloat16, quantization_config=None, hf_config=hf_config, hf_text_config=hf_config
        )
        self.config.model_config.kimi_plugin_expanded_bytes = None
        self.config.model_config.using_transformers_backend.return_value = False
        name = quantization["quant_method"].replace("auto-round", "inc")
        if name == "modelopt":
            name += {"FP8": "", "MXFP8": "_mxfp8"}.get(quantization["quant_algo"], "_fp4")
        with mock.patch.dict(os.environ, variables), set_current_vllm_config(self.config):
            rocm_aiter_ops.refresh_env_variables()
            state.release()
            yield get_quantization_config(name).from_config(quantization)

    def layer(self, quant_config, shape, prefix="model.layers.1.mlp.experts", device="meta"):
        from vllm_kimi_plugin.integration.lone_layer import lone_layer

        with torch.device(device):
            return lone_layer(WORKLOADS.get(shape, shape), quant_config, prefix, torch.bfloat16)

    def outcome(self, dialect, shape, **variables):
        """The kernel that was logged, and the one that the layer holds."""
        from vllm_kimi_plugin.integration import decisions
        from vllm_kimi_plugin.tools.gauges import choices_in

        with self.model(dialect, **variables) as quant_config:
            try:
                kernel = kernel_of(self.layer(quant_config, shape))
            except (AssertionError, NotImplementedError, ValueError) as error:
                kernel = f"refuses: {error}"
            return next(iter(choices_in(decisions.gauges())), {}), kernel


def _selections(builder, aiter_states):
    return {
        (dialect, workload, backend, aiter): builder.outcome(
            dialect, workload, VLLM_KIMI_BACKEND=backend, VLLM_ROCM_USE_AITER=aiter
        )
        for aiter in aiter_states
        for backend in ("stock", "auto", "fp8-compute")
        for dialect, workload in CASES
    }


def _features(builder):
    from vllm.config import LoRAConfig, WeightTransferConfig

    features = {
        "LoRA": mock.patch.object(builder.config, "lora_config", LoRAConfig()),
        "weight updates through sparse_nccl": mock.patch.object(
            builder.config, "weight_transfer_config", WeightTransferConfig("sparse_nccl")
        ),
        "batched expert dispatch": mock.patch(
            "vllm.model_executor.layers.fused_moe.config.FusedMoEConfig.use_batched_activation_format", True
        ),
    }
    results = {}
    for name, feature in features.items():
        with feature:
            results[name] = (
                builder.outcome("int4", "k2-ep8"),
                builder.outcome("int4", "k2-ep8", VLLM_KIMI_BACKEND="stock"),
            )
    return results


def _requests(builder, aiter):
    from vllm import envs

    def with_option(name, value, *case, **variables):
        with mock.patch.object(builder.config.kernel_config, name, value):
            return builder.outcome(*case, VLLM_ROCM_USE_AITER=aiter, **variables)[1]

    with builder.model("int4", VLLM_KIMI_BACKEND="w4a8", VLLM_BATCH_INVARIANT="1") as quant_config:
        schedule = builder.layer(quant_config, "k2-tp8").quant_method.kernel.schedule
    with (
        builder.model("int4") as quant_config,
        mock.patch(_WNA16_PROCESS, side_effect=lambda *_: seen.append(envs.VLLM_HUMMING_INPUT_QUANT_CONFIG)),
    ):
        seen, module = [], builder.layer(quant_config, "k2-tp8")
        if kernel_of(module) == "humming":
            module.quant_method.process_weights_after_loading(module)
    return {
        "humming inputs": (next(iter(seen), None), envs.VLLM_HUMMING_INPUT_QUANT_CONFIG),
        "flydsl": with_option("moe_backend", "flydsl", "int4", "k2-tp8"),
        "fp8 on triton": [
            with_option(option, "triton", "nvfp4", shape, VLLM_KIMI_BACKEND="fp8-compute")
            for option, shape in (("moe_backend", "k2-tp8"), ("linear_backend", DENSE))
        ],
        "old value": builder.outcome("nvfp4", DENSE, VLLM_NVFP4_GEMM_BACKEND="emulation")[1],
        "strict": builder.outcome("nvfp4-a16", "k2-tp8", VLLM_STRICT_QUANT_SCHEME="1"),
        "repeatable": {config.fused_sum for config in schedule} == {False} and len(set(schedule)) == 1,
    }


def _configs(builder):
    classes = {}
    for dialect in DIALECTS:
        with builder.model(dialect) as quant_config:
            classes[dialect] = [
                f"{cls.__module__}.{cls.__name__}" for cls in type(pickle.loads(pickle.dumps(quant_config))).__mro__
            ]
    with builder.model("v4-nvfp4", VLLM_KIMI_BACKEND="w4a8") as quant_config:
        layers = (builder.layer(quant_config, "v4-tp8", f"model.layers.{index}.ffn.experts") for index in (42, 43))
        return classes, [layer.quant_method.dialect.name for layer in layers]


def _attention(builder, aiter_states):
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    results = {}
    for key in itertools.product(aiter_states, ("mla", "sparse-mla"), (8, 12, 24), ("auto", "fp8"), (None, 1, 32, 64)):
        aiter, kind, heads, kv_dtype, block_size = key
        request = AttentionSelectorConfig(
            576, torch.bfloat16, kv_dtype, block_size, use_mla=True, use_sparse=kind != "mla"
        )
        with builder.model("int4", VLLM_ROCM_USE_AITER=aiter):
            try:
                results[key] = current_platform.get_attn_backend_cls(None, request, heads).rpartition(".")[2]
            except ValueError:
                results[key] = None
    return results


def _converted_tensors(builder):
    """Of fp8-compute layers whose widths need padding, as vLLM's kernels would get them."""
    from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape

    tensors = {}
    for shape in (LinearShape(200, 160), MoEShape(2, 1, 256, 96)):
        with builder.model("mxfp4", VLLM_KIMI_BACKEND="fp8-compute", VLLM_USE_DEEP_GEMM_E8M0="0") as quant_config:
            module = builder.layer(quant_config, shape, device="cpu")
            # DeepGEMM lays the scales out in compiled code.
            with mock.patch(
                "vllm.model_executor.layers.quantization.utils.fp8_utils.transform_sf_into_required_layout",
                side_effect=lambda sf, **_: sf,
            ):
                module.quant_method.process_weights_after_loading(module)
        # The weights also keep the checkpoint's names, for offloading.
        named = (pair for pair in module.named_parameters(remove_duplicate=False) if "packed" not in pair[0])
        tensors |= {name: (tuple(one.shape), str(one.dtype), one.stride(-1)) for name, one in named}
    return tensors


def survey(aiter_states):
    builder = Builder()
    return {
        "selections": _selections(builder, aiter_states),
        "features": _features(builder),
        "requests": _requests(builder, aiter_states[-1]),
        "configs": _configs(builder),
        "attention": _attention(builder, aiter_states),
        "tensors": _converted_tensors(builder),
    }
