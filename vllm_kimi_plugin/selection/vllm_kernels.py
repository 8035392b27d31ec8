"""The kernels of vLLM's that the selector tells apart, and the classes that implement each."""

from enum import StrEnum


class VllmKernel(StrEnum):
    """A kernel as the log, the gauges and profiles name it. Any other goes by the name of its class."""

    AITER = "aiter"
    CONCH = "conch"
    CUTLASS = "cutlass"
    DEEP_GEMM = "deep-gemm"
    EMULATION = "emulation"
    """vLLM dequantizes the weights at each call."""
    FLASHINFER = "flashinfer"
    FLASHINFER_CUDNN = "flashinfer-cudnn"
    FLASHINFER_CUTLASS = "flashinfer-cutlass"
    FLASHINFER_TRTLLM = "flashinfer-trtllm"
    FLYDSL = "flydsl"
    HUMMING = "humming"
    HUMMING_FP8 = "humming-fp8"
    """Humming rounds the activations to FP8."""
    MACHETE = "machete"
    MARLIN = "marlin"
    TORCH = "torch"
    TRITON = "triton"


_VARIANTS: dict[str, VllmKernel] = {
    VllmKernel.HUMMING_FP8: VllmKernel.HUMMING,
    **dict.fromkeys(
        (VllmKernel.FLASHINFER_CUDNN, VllmKernel.FLASHINFER_CUTLASS, VllmKernel.FLASHINFER_TRTLLM),
        VllmKernel.FLASHINFER,
    ),
}
_CLASSES = {
    VllmKernel.EMULATION: """
        EmulationMxfp4LinearKernel EmulationMxfp6LinearKernel EmulationMxfp8LinearKernel EmulationNvFp4LinearKernel
        AutoGPTQLinearMethod Int4EmulationTritonExperts LutBEmulationTritonExperts Mxfp8EmulationTritonExperts
        Nvfp4QuantizationEmulationTritonExperts OCP_MXQuantizationEmulationTritonExperts""",
    VllmKernel.HUMMING: """
        BatchedHummingGroupedExperts HummingFP8ScaledMMLinearKernel HummingGroupedExperts
        HummingHadamardNvFp4LinearKernel HummingIndexedExperts HummingLinearKernel HummingMxFp4LinearKernel
        HummingMxFp6LinearKernel HummingMxfp8LinearKernel HummingNvFp4LinearKernel
        HummingNVFP4Experts HummingNvFP4HadamardLinearMethod""",
    VllmKernel.MARLIN: """
        BatchedMarlinExperts DeferringMarlinExperts MarlinExperts MarlinFP8ScaledMMLinearKernel MarlinLinearKernel
        MarlinMxFp4LinearKernel MarlinMxfp8LinearKernel MarlinNvFp4LinearKernel
        MarlinMxfp4MoEMethod""",
    VllmKernel.FLYDSL: "AiterInt4Experts CompressedTensorsW4A16FlydslMoEMethod",
    VllmKernel.AITER: """
        AiterExperts AiterFlyDSLMxfp8LinearKernel AiterFp8BlockExperts AiterFp8BlockScaledMMKernel
        AiterFp8ChannelExperts AiterFp8TensorExperts AiterHipbMMPerTokenFp8ScaledMMLinearKernel AiterMxfp4Experts
        AiterMxfp4LinearKernel AiterMxfp8Experts AiterPerTokenFp8ScaledMMLinearKernel
        AiterPreshuffledPerTokenFp8ScaledMMLinearKernel AiterTritonMxfp8ExpertsMonolithic AiterTritonMxfp8LinearKernel
        AiterTritonPerTensorFp8ScaledMMLinearKernel AiterW4A16ExpertsMonolithic AiterW4A4ExpertsMonolithic
        AiterW4A8ExpertsMonolithic DeepseekV4AiterMegaMoEExperts KimiLatentAiterExperts QuarkW4A8Fp8MoEMethod
        QuarkW4A8_MXFP4_FP8""",
    VllmKernel.DEEP_GEMM: """
        BatchedDeepGemmExperts DeepGemmExperts DeepGemmFP4Experts DeepGemmFp8BlockScaledMMKernel DeepGemmMegaMoEExperts
        DeepGemmMxfp8BmmLinearKernel FlashInferFp8DeepGEMMDynamicBlockScaledKernel TritonOrDeepGemmExperts""",
    VllmKernel.FLASHINFER: """
        FlashInferB12xExperts FlashInferB12xNvFp4LinearKernel FlashInferCudnnNvFp4LinearKernel
        FlashInferCuteDSLBatchedExperts FlashInferCuteDSLExperts FlashInferCuteDSLSm90Experts
        FlashInferCuteDslNvFp4LinearKernel FlashInferCuteDslNvFp4W4A16LinearKernel FlashInferCutedslMxfp8LinearKernel
        FlashInferCutlassMxfp8LinearKernel FlashInferCutlassNvFp4LinearKernel FlashInferExperts
        FlashInferFP8ScaledMMLinearKernel FlashInferFp8BlockScaledMMKernel FlashInferMoeEpExperts
        FlashInferMxFp4LinearKernel FlashInferTrtllmMxfp8LinearKernel FlashInferTrtllmNvFp4LinearKernel""",
    VllmKernel.CUTLASS: """
        CutlassBatchedExpertsFp8 CutlassExpertsFp4 CutlassExpertsFp8 CutlassExpertsMxfp4 CutlassExpertsW4A8Fp8
        CutlassFP8ScaledMMLinearKernel CutlassFp8BlockScaledMMKernel CutlassNvFp4LinearKernel CutlassW4A8LinearKernel
        TritonOrCutlassExperts""",
    VllmKernel.MACHETE: "MacheteLinearKernel",
    VllmKernel.CONCH: "ConchLinearKernel",
    VllmKernel.TRITON: """
        AutoAWQLinearMethod MoeWNA16Method
        BatchedTritonExperts Mxfp8NativeTritonExperts OAITritonExperts OAITritonMxfp4ExpertsMonolithic
        RocmDotScaledMxfp8LinearKernel TritonExperts TritonFP8ScaledMMLinearKernel TritonFp8BlockScaledMMKernel
        TritonW4A16LinearKernel TritonWNA16Experts UnfusedOAITritonExperts""",
    VllmKernel.TORCH: """
        BlockWiseTorchFP8ScaledMMLinearKernel ChannelWiseTorchFP8ScaledMMLinearKernel
        PerTensorTorchFP8ScaledMMLinearKernel RowWiseTorchFP8ScaledMMLinearKernel TorchFP8ScaledMMLinearKernel
        TorchMxFp4LinearKernel TorchMxFp8LinearKernel TorchNvFp4LinearKernel""",
}  # fmt: skip
KERNEL_OF_CLASS = {name: kernel for kernel, names in _CLASSES.items() for name in names.split()}
# This scheme holds no kernel when it is batch-invariant.
KERNEL_OF_CLASS["CompressedTensorsWNA16"] = VllmKernel.EMULATION


def is_same_library(first: str, second: str) -> bool:
    """Say whether two kernels are the same, or variants of one."""
    return _VARIANTS.get(first, first) == _VARIANTS.get(second, second)
