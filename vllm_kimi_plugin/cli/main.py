"""Parse the command line and report errors in one line."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from vllm_kimi_plugin import __version__
from vllm_kimi_plugin.cli.arguments import add_command
from vllm_kimi_plugin.errors import PluginError

_NAMES = ("demo", "plan", "rehearse", "compare", "check", "bench", "tune", "profile", "eval", "tables")
_COMMANDS = {name: import_module(f"vllm_kimi_plugin.cli.{name}") for name in _NAMES}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-kimi", description="Tools of the vLLM plugin for Kimi and DeepSeek-V4.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(json=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(add_command(commands, name, module.__doc__))
    return parser


def _drop_output() -> None:
    """Python would try to write it once more on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Being terminated, or losing the terminal, cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        status = int(_COMMANDS[arguments.command].run(arguments))
        print(end="", flush=True)
        return status
    except BrokenPipeError:
        _drop_output()  # The reader, such as `head`, has left.
        return 128 + signal.SIGPIPE
    except OSError as error:
        try:
            print(end="", flush=True)
        except OSError:
            _drop_output()
            error.filename = "standard output"
        print(f"vllm-kimi: {error}", file=sys.stderr)
        return 1
    except PluginError as error:
        print(f"vllm-kimi: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("vllm-kimi: interrupted", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
