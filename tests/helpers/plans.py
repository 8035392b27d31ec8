"""Hold a plan to what vLLM makes of its commands."""

import json
import shlex

import pytest

from tests.helpers.fakes import quantization
from tests.helpers.models.configs import EAGLE3_MLA, K3_DSPARK
from tests.helpers.rehearsal.configs import write
from tests.helpers.rehearsal.stage import rehearse
from vllm_kimi_plugin.tools.catalog import CATALOG

_DRAFTS = {"eagle3": EAGLE3_MLA, "dspark": K3_DSPARK}
_SPECULATION = "--speculative-config="


def _with_local_draft(word, folder):
    config = json.loads(word.removeprefix(_SPECULATION)) if word.startswith(_SPECULATION) else {}
    if "model" not in config:
        return word
    draft = write(folder / config["model"], {"config.json": _DRAFTS[config["method"]]})
    return _SPECULATION + json.dumps({**config, "model": str(draft)})


def rehearse_command(gpu, command, folder):
    words = shlex.split(command)
    start = words.index("vllm")
    arguments = [_with_local_draft(word, folder) for word in words[start + 2 :]]
    return rehearse(gpu, *arguments, **dict(word.split("=") for word in words[:start]))


def faults_of(plan, folder, nodes=slice(-1, None), tolerance=0.02):
    """By default only the last node's command is rehearsed."""
    if not plan["commands"]:
        return [f"no command: {plan['why_not']}"]
    faults = []
    for command in plan["commands"][nodes]:
        report = rehearse_command(plan["gpu"], command, folder)
        if not report.starts:
            faults.append(f"{report.error}: {command}")
            continue
        found = {
            "block_size": report.block_size,
            "kv_cache_tokens": pytest.approx(report.kv_cache_tokens, rel=tolerance),
            "max_model_len": pytest.approx(report.max_model_len, rel=tolerance),
            "concurrent_requests": pytest.approx(report.max_concurrency, rel=tolerance),
        }
        faults += [f"{key} {plan[key]} is not {value}: {command}" for key, value in found.items() if plan[key] != value]
        # A server warns of emulated experts, which is no fault where the plan names that kernel too.
        is_emulated = "emulation" in str(plan["moe_kernel"]).lower()
        foreseen = "lowers precision", *["experts run on vLLM's slow emulation"] * is_emulated
        faults += [f"{line}: {command}" for line in report.warnings if not any(words in line for words in foreseen)]
    return faults


def write_model(folder, name="v4", dialect="fp8", **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({**CATALOG[name], "quantization_config": quantization.CONFIGS[dialect], **changes}, indent=1)
    )
    return folder


def parse_with_vllm(command):
    from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    words = shlex.split(command)
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(words[words.index("serve") + 1 :])
    validate_parsed_serve_args(arguments)
    assert arguments.tool_call_parser in (None, *ToolParserManager.list_registered())
    assert arguments.reasoning_parser in ("", *ReasoningParserManager.list_registered())
    return arguments
