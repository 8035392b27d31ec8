"""The one table of vLLM's names that the plugin uses, by the feature that needs them. It imports nothing of vLLM's.

`probes` looks each one up. `Class.name` may be a method, a field or an attribute that the constructor sets. Brackets
hold the arguments of a call, with an underscore for each positional one. `versions` has the names that some supported
release lacks, and each overlay probes the code that it fixes.
"""

from vllm_kimi_plugin.selection.features import Feature

_LAYERS = "vllm.model_executor.layers"
_MOE, _QUANT = f"{_LAYERS}.fused_moe", f"{_LAYERS}.quantization"
_LOADER = "vllm.model_executor.model_loader"
_AITER_MLA = "vllm.v1.attention.backends.mla.rocm_aiter_mla"

_ANY_LINEAR = {
    f"{_LAYERS}.linear": "LinearMethodBase register_weight_loader_v2_supported_method",
    "vllm.model_executor.parameter": "ChannelQuantScaleParameter ModelWeightParameter PerTensorScaleParameter",
}
_ANY_CONFIG = {_QUANT: "register_quantization_config"}
_PROJECTIONS = "RoutedExperts.ckpt_down_proj_name RoutedExperts.ckpt_gate_proj_name RoutedExperts.ckpt_up_proj_name"
_BY_NAMES = {**_ANY_CONFIG, _MOE: _PROJECTIONS}
_CREATION = {f"{_LOADER}.base_loader": "BaseModelLoader.create_model(_,_,_)"}


def _of(owner: str, names: str) -> str:
    return "".join(f" {owner}.{name} " for name in names.split())


