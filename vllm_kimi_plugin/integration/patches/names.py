"""The one table of vLLM's names that the plugin uses, by the feature that needs them. It imports nothing of vLLM's.

`probes` looks each one up. `Class.name` may be a method, a field or an attribute that the constructor sets. Brackets
hold the arguments of a call, with an underscore for each positional one. `versions` has the names that some supported
release lacks.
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
_CREATION = {f"{_LOADER}.base_loader": "BaseModelLoader.create_model(_,_,_)"}

NAMES: dict[Feature, dict[str, str]] = {
    Feature.PLUGIN: {
        "vllm.envs": """environment_variables VLLM_BATCH_INVARIANT VLLM_MOE_USE_DEEP_GEMM VLLM_ROCM_USE_AITER
            VLLM_ROCM_USE_AITER_LINEAR VLLM_ROCM_USE_AITER_MLA VLLM_ROCM_USE_AITER_MOE""",
        "vllm.config": """get_current_vllm_config VllmConfig.try_verify_and_update_config VllmConfig.instance_id
            VllmConfig.weight_transfer_config VllmConfig.aux_output_config
            AttentionConfig.backend CacheConfig.user_specified_block_size ModelConfig
            KernelConfig.linear_backend KernelConfig.moe_backend ParallelConfig.all2all_backend
            ParallelConfig.enable_elastic_ep ModelConfig.enable_sleep_mode PassConfig.fuse_allreduce_rms""",
        "vllm.config.aux_output": "AuxOutputConfig.enable_return_routed_experts",
        "vllm.distributed": "get_ep_group get_tp_group get_world_group",
        "vllm.platforms": "current_platform",
        "vllm.platforms.rocm": "on_gfx942 on_gfx950",
        "vllm.utils.deep_gemm": "is_deep_gemm_supported",
        _QUANT: "get_quantization_config",
        f"{_LAYERS}.linear": "LinearBase",
        f"{_LAYERS}.vocab_parallel_embedding": "ParallelLMHead",
        _MOE: """RoutedExperts.expert_map_manager RoutedExperts.layer_name RoutedExperts.swiglu_limit
            FusedMoEMethodBase.is_monolithic FusedMoEMethodBase.maybe_roundup_sizes(_,_,_,_,_)""",
        f"{_MOE}.activation": "MoEActivation.SILU MoEActivation.SITU",
        f"{_MOE}.config": """FusedMoEConfig.activation_situ_beta FusedMoEConfig.has_hash_routing
            FusedMoEConfig.hidden_dim_unpadded FusedMoEParallelConfig.use_all2all_kernels
            FusedMoEParallelConfig.use_deepep_ll_kernels""",
    },
    Feature.EXPERTS: {
        "vllm.forward_context": "get_forward_context is_forward_context_available",
        _MOE: "FusedMoEMethodBase.__init__(_,_) RoutedExperts._expert_routing_tables(_)",
        f"{_MOE}.all2all_utils": "maybe_make_prepare_finalize(_,_,_,allow_new_interface,input_dtype)",
        f"{_MOE}.config": """FUSED_MOE_UNQUANTIZED_CONFIG FusedMoEConfig.max_num_tokens FusedMoEConfig.sp_size
            FusedMoEConfig.use_deepep_ht_kernels""",
        f"{_MOE}.modular_kernel": """FusedMoEActivationFormat.BatchedExperts FusedMoEExpertsModular.__init__(_,_,_)
            FusedMoEKernel.apply(_,_,_,_,_,_,activation,global_num_experts,expert_map,apply_router_weight_on_input,
                                 shared_experts,shared_experts_input)""",
        f"{_MOE}.topk_weight_and_reduce": "TopKWeightAndReduceDelegate TopKWeightAndReduceNoOP",
    },
    Feature.LINEAR: _ANY_LINEAR,
    Feature.FP8_EXPERTS: {f"{_QUANT}.fp8": "Fp8Config(weight_block_size) Fp8MoEMethod.__init__(_,_,_)"},
    Feature.FP8_LINEAR: {
        **_ANY_LINEAR,
        "vllm.model_executor.kernels.linear": "init_fp8_linear_kernel(_,_,_,_,_)",
        f"{_QUANT}.utils.quant_utils": "kFp8Dynamic128Sym kFp8Static128BlockSym",
    },
    Feature.HUMMING_FP8: {
        "vllm.envs": "VLLM_HUMMING_INPUT_QUANT_CONFIG",
        f"{_QUANT}.mxfp4": "Mxfp4MoEMethod",
        f"{_QUANT}.utils.quant_utils": "kFp8Dynamic128Sym",
    },
    Feature.FLYDSL: {
        f"{_MOE}.oracle.int_wna16": "WNA16WeightFormat select_wna16_moe_backend(_,_,_,_,_)",
        f"{_QUANT}.utils.quant_utils": "kInt4Static32",
    },
    Feature.COMPRESSED_TENSORS: {
        **_ANY_CONFIG,
        f"{_QUANT}.compressed_tensors.compressed_tensors": """CompressedTensorsConfig.get_scheme_dict(_,_,_)
            CompressedTensorsConfig._add_fused_moe_to_target_scheme_map(_) CompressedTensorsConfig.transform_config""",
        f"{_QUANT}.compressed_tensors.utils": "should_ignore_layer(_,ignore,fused_mapping)",
    },
    Feature.MODELOPT: {
        **_ANY_CONFIG,
        f"{_QUANT}.modelopt": """ModelOptMixedPrecisionConfig._resolve_quant_algo(_,_) ModelOptMxFp8Config
            ModelOptNvFp4Config.is_layer_excluded(_,_)""",
    },
    Feature.QUARK: {
        **_ANY_CONFIG,
        f"{_QUANT}.quark.quark": "QuarkConfig._find_matched_config(_,_,_)",
        f"{_QUANT}.quark.utils": "should_ignore_layer(_,_,_,check_children)",
    },
    Feature.KIMI_K3: {**_ANY_CONFIG, f"{_QUANT}.mxfp4": "Mxfp4Config"},
    Feature.DEEPSEEK_V4: {
        **_ANY_CONFIG,
        f"{_QUANT}.utils.quant_utils": "is_layer_skipped(_,_,_)",
        "vllm.models.deepseek_v4.quant_config": "DeepseekV4FP8Config",
        "vllm.models.deepseek_v41.quant_config": "DeepseekV4FP8Config",
    },
    Feature.AITER: {"vllm._aiter_ops": "rocm_aiter_ops.is_enabled rocm_aiter_ops.refresh_env_variables()"},
    Feature.DCP_DRAFTS: {
        _AITER_MLA: """_asm_dcp_verify_configured(_,_,_) _asm_dcp_verify_heads(_) _segmented_dcp_verify_supported(_,_)
            _triton_dcp_verify_supported(_,_)"""
    },
    Feature.LONE_LAYER: {
        "vllm.config": "ModelConfig set_current_vllm_config",
        "vllm.distributed": "init_distributed_environment initialize_model_parallel",
        "vllm.forward_context": "is_forward_context_available set_forward_context",
        "vllm.utils.torch_utils": "set_default_torch_dtype",
        "vllm.v1.worker.workspace": "init_workspace_manager reset_workspace_manager",
        f"{_LAYERS}.linear": "ReplicatedLinear",
        _MOE: "override_config RoutedExperts.forward_modular RoutedExperts.forward_monolithic",
        f"{_MOE}.config": "FusedMoEParallelConfig.make_no_parallel RoutingMethodType.DeepseekV4",
        f"{_MOE}.expert_map_manager": "ExpertMapManager",
    },
    Feature.UPDATES: {
        **_CREATION,
        f"{_LOADER}.reload.layerwise": "get_layerwise_info(_) _place_kernel_tensors(_,_)",
        f"{_LOADER}.reload.types": """LayerReloadingInfo.can_load LayerReloadingInfo.loaded_weights
            LayerReloadingInfo.kernel_tensors LayerReloadingInfo.reset LayerReloadingInfo.restore_metadata""",
        "vllm.v1.worker.gpu_worker": """Worker.execute_model Worker.finish_weight_update Worker.reload_weights
            Worker.update_weights Worker.execute_dummy_batch(_)""",
    },
    Feature.STAGES: _CREATION,
    Feature.WORKERS: {"vllm.v1.worker.worker_base": "WorkerBase WorkerWrapperBase.shutdown"},
    Feature.GAUGES: {
        "vllm.v1.engine.core": "EngineCore.collective_rpc",
        "vllm.v1.engine.core_client": "AsyncMPClient.get_supported_tasks_async",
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
}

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
