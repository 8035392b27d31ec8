"""Parse the command line and report errors in one line."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from vllm_kimi_plugin import __version__
from vllm_kimi_plugin.cli import bench, check, compare, demo, plan, profile, rehearse, tables, tune
from vllm_kimi_plugin.cli import eval as evaluate
from vllm_kimi_plugin.errors import PluginError

_COMMANDS = {
    "demo": demo,
    "plan": plan,
    "rehearse": rehearse,
    "compare": compare,
    "check": check,
    "bench": bench,
    "tune": tune,
    "profile": profile,
    "eval": evaluate,
    "tables": tables,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-kimi", description="Tools of the vLLM plugin for Kimi and DeepSeek-V4.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        module.add_arguments(command)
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
