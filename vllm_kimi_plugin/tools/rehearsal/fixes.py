"""What to do about an error. Many of vLLM's own messages say; the others are matched here."""

import re
import traceback
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.settings import BACKEND
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE

UNSURE = "This may be no fault of the deployment: vLLM may want what only a real GPU has. --verbose shows where."
_PLAN = "`vllm-kimi plan MODEL --gpu GPU` lists the layouts that fit."
_NODES = (
    f"A node has {GPUS_PER_NODE} GPUs. For more, give every node --nnodes, --node-rank and --master-addr, and all "
    "but the first --headless."
)
_TOO_LONG, _TOO_FULL = "estimated maximum model length", "No available memory|weights take|[Cc]annot auto-fit"
OUT_OF_MEMORY = f"{_TOO_LONG}|{_TOO_FULL}|KV cache is needed"
# The first match counts.
_FIXES = {
    r"^PluginError: vllm serve:|invalid (tool call|reasoning) parser": "`vllm serve --help=all` lists the flags.",
    r"^PluginError: (cannot read|.* is no file or folder)": "Name a folder, a config.json or a hub id.",
    r"Mock|[Mm]eta tensor|_OpNamespace|rehearsal has no answer": UNSURE,
    r"trust_remote_code|does not recognize this architecture|are not supported for now": (
        "This vLLM has no class of its own for the model, and a rehearsal runs no code of the checkpoint's. "
        "Try a newer vLLM."
    ),
    _TOO_LONG: ("Add --max-model-len=auto, lower --max-num-batched-tokens, or use more GPUs. " + _PLAN),
    _TOO_FULL: "Use more GPUs, or larger ones. " + _PLAN,
    r"World size|GPUs on one node": _NODES,
    r"\b[Rr]ay\b": "Install Ray on every node, or drop it. " + _NODES,
    r"\bDCP\b": "Drop --decode-context-parallel-size.",
    r"divisible|divide": "Choose another --tensor-parallel-size. " + _PLAN,
    r"(?i)moe.backend.*(not support|is not)|No .*MoE backend": (
        f"Drop --moe-backend and {BACKEND}=stock if you gave them. If not, drop the feature that the error names."
    ),
    r"(?i)attention backend|Selected backend": (
        "Drop --attention-backend, --block-size or --kv-cache-dtype, whichever the error names."
    ),
    r"(?i)speculative|\bMTP\b|dspark|eagle": "Drop --speculative-config, or name a draft that this checkpoint has.",
}


def fix_for(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    if fix := next((fix for pattern, fix in _FIXES.items() if re.search(pattern, text)), None):
        return fix
    if isinstance(error, PluginError):
        return "Change what the error names."
    integration = Path(__file__).parents[2] / "integration"
    if any(Path(frame.filename).is_relative_to(integration) for frame in traceback.extract_tb(error.__traceback__)):
        return f"Try {BACKEND}=stock, or drop the flag that the error names. If stock builds, report this as a bug."
    if not isinstance(error, ValueError | AssertionError | RuntimeError):
        return UNSURE
    return "vLLM refuses this. Drop the flag that the error names; --verbose shows where it was raised."
