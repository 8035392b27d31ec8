"""Say what a config's fields must be, so that an error can name the field.

The kernels' users have only torch and Triton, which rules out pydantic.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from vllm_kimi_plugin.errors import PluginError

Check = Callable[[Any, str], None]
"""Takes a value and its path in the config."""

MAX_SIZE = 2**26
_SHOWN = 60


def refusal(path: str, wanted: str, value: Any) -> PluginError:
    shown = json.dumps(value, default=str)
    return PluginError(f"the config's {path} must be {wanted}, and is {shown[:_SHOWN]}{'...' * (len(shown) > _SHOWN)}")


def kind(wanted: str, holds: Callable[[Any], object]) -> Check:
    def check(value: Any, path: str) -> None:
        if not holds(value):
            raise refusal(path, wanted, value)

    return check


def whole(least: int = 0, most: int = MAX_SIZE) -> Check:
    """Some exporters write 32.0."""
    return kind(
        f"a whole number from {least} to {most}",
        lambda value: type(value) in (int, float) and least <= value <= most and value == int(value),
    )


def one_of(*choices: str | bool) -> Check:
    return kind(
        f"one of {', '.join(map(json.dumps, choices))}",
        lambda value: isinstance(value, str | bool) and value in choices,
    )


NUMBER = kind(f"a number from 0 to {MAX_SIZE}", lambda value: type(value) in (int, float) and 0 <= value <= MAX_SIZE)
FLAG = kind("true or false", lambda value: isinstance(value, bool))
TEXT = kind("a string", lambda value: isinstance(value, str))
OBJECT = kind("an object", lambda value: isinstance(value, Mapping))
LIST = kind("a list", lambda value: isinstance(value, list | tuple))


def pattern(value: Any, path: str) -> None:
    """Check that the value is a module's name, or a regular expression after "re:"."""
    TEXT(value, path)
    if value.startswith("re:"):
        try:
            re.compile(value[3:])
        except (re.error, OverflowError, RecursionError) as error:
            raise refusal(path, f"a regular expression ({error})", value) from error


def list_of(item: Check, or_one: bool = False) -> Check:
    def check(value: Any, path: str) -> None:
        if or_one and not isinstance(value, list | tuple):
            return item(value, path)
        LIST(value, path)
        for index, one in enumerate(value):
            item(one, f"{path}[{index}]")

    return check


def map_of(item: Check, key: Check = TEXT) -> Check:
    def check(value: Any, path: str) -> None:
        OBJECT(value, path)
        for name, one in value.items():
            key(name, f"key in {path}")
            item(one, f"{path}.{name}")

    return check


def record(required: Collection[str] = (), never_null: Collection[str] = (), **fields: Check) -> Check:
    """Any other field may be absent or null. Those that are not listed may be anything."""

    def check(value: Any, path: str) -> None:
        OBJECT(value, path)
        for name, field in fields.items():
            inner = f"{path}.{name}".removeprefix(".")
            if name in required and name not in value:
                raise PluginError(f"the config lacks {inner}")
            if name in value and (value[name] is not None or name in required or name in never_null):
                field(value[name], inner)

    return check
