"""What `demo` shows both with and without `--chat`."""

from collections.abc import Iterable

from vllm_kimi_plugin.cli.output import progress


def waiting_bar(seconds: range) -> Iterable[int]:
    return progress(seconds, "Seconds until giving up on vllm serve")


def print_choices(choices: list[dict[str, str]]) -> None:
    for choice in choices:
        print("{kind}: format={format} backend={backend} ({why})".format(**choice))
