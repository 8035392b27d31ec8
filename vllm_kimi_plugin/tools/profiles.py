"""Record `tune`'s measurements, list the profiles of a data folder, and carry them to another."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import ARCHITECTURES, Gpu
from vllm_kimi_plugin.kernels import REVISION
from vllm_kimi_plugin.kernels.shapes import Shape
from vllm_kimi_plugin.storage import read_bytes, read_text, write_atomically
from vllm_kimi_plugin.tuning.profile import (
    UNREADABLE,
    Measurement,
    Profile,
    card_of,
    installed_versions,
    key_of,
    parse_profile,
    path_for,
    to_json,
    updating,
    variant_for,
)

FORMAT_VERSION = 1
"""Of an exported file. The profiles in it keep their own."""
_WORD = re.compile(r"[\w.+!-]{1,64}", re.ASCII)


class Stored(NamedTuple):
    content: Mapping[str, Any]
    key: dict[str, Any]
    profile: Profile

    @property
    def objection(self) -> str | None:
        """Why a server here, on the GPU that it names, would not follow all of it."""
        if self.key["versions"] != installed_versions():
            return "it is for other versions"
        if self.key["kernel_revision"] != REVISION:
            return "it is for other kernels of the plugin's"
        others = {name for name in self.profile.variants.values() if name and name != self.serving_variant}
        return f'it timed the kernels as "{min(others)}"' if others else None

    @property
    def serving_variant(self) -> str | None:
        return variant_for(Gpu(ARCHITECTURES[self.key["arch"]], self.key["units"]))


def _parse(content: Mapping[str, Any]) -> Stored:
    """The key becomes a file's name, so it is held to what a key can be."""
    key = {name: content[name] for name in ("arch", "kernel_revision", "units", "versions")}
    if key["arch"] not in ARCHITECTURES:
        raise ValueError(f"its arch is {key['arch']!r}")
    if not all(type(key[name]) is int and 0 < key[name] < 2**16 for name in ("kernel_revision", "units")):
        raise ValueError("its units or its kernel revision are out of range")
    if not all(_WORD.fullmatch(word) for pair in key["versions"].items() for word in pair):
        raise ValueError(f"its versions are {key['versions']!r}")
    if key["versions"] == installed_versions():
        key["versions"] = installed_versions()  # In the order of the file's name, which a JSON tool may have changed.
    if "card" in content:
        if card_of(content["card"]) != content["card"]:
            raise ValueError(f"its card is {content['card']!r}")
        key["card"] = content["card"]
    return Stored(content, key, parse_profile(content, {}))


def _explained(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def stored_profiles(folder: Path) -> Iterator[tuple[Path, Stored | str]]:
    """For a file that cannot be read, the reason."""
    for path in sorted((folder / "profiles").glob("*.json")):
        try:
            yield path, _parse(json.loads(read_bytes(path)))
        except UNREADABLE as error:
            yield path, _explained(error)


def export_profiles(profiles: list[Stored], path: Path) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, "profiles": [one.content for one in profiles]}))


def read_export(path: Path) -> list[Stored]:
    """An exported file, or a single profile."""
    text = read_text(path)
    try:
        content = json.loads(text)
        if "profiles" not in content:
            return [_parse(content)]
        if content["version"] != FORMAT_VERSION:
            raise ValueError(f"its version is {content['version']}, and the newest known here is {FORMAT_VERSION}")
        return [_parse(one) for one in content["profiles"]]
    except UNREADABLE as error:
        raise PluginError(f"{path} holds no valid profiles, so nothing was imported: {_explained(error)}") from error


def import_profile(folder: Path, stored: Stored) -> tuple[Path, str]:
    """Return the file, and what became of it. The imported measurements replace the same ones, and the others stay.

    One that timed the variant which serves here is never replaced by one that timed another.
    """
    path = path_for(folder, stored.key)
    if stored.key["kernel_revision"] != REVISION:
        if path.exists():
            return path, "kept"  # The release that wrote it may still read it.
        write_atomically(path, json.dumps(stored.content))
        return path, "added"
    outcome = "merged" if path.exists() else "added"
    with updating(folder, stored.key) as profile:
        for key, variant in stored.profile.variants.items():
            if key in profile.variants and variant != profile.variants[key] == stored.serving_variant:
                continue
            if key in stored.profile.races:
                profile.races[key], profile.variants[key] = stored.profile.races[key], variant
            else:
                profile.measurements_of(key, variant).update(stored.profile.layers[key])
    return path, outcome


def export_folder(folder: Path, target: Path) -> dict[Path, Stored]:
    """Write every readable profile of a data folder to one file, and return them."""
    found = dict(stored_profiles(folder))
    readable = {path: stored for path, stored in found.items() if isinstance(stored, Stored)}
    if not readable:
        raise PluginError(f"{folder} has no profile to export. A first start or `vllm-kimi tune` makes one.")
    if target.resolve() in map(Path.resolve, found):
        raise PluginError(f"{target} is one of the profiles; export them to another file")
    export_profiles(list(readable.values()), target)
    for path in sorted(found.keys() - readable.keys()):
        print(f"vllm-kimi: left out {path}: {found[path]}", file=sys.stderr)
    return readable


def save_profile(folder: Path, gpu: Gpu, profile: Profile, device_name: str = "") -> None:
    """Write a profile as this GPU's, in place of any that the folder has."""
    key = key_of(gpu, device_name)
    write_atomically(path_for(folder, key), to_json(key, profile))


def record_measurement(
    folder: Path, gpu: Gpu, name: str, shape: Shape, tokens: int, measurement: Measurement, device_name: str = ""
) -> None:
    """Add one measurement to this GPU's stored profile."""
    with updating(folder, key_of(gpu, device_name)) as profile:
        profile.measurements_of((name, shape), variant_for(gpu))[tokens] = measurement
