"""From the arguments of `vllm serve` to the engine's config, by vLLM's own code."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import yaml
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_api_server_args, validate_parsed_serve_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.storage import read_text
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


def _config_file(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the options in the file that `--config` names. vLLM's own errors for a bad file name no cause."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    if "--config" not in words:
        return {}
    if not (path := "".join(words[words.index("--config") + 1 :][:1])):
        raise PluginError("--config needs the name of a YAML file")
    try:
        options = yaml.safe_load(read_text(Path(path)))
    except (PluginError, OSError, yaml.YAMLError) as error:
        raise PluginError(f"--config {path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
        raise PluginError(f"--config {path} must hold options, one to a line, such as `tensor-parallel-size: 8`")
    return options


def warn_of_ignored_options(arguments: Sequence[str], parsed: Namespace) -> None:
    """vLLM drops a switch that a `--config` file sets to false, so that it keeps its default."""
    for name, value in _config_file(arguments).items():
        flag = name.replace("_", "-")
        is_off = getattr(parsed, flag.replace("-", "_"), False) is False
        if value is False and not is_off and f"--{flag}" not in arguments:
            logger.warning("vllm-kimi: vLLM ignores `%s: false` in --config. Write `no-%s: true`.", name, flag)


def parse(arguments: Sequence[str]) -> Namespace:
    """Parse and validate the arguments of `vllm serve` with vLLM's own parser."""
    _config_file(arguments)
    parsed: Namespace = make_parser().parse_args(["serve", *arguments])
    if parsed.model_tag is not None:
        parsed.model = parsed.model_tag
    elif parsed.model == AsyncEngineArgs.model:
        raise PluginError("name the MODEL, as in `vllm-kimi rehearse --gpu h200 -- MODEL --tensor-parallel-size 8`")
    try:
        validate_parsed_serve_args(parsed)
    except TypeError as error:  # That is how vLLM refuses a flag that needs another.
        raise PluginError(f"vllm serve: {error}") from error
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