NAMES: dict[Feature, dict[str, str]] = {
    Feature.PLUGIN: {
        "vllm.envs": """environment_variables VLLM_BATCH_INVARIANT VLLM_ROCM_USE_AITER
            VLLM_ROCM_USE_AITER_LINEAR VLLM_ROCM_USE_AITER_MLA VLLM_ROCM_USE_AITER_MOE""",
        "vllm.config": "get_current_vllm_config ModelConfig"
        + _of("VllmConfig", """attention_config aux_output_config cache_config compilation_config instance_id
            kernel_config kv_transfer_config load_config lora_config model_config parallel_config
            scheduler_config speculative_config try_verify_and_update_config weight_transfer_config""")
        + _of("ModelConfig", """dtype enable_sleep_mode enforce_eager get_head_size get_total_num_kv_heads hf_config
            hf_text_config model quantization use_mla using_transformers_backend""")
        + _of("ParallelConfig", """all2all_backend data_parallel_backend data_parallel_rank_local data_parallel_size
            decode_context_parallel_size enable_elastic_ep enable_expert_parallel pipeline_parallel_size
            prefill_context_parallel_size rank tensor_parallel_size use_ray""")
        + _of("CacheConfig", "block_size cache_dtype gpu_memory_utilization user_specified_block_size")
        + _of("KernelConfig", "linear_backend moe_backend")
        + _of("SchedulerConfig", "max_num_batched_tokens max_num_seqs")
        + _of("SpeculativeConfig", "draft_model_config method num_speculative_tokens target_model_config")
        + """AttentionConfig.backend CompilationConfig.pass_config PassConfig.fuse_allreduce_rms LoadConfig.load_format
            WeightTransferConfig.backend""",
        "vllm.config.aux_output": "AuxOutputConfig.enable_return_routed_experts",
        "vllm.distributed": "get_ep_group get_tp_group get_world_group"
        + _of("GroupCoordinator", "cpu_group rank_in_group ranks world_size"),
        "vllm.platforms": "current_platform"
        + _of("Platform", """get_device_name get_device_total_memory is_cuda is_cuda_alike is_device_capability
            is_fp8_fnuz is_rocm"""),
        "vllm.platforms.rocm": "on_gfx942 on_gfx950",
        _QUANT: "get_quantization_config",
        f"{_QUANT}.base_config": _of("QuantizationConfig", "online_quantization_config packed_modules_mapping")
        + _of("QuantizeMethodBase", "create_weights process_weights_after_loading"),
        f"{_QUANT}.online.base": "OnlineQuantizationConfig.resolve_quant_method_cls(_,_,_)",
        f"{_LAYERS}.linear": "LinearBase ReplicatedLinear.weight_loader"
        + _of("LinearBase", "input_size output_size params_dtype prefix quant_method tp_size"),
        f"{_LAYERS}.vocab_parallel_embedding": "ParallelLMHead ParallelLMHead.org_vocab_size",
        _MOE: _of("RoutedExperts", """expert_map_manager global_num_experts layer_name moe_config params_dtype
            swiglu_alpha swiglu_beta swiglu_limit""")
        + _of("FusedMoEMethodBase", "is_monolithic maybe_roundup_sizes(_,_,_,_,_) supports_eplb"),
        f"{_MOE}.activation": "MoEActivation.SILU MoEActivation.SITU",
        f"{_MOE}.config": _of("FusedMoEConfig", """activation activation_situ_beta activation_situ_linear_beta dp_size
            experts_per_token has_bias has_hash_routing hidden_dim hidden_dim_unpadded in_dtype intermediate_size
            intermediate_size_per_partition moe_backend moe_parallel_config num_experts num_local_experts pcp_size
            routing_method swiglu_limit tp_rank tp_size""")
        + _of("FusedMoEParallelConfig", "enable_eplb ep_size use_all2all_kernels use_deepep_ll_kernels"),
        f"{_MOE}.expert_map_manager": "ExpertMapManager.expert_map ExpertMapManager.num_fused_shared_experts",
    },
    Feature.EXPERTS: {
        "vllm.forward_context": """get_forward_context is_forward_context_available ForwardContext.dp_metadata
            DPMetadata.num_tokens_across_dp_cpu""",
        _MOE: """FusedMoEMethodBase.__init__(_,_) RoutedExperts._expert_routing_tables(_)
            FusedMoEMethodBase.moe FusedMoEMethodBase.moe_kernel RoutedExperts.activation
            RoutedExperts.apply_router_weight_on_input RoutedExperts.expert_map""",
        f"{_MOE}.all2all_utils": "maybe_make_prepare_finalize(_,_,_,allow_new_interface,input_dtype)",
        f"{_MOE}.config": """FUSED_MOE_UNQUANTIZED_CONFIG FusedMoEConfig.max_num_tokens FusedMoEConfig.sp_size
            FusedMoEConfig.use_deepep_ht_kernels""",
        f"{_MOE}.modular_kernel": """FusedMoEActivationFormat.BatchedExperts FusedMoEExpertsModular.__init__(_,_,_)
            ExpertTokensMetadata.expert_num_tokens FusedMoEKernel.fused_experts
            FusedMoEKernel.apply(_,_,_,_,_,_,activation,global_num_experts,expert_map,apply_router_weight_on_input,
                                 shared_experts,shared_experts_input)""",
        f"{_MOE}.topk_weight_and_reduce": "TopKWeightAndReduceDelegate TopKWeightAndReduceNoOP",
    },
    Feature.LINEAR: _ANY_LINEAR,
    Feature.FP8_EXPERTS: {
        "vllm.config": """VllmConfig.offload_config OffloadConfig.prefetch OffloadConfig.uva
            PrefetchOffloadConfig.offload_group_size UVAOffloadConfig.cpu_offload_gb""",
        "vllm.envs": "VLLM_MOE_USE_DEEP_GEMM",
        "vllm.utils.deep_gemm": "is_deep_gemm_supported",
        f"{_QUANT}.fp8": "Fp8Config(weight_block_size) Fp8MoEMethod.__init__(_,_,_)",
    },
    Feature.FP8_LINEAR: {
        **_ANY_LINEAR,
        "vllm.config": "KernelConfig.linear_backend_per_quant",
        "vllm.model_executor.kernels.linear": "init_fp8_linear_kernel(_,_,_,_,_)",
        f"{_QUANT}.utils.quant_utils": "kFp8Dynamic128Sym kFp8Static128BlockSym",
    },
    Feature.HUMMING_FP8: {
        "vllm.envs": "VLLM_HUMMING_INPUT_QUANT_CONFIG",
        f"{_QUANT}.mxfp4": "Mxfp4MoEMethod Mxfp4MoEMethod.activation_key",
        f"{_QUANT}.utils.quant_utils": "kFp8Dynamic128Sym",
    },
    Feature.FLYDSL: {
        f"{_MOE}.oracle.int_wna16": "WNA16WeightFormat select_wna16_moe_backend(_,_,_,_,_)",
        f"{_QUANT}.utils.quant_utils": "kInt4Static32",
    },
    Feature.COMPRESSED_TENSORS: {
        **_BY_NAMES,
        f"{_QUANT}.compressed_tensors.compressed_tensors": """CompressedTensorsConfig.get_scheme_dict(_,_,_)
            CompressedTensorsConfig._add_fused_moe_to_target_scheme_map(_) CompressedTensorsConfig.transform_config
            CompressedTensorsConfig.ignore""",
        f"{_QUANT}.compressed_tensors.utils": "should_ignore_layer(_,ignore,fused_mapping)",
    },
    Feature.MODELOPT: {
        **_ANY_CONFIG,
        f"{_QUANT}.modelopt": """ModelOptMixedPrecisionConfig._resolve_quant_algo(_,_) ModelOptMxFp8Config
            ModelOptNvFp4Config.is_layer_excluded(_,_)""",
    },
    Feature.QUARK: {
        **_ANY_CONFIG,
        f"{_QUANT}.quark.quark": "QuarkConfig._find_matched_config(_,_,_) QuarkConfig.quant_config",
        f"{_QUANT}.quark.utils": "should_ignore_layer(_,_,_,check_children)",
    },
    Feature.GPTQ: {
        **_BY_NAMES,
        f"{_QUANT}.auto_gptq": "AutoGPTQConfig.modules_in_block_to_quantize",
        f"{_QUANT}.utils.gptq_utils": "get_dynamic_override(_,_) is_layer_gptq_quantized(_,_,_)",
    },
    Feature.AWQ: {**_BY_NAMES, f"{_QUANT}.auto_awq": _of("AutoAWQConfig", "full_config modules_to_not_convert")},
    Feature.AUTO_ROUND: {
        **_BY_NAMES,
        f"{_QUANT}.inc.inc": _of("INCConfig", "block_name_to_quantize extra_config get_layer_config(_,_,_)"),
    },
    Feature.KIMI_K3: {**_ANY_CONFIG, f"{_QUANT}.mxfp4": "Mxfp4Config"},
    Feature.DEEPSEEK_V4: {
        **_ANY_CONFIG,
        f"{_QUANT}.fp8": "Fp8Config Fp8Config.ignored_layers Fp8Config.weight_block_size",
        f"{_QUANT}.utils.quant_utils": "is_layer_skipped(_,_,_)",
        "vllm.models.deepseek_v4.quant_config": "DeepseekV4FP8Config",
        "vllm.models.deepseek_v41.quant_config": "DeepseekV4FP8Config",
    },
    Feature.AITER: {"vllm._aiter_ops": "rocm_aiter_ops.is_enabled rocm_aiter_ops.refresh_env_variables()"},
    Feature.DCP_DRAFTS: {
        "vllm.config": "KVTransferConfig.has_connector ParallelConfig.cp_kv_cache_interleave_size",
        _AITER_MLA: """_asm_dcp_verify_configured(_,_,_) _asm_dcp_verify_heads(_) _segmented_dcp_verify_supported(_,_)
            _triton_dcp_verify_supported(_,_)""",
    },
    Feature.LONE_LAYER: {
        "vllm.config": """ModelConfig set_current_vllm_config ParallelConfig.assigned_physical_gpu_ids
            ParallelConfig.eplb_config EPLBConfig.num_redundant_experts KVTransferConfig.is_kv_consumer
            KVTransferConfig.is_kv_producer""",
        "vllm.distributed": "cleanup_dist_env_and_memory init_distributed_environment initialize_model_parallel",
        "vllm.platforms": "Platform.device_control_env_var",
        "vllm.forward_context": "is_forward_context_available set_forward_context",
        "vllm.utils.torch_utils": "set_default_torch_dtype",
        "vllm.v1.worker.workspace": "init_workspace_manager reset_workspace_manager",
        f"{_LAYERS}.linear": "ReplicatedLinear.weight_loader",
        _MOE: "override_config RoutedExperts.forward_modular RoutedExperts.forward_monolithic"
        + _of("FusedMoEMethodBase", "__init__ get_fused_moe_quant_config moe_quant_config topk_indices_dtype"),
        f"{_MOE}.config": """FusedMoEParallelConfig.make_no_parallel FusedMoEConfig.rocm_aiter_fmoe_enabled
            FusedMoEConfig.router_logits_dtype RoutingMethodType.DeepSeekV3 RoutingMethodType.DeepseekV4""",
        f"{_MOE}.expert_map_manager": "ExpertMapManager.expert_map",
    },
    Feature.UPDATES: {
        **_CREATION,
        f"{_LOADER}.reload.layerwise": "get_layerwise_info(_) _place_kernel_tensors(_,_)",
        f"{_LOADER}.reload.types": """LayerReloadingInfo.can_load LayerReloadingInfo.loaded_weights
            LayerReloadingInfo.kernel_tensors LayerReloadingInfo.reset LayerReloadingInfo.restore_metadata""",
        f"{_MOE}.config": "FusedMoEConfig.is_act_and_mul",
        "vllm.v1.core.sched.output": "SchedulerOutput.total_num_scheduled_tokens",
        "vllm.v1.worker.gpu_worker": """Worker.execute_model Worker.finish_weight_update Worker.reload_weights
            Worker.update_weights Worker.execute_dummy_batch(_)""",
    },
    Feature.STAGES: {**_CREATION, "vllm.config": "ModelConfig.is_moe VllmConfig.quant_config"},
    Feature.ROUTES: {f"{_MOE}.modular_kernel": "FusedMoEExpertsMonolithic.supports_routing_replay_capture"},
    Feature.WORKERS: {
        "vllm.config": "ParallelConfig.ray_runtime_env",
        "vllm.v1.worker.worker_base": "WorkerBase WorkerBase.vllm_config WorkerWrapperBase.shutdown",
    },
    Feature.GAUGES: {
        "vllm.config": "ModelConfig.served_model_name",
        "vllm.v1.engine.core": "EngineCore.collective_rpc",
        "vllm.v1.engine.core_client": _of("AsyncMPClient", """call_utility_all_async engine_ranks_managed
            get_supported_tasks_async"""),
    },
    Feature.FNUZ_OVERLAY: {
        "vllm.model_executor.utils": "replace_parameter",
        f"{_QUANT}.utils.w8a8_utils": "normalize_e4m3fn_to_e4m3fnuz",
    },
    Feature.REHEARSE: {
        **_CREATION,
        "vllm.config": "set_current_vllm_config",
        "vllm.distributed.device_communicators.shm_broadcast": "MessageQueue.create_from_process_group",
        "vllm.distributed.eplb.eplb_state": "EplbState.add_model",
        "vllm.distributed.parallel_state": "in_the_same_node_as",
        "vllm.engine.arg_utils": "AsyncEngineArgs.create_engine_config",
        "vllm.entrypoints.common.cli_args": "make_arg_parser validate_api_server_args validate_parsed_serve_args",
        "vllm.model_executor.models.registry": "_run_in_subprocess",
        "vllm.model_executor.offloader.base": "NoopOffloader",
        "vllm.platforms.cuda": "CudaPlatformBase",
        "vllm.platforms.interface": "DeviceCapability",
        "vllm.platforms.rocm": "RocmPlatform",
        "vllm.usage.usage_lib": "UsageContext",
        "vllm.utils.argparse_utils": "FlexibleArgumentParser.load_config_file",
        "vllm.utils.torch_utils": "set_default_torch_dtype",
        "vllm.v1.engine.core": "EngineCore._initialize_kv_caches",
        "vllm.v1.executor": "Executor",
        "vllm.v1.worker.cp_utils": "check_attention_cp_compatibility",
        "vllm.v1.worker.gpu_worker": "Worker init_worker_distributed_environment",
        "vllm.v1.worker.worker_base": "CompilationTimes",
        f"{_QUANT}.online.fp8": "Fp8PtpcOnlineLinearMethod",
    },
    Feature.DRY_RUN: {
        "vllm.engine.arg_utils": "EngineArgs.create_engine_config",
        "vllm.model_executor.kernels.linear": "register_linear_kernel(_,_,_)",
        "vllm.model_executor.models.registry": "_SUBPROCESS_COMMAND",
        "vllm.platforms": "PlatformEnum",
        "vllm.platforms.cpu": "CpuPlatform.check_and_update_config",
    },
    Feature.EVAL: {
        "vllm": "LLM SamplingParams",
        "vllm.distributed": "get_pp_group",
        "vllm.v1.core.sched.scheduler": "Scheduler",
    },
    Feature.COUNTING: {
        f"{_MOE}.fused_moe": """get_moe_configs get_moe_wna16_block_config invoke_fused_moe_wna16_triton_kernel
            try_get_optimal_moe_config"""
    },
}  # fmt: skip

ONLY_WHERE = {
    "vllm.platforms.rocm": "is_rocm",
    "vllm.platforms.cuda": "is_cuda",
    _AITER_MLA: "is_rocm",
    "vllm.models.deepseek_v4.quant_config": "is_cpu",
    "vllm.models.deepseek_v41.quant_config": "is_cuda_alike",
}
"""Modules that the plugin imports only where this method of vLLM's platform says so."""

SUBCLASSES = {
    Feature.EXPERTS: "experts:KimiExperts experts:KimiBatchedExperts moe:KimiMoEMethod",
    Feature.LINEAR: "linear:KimiLinearMethod",
    Feature.FP8_EXPERTS: "fp8_moe:KimiFp8MoEMethod",
    Feature.FP8_LINEAR: "fp8_linear:KimiFp8LinearMethod",
}
"""The classes in `methods` that extend vLLM's, and so must implement all that is abstract there."""
