"""The parts of the plugin that a change in vLLM can take away one by one."""

from collections.abc import Mapping
from enum import StrEnum


class Feature(StrEnum):
    """What needs some names of vLLM's. `integration/patches/names.py` lists them."""

    PLUGIN = "everything"
    EXPERTS = "its kernels for experts"
    LINEAR = "its kernels for linear layers"
    FP8_EXPERTS = "fp8-compute for experts"
    FP8_LINEAR = "fp8-compute for linear layers"
    HUMMING_FP8 = "FP8 activations for Humming"
    FLYDSL = "FlyDSL on gfx942"
    COMPRESSED_TENSORS = "compressed-tensors checkpoints"
    MODELOPT = "ModelOpt checkpoints"
    QUARK = "Quark checkpoints"
    GPTQ = "GPTQ checkpoints"
    AWQ = "AWQ checkpoints"
    AUTO_ROUND = "AutoRound checkpoints"
    KIMI_K3 = "Kimi K3's checkpoints"
    DEEPSEEK_V4 = "DeepSeek-V4's checkpoints"
    AITER = "switching AITER on"
    DCP_DRAFTS = "AITER's attention for a draft with DCP"
    LONE_LAYER = "measuring and checking vLLM's kernels"
    UPDATES = "checked weight updates"
    ROUTES = "routed experts from the kernels that route by themselves"
    STAGES = "self-checks that pipeline stages share"
    WORKERS = "handing AITER's tables to Ray's workers, and releasing an engine's state"
    GAUGES = "its gauges"
    FNUZ_OVERLAY = "the modelopt-fp8-fnuz overlay"
    REHEARSE = "`rehearse`"
    DRY_RUN = "the dry run"
    EVAL = "`eval`"
    COUNTING = "`bench --executed`"


Gaps = Mapping[Feature, str]
"""The features that a vLLM cannot give, each with what that vLLM lacks."""

_TOOLS = Feature.REHEARSE, Feature.DRY_RUN, Feature.EVAL, Feature.COUNTING
SERVING = tuple(one for one in Feature if one not in _TOOLS)
FOR_LAYERS = (
    Feature.EXPERTS, Feature.LINEAR, Feature.FP8_EXPERTS, Feature.FP8_LINEAR, Feature.HUMMING_FP8, Feature.FLYDSL,
)  # fmt: skip
"""Those that decide a layer's kernel, once its checkpoint has been taken over."""
FEATURE_OF_SOURCE = {
    "compressed-tensors": Feature.COMPRESSED_TENSORS,
    "modelopt": Feature.MODELOPT,
    "quark": Feature.QUARK,
    "gptq": Feature.GPTQ,
    "awq": Feature.AWQ,
    "auto-round": Feature.AUTO_ROUND,
    "kimi-k3": Feature.KIMI_K3,
    "deepseek-v4": Feature.DEEPSEEK_V4,
}
"""By a scheme's `source`."""
FEATURE_OF_METHOD = {
    "compressed-tensors": Feature.COMPRESSED_TENSORS,
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), Feature.MODELOPT),
    "quark": Feature.QUARK,
    **dict.fromkeys(("gptq", "auto_gptq"), Feature.GPTQ),
    **dict.fromkeys(("awq", "auto_awq"), Feature.AWQ),
    "inc": Feature.AUTO_ROUND,
    "mxfp4": Feature.KIMI_K3,
    "deepseek_v4_fp8": Feature.DEEPSEEK_V4,
}
"""By vLLM's name for a checkpoint's quantization."""


def describe_gap(feature: Feature, cause: str) -> str:
    """Return the words that tell a user why the plugin does without a feature."""
    return f"{cause}, so the plugin does without {feature}"
