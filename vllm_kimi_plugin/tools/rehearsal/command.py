"""From the arguments of `vllm serve` to the engine's config, by vLLM's own code."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_api_server_args, validate_parsed_serve_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.rehearsal.checkpoint import names_code, stage

_DRAFTLESS_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix", "mtp")


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PluginError(f"vllm serve: {message}")


def make_parser() -> FlexibleArgumentParser:
    """vLLM loads its plugins here."""
    parser = _Parser(prog="vllm")
    make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    return parser


def parse(arguments: Sequence[str]) -> Namespace:
    parsed: Namespace = make_parser().parse_args(["serve", *arguments])
    if parsed.model_tag is not None:
        parsed.model = parsed.model_tag
    elif parsed.model == AsyncEngineArgs.model:
        raise PluginError("name the MODEL, as in `vllm-kimi rehearse --gpu h200 -- MODEL --tensor-parallel-size 8`")
    validate_parsed_serve_args(parsed)
    if not (parsed.tool_parser_plugin or parsed.reasoning_parser_plugin):
        validate_api_server_args(parsed)
    return parsed


def blind_spots(parsed: Namespace) -> Iterator[str]:
    """Yield what this command has that a rehearsal cannot show."""
    if "vllm_kimi_plugin.integration.patches.hooks" not in sys.modules:
        yield "what the plugin would do: vLLM did not load it. Check VLLM_PLUGINS, and that it is installed"
    if not parsed.trust_remote_code and names_code(parsed.hf_config_path or parsed.model):
        yield "whether it starts without --trust-remote-code: its config names code, which its tokenizer may need"
    if parsed.revision and not os.path.exists(os.path.expanduser(parsed.model)):
        yield f"revision {parsed.revision}: the config is that of the main branch"
    if parsed.tool_parser_plugin or parsed.reasoning_parser_plugin:
        yield "whether the parsers exist: their plugins are not run"
    if parsed.cpu_offload_gb or parsed.offload_group_size:
        yield "the offloading of weights: the share that the flags ask for is taken to leave the GPU"


def engine_config(parsed: Namespace, scratch: Path) -> Any:
    parsed.model = str(stage(parsed.hf_config_path or parsed.model, scratch))
    parsed.hf_config_path = parsed.tokenizer = None
    parsed.trust_remote_code, parsed.skip_tokenizer_init = False, True
    speculation = parsed.speculative_config or {}
    if speculation.get("model") not in (None, *_DRAFTLESS_METHODS):
        speculation["model"] = str(stage(speculation["model"], scratch))
    if parsed.spec_model not in (None, *_DRAFTLESS_METHODS):
        parsed.spec_model = str(stage(parsed.spec_model, scratch))
    # It needs the tokenizer. The patch stays, for a worker makes the config again for a draft.
    mock.patch("vllm.config.reasoning.ReasoningConfig.initialize_token_ids").start()
    # vLLM finds free ports for data parallelism by opening them.
    with mock.patch("vllm.config.parallel.get_open_ports_list", lambda count: list(range(1, count + 1))):
        arguments = AsyncEngineArgs.from_cli_args(parsed)
        return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=parsed.headless)
