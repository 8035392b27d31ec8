"""Measurements that `auto` follows: the user's, from `vllm-kimi tune` or a first start, then those that ship."""

import glob
import json
import math
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any, NamedTuple

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels import REVISION
from vllm_kimi_plugin.kernels.config import MOST_DECODE_TOKENS, TOKEN_BUCKETS, Config, MoEConfig, Tile, parse_config
from vllm_kimi_plugin.kernels.schedule import AdaptiveSchedule, default_exact_tokens
from vllm_kimi_plugin.kernels.shapes import Activation, LinearShape, MoEShape, Shape
from vllm_kimi_plugin.settings import CHOICES, PRECISION, TRITON_BACKENDS, Backend
from vllm_kimi_plugin.storage import locked, read_bytes, set_aside, write_atomically

FORMAT_VERSION = 3
"""Version 2 has no exact configs and no variants. Version 1 also has no card, no races, and shorter configs."""
UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
"""What a file that is no profile may raise."""
_CARD = re.compile(r"\b(?:g?h\d{2,3}|mi\d{3}[ax])\b(?: (?:nvl|pcie)\b)?")
_LONGEST_GRID_AXIS = 2**16 - 1
"""The longest second axis of a CUDA grid."""
_LARGEST_TILE_FIELD = 1024
_LONGEST_MICROSECONDS = 1e12
REST_OF_A_LAYER = 120.0
"""Microseconds that a model's layer takes at least for its attention, dense GEMMs and all-reduces, by estimate."""
SHIPPED = Path(str(resources.files("vllm_kimi_plugin.tuning_tables"))) / "profiles"


Times = dict[int, dict[str, float]]
"""Microseconds by token count, then by contender. Each contender has a time at each count."""


class Measurement(NamedTuple):
    config: Config
    """The best for the FP8 reader."""
    microseconds: Mapping[str, float]
    """By contender: "adaptive", "w4a8", "fp8-compute", or a kernel of vLLM's."""
    exact_config: Config | None = None
    """The best for the exact reader, if `adaptive` was timed with that reader."""


@dataclass
class Profile:
    layers: dict[tuple[str, Shape], dict[int, Measurement]] = field(default_factory=dict)
    """By format and shape, then by token bucket."""
    outdated: set[tuple[str, Shape]] = field(default_factory=set)
    """Layers that were timed with other code of ours than would serve. Only the other contenders' times still hold."""
    races: dict[tuple[str, Shape, str], Times] = field(default_factory=dict)
    """Those of first starts, by format, shape and VLLM_KIMI_PRECISION."""
    outdated_races: set[tuple[str, Shape, str]] = field(default_factory=set)
    variants: dict[tuple[Any, ...], str | None] = field(default_factory=dict, compare=False)
    """For a key of `layers` or `races`, which machine code of our kernels was timed. AMD has only one, and None."""

    def measurements_of(self, layer: tuple[str, Shape], variant: str | None) -> dict[int, Measurement]:
        """Return the layer's buckets, for adding to. Those of another variant are dropped, since the two do not mix."""
        if self.variants.get(layer) not in (None, variant):
            del self.layers[layer]
        self.variants[layer] = variant
        return self.layers.setdefault(layer, {})

    def without_our_times(self, races_too: bool) -> "Profile":
        """Return a copy in which `tune`'s times of our kernels decide nothing, and perhaps a first start's."""
        races = set(self.races) if races_too else self.outdated_races
        return replace(self, outdated=set(self.layers), outdated_races=races)

    def tuned_times(self, number_format: str, shape: Shape) -> Times:
        """Empty until every bucket is measured."""
        buckets = self.layers.get((number_format, shape), {})
        if len(buckets) < len(TOKEN_BUCKETS):
            return {}
        void = TRITON_BACKENDS if (number_format, shape) in self.outdated else ()
        times = [measurement.microseconds for measurement in buckets.values()]
        names = [name for name in times[0] if name not in void and all(name in one for one in times)]
        return {tokens: {name: one.microseconds[name] for name in names} for tokens, one in buckets.items()}

    def raced_times(self, number_format: str, shape: Shape, precision: str) -> Times:
        """Return the times of a first start that still hold."""
        race = number_format, shape, precision
        void = TRITON_BACKENDS if race in self.outdated_races else ()
        times = self.races.get(race, {})
        return {tokens: {name: one[name] for name in one if name not in void} for tokens, one in times.items()}

    def ranking(self, number_format: str, shape: Shape) -> list[str]:
        """Fastest first. Empty until a race is complete."""
        names = fastest_first(self.tuned_times(number_format, shape))
        return names if is_contested(names) else []

    def _current(self, number_format: str, shape: Shape) -> dict[int, Measurement]:
        return {} if (number_format, shape) in self.outdated else self.layers.get((number_format, shape), {})

    def exact_tokens(self, number_format: str, shape: Shape) -> int:
        """Return the largest batch that `adaptive` reads exactly: the default, moved as little as the times ask."""
        timed = {n: one for n, one in self._current(number_format, shape).items() if Backend.ADAPTIVE in one[1]}
        switch = max([default_exact_tokens(number_format, shape), *(n for n in timed if timed[n].exact_config)])
        switch = min([switch, *(n // 2 for n in timed if n <= switch and not timed[n].exact_config)])
        return max(switch, fewest_exact_tokens(number_format, shape))

    def schedule(self, number_format: str, shape: Shape, defaults: Sequence[Any]) -> tuple[Any, ...]:
        """`defaults` are those of w4a8 or of `adaptive`."""
        buckets = self._current(number_format, shape)
        if isinstance(defaults, AdaptiveSchedule):
            exact = _overriding(defaults.exact, {tokens: one.exact_config for tokens, one in buckets.items()})
            fp8 = self.schedule(number_format, shape, defaults.fp8)
            return AdaptiveSchedule(exact, fp8, self.exact_tokens(number_format, shape))
        return _overriding(defaults, {tokens: one.config for tokens, one in buckets.items()})


def _overriding(defaults: Sequence[Config], tuned: Mapping[int, Config | None]) -> tuple[Config, ...]:
    return tuple(tuned.get(tokens) or default for tokens, default in zip(TOKEN_BUCKETS, defaults, strict=True))


def fewest_exact_tokens(number_format: str, shape: Shape) -> int:
    """Return the lowest switch that a measurement may set, so that decoding is never rounded for the sake of speed."""
    return min(MOST_DECODE_TOKENS, default_exact_tokens(number_format, shape))


def mean_times(times: Times) -> dict[str, float]:
    """Return geometric means, in which a token count weighs as much as its fastest kernel's share of a model's layer.

    So a few microseconds at one token count for little, whether they are won or lost.
    """
    timed = [one for one in times.values() if one]
    shares = [min(one.values()) / (min(one.values()) + REST_OF_A_LAYER) for one in timed]
    names = timed[0] if timed else ()
    return {name: math.exp(statistics.fmean([math.log(one[name]) for one in timed], shares)) for name in names}


def fastest_first(times: Times) -> list[str]:
    means = mean_times(times)
    return sorted(means, key=means.__getitem__)


def variant_for(gpu: Gpu) -> str | None:
    """Name the machine code of our kernels that this process would run."""
    if gpu.arch.is_amd:
        return None
    from vllm_kimi_plugin.kernels.hopper.assemblers import hopper_variant  # Planning seldom needs Triton.

    return hopper_variant()


def is_contested(names: Iterable[str]) -> bool:
    """Return whether there are two contenders or more. `tune` times w4a8 beside `adaptive`, which is no race."""
    return len({Backend.ADAPTIVE if name == Backend.W4A8 else name for name in names}) > 1


def card_of(device_name: str) -> str | None:
    """Such as "h100-nvl" or "mi325x". torch, NVML and AMD SMI each spell the rest of a name in their own way."""
    found = _CARD.search(re.sub(r"[\W_]+", " ", device_name.lower()))
    return found[0].replace(" ", "-") if found else None


@cache
def _versions() -> dict[str, str]:
    # ROCm builds of Triton go by other names, and a bare test machine has no vLLM.
    names = ("torch", "triton", "triton-rocm", "pytorch-triton-rocm", "vllm")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def installed_versions() -> dict[str, str]:
    """Return the versions that a profile depends on. They are read once, since that takes tens of milliseconds."""
    return dict(_versions())


def key_of(gpu: Gpu, device_name: str = "", revision: int = REVISION) -> dict[str, Any]:
    """Return what a profile's times depend on: the GPU, the kernels' revision and the libraries' versions."""
    key = {"arch": gpu.arch.name, "kernel_revision": revision, "units": gpu.units, "versions": installed_versions()}
    return {**key, "card": card} if (card := card_of(device_name)) else key


def _prefix(key: Mapping[str, Any]) -> str:
    return "-".join(str(key[name]) for name in ("arch", "units", "card") if name in key)


def path_for(folder: Path, key: Mapping[str, Any]) -> Path:
    versions = "-".join(f"{name}{version}" for name, version in key["versions"].items())
    return folder / "profiles" / f"{_prefix(key)}-r{key['kernel_revision']}-{versions}.json"


def profile_path(folder: Path, gpu: Gpu, revision: int = REVISION, device_name: str = "") -> Path:
    """Return a profile's path. One that names no card counts for every card with that architecture and those units."""
    return path_for(folder, key_of(gpu, device_name, revision))


def to_json(key: Mapping[str, Any], profile: Profile) -> str:
    rows = [
        {"format": name, "shape": shape, "tokens": tokens, "config": config, "us": times, "exact_config": exact}
        | {"variant": profile.variants.get((name, shape))}
        for (name, shape), buckets in profile.layers.items()
        for tokens, (config, times, exact) in buckets.items()
    ]
    races = [
        {"format": name, "shape": shape, "precision": precision, "us": times}
        | {"variant": profile.variants.get((name, shape, precision))}
        for (name, shape, precision), times in profile.races.items()
    ]
    return json.dumps({"version": FORMAT_VERSION, **key, "measurements": rows, "races": races})


def suits(config: Config, shape: Shape, tokens: int) -> bool:
    """Return whether the kernels can run this config on that shape and batch."""
    if isinstance(shape, LinearShape):
        if not isinstance(config, Tile) or not config.is_valid():
            return False
        is_capped = config.max_registers is None or (type(config.max_registers) is int and config.max_registers > 0)
        return is_capped and max(filter(None, config)) <= _LARGEST_TILE_FIELD and config.fits(*shape.padded)
    if not isinstance(config, MoEConfig) or {type(config.fused_sum), type(config.unsorted)} != {bool}:
        return False
    if not (suits(config.gate_up, shape.gate_up, tokens) and suits(config.down, shape.down, tokens)):
        return False
    return not config.unsorted or (config.down.stacks_splits and tokens * shape.top_k <= _LONGEST_GRID_AXIS)


def _parse_shape(sizes: Sequence[Any]) -> Shape:
    if len(sizes) == len(LinearShape._fields):
        return LinearShape(*sizes)
    experts, top_k, hidden, intermediate, activation, ranks = sizes
    return MoEShape(experts, top_k, hidden, intermediate, Activation(*activation), ranks)


def _check_times(tokens: int, microseconds: Mapping[str, float]) -> None:
    are_times = all(type(time) in (int, float) and 0 < time < _LONGEST_MICROSECONDS for time in microseconds.values())
    if type(tokens) is not int or tokens not in TOKEN_BUCKETS or not are_times:
        raise ValueError("a token count or a time is out of range")


def _parse_row(row: Mapping[str, Any]) -> tuple[Shape, Measurement]:
    shape, config = _parse_shape(row["shape"]), parse_config(row["config"])
    exact_config = None if row.get("exact_config") is None else parse_config(row["exact_config"])
    for one in (config, exact_config or config):
        if not suits(one, shape, row["tokens"]):
            raise ValueError(f"{one} does not suit {shape}")
    if isinstance(exact_config, MoEConfig) and exact_config.fused_sum:
        raise ValueError("an exact config has the fused sum, which rounds")
    _check_times(row["tokens"], row["us"])
    return shape, Measurement(config, row["us"], exact_config)


def _parse_race(race: Mapping[str, Any]) -> Times:
    times = {int(tokens): microseconds for tokens, microseconds in race["us"].items()}
    for tokens, microseconds in times.items():
        _check_times(tokens, microseconds)
    if len(set(map(frozenset, times.values()))) != 1 or race["precision"] not in CHOICES[PRECISION]:
        raise ValueError("a race lacks times, or has an unknown precision")
    return times


def _parse_variant(record: Mapping[str, Any]) -> str | None:
    if not isinstance(variant := record.get("variant"), str | None):
        raise ValueError(f"a variant is {variant!r}")
    return variant


def parse_profile(stored: Mapping[str, Any], key: Mapping[str, Any]) -> Profile:
    """Raises one of UNREADABLE if it is corrupt or was measured with anything but `key`."""
    if stored["version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"its version is {stored['version']}, and the newest known here is {FORMAT_VERSION}")
    for name, value in key.items():
        if stored[name] != value:
            raise ValueError(f"its {name} is {stored[name]}, not {value}")
    profile = Profile()
    for row in stored["measurements"]:
        shape, measurement = _parse_row(row)
        profile.measurements_of((row["format"], shape), _parse_variant(row))[row["tokens"]] = measurement
    for race in stored.get("races", ()):
        raced = race["format"], _parse_shape(race["shape"]), race["precision"]
        profile.races[raced], profile.variants[raced] = _parse_race(race), _parse_variant(race)
    if stored["kernel_revision"] != REVISION:
        profile.outdated.update(profile.layers)
        profile.outdated_races.update(profile.races)
    return profile


def read_profile(path: Path, key: Mapping[str, Any]) -> Profile:
    """Empty, with a warning, if the file is corrupt or was measured with anything but `key`."""
    try:
        return parse_profile(json.loads(read_bytes(path)), key)
    except UNREADABLE as error:
        logger.warning(
            "vllm-kimi: ignoring the profile %s (%s: %s). Run `vllm-kimi tune`.", path, type(error).__name__, error
        )
        return Profile()


def user_profile(folder: Path, gpu: Gpu, device_name: str = "") -> Profile:
    """Return what was measured on this GPU with these versions, or an empty profile if nothing was."""
    key = key_of(gpu, device_name)
    path = path_for(folder, key)
    # Reading one for other versions yields only the warning that says so.
    found = {path.parent / name for name in glob.glob(f"{_prefix(key)}-r*.json", root_dir=path.parent)}
    others = sorted(found - {profile_path(folder, gpu, revision, device_name) for revision in range(1, REVISION)})
    return read_profile(path if path in others else others[-1], key) if others else Profile()


@contextmanager
def updating(folder: Path, key: Mapping[str, Any]) -> Iterator[Profile]:
    """Other GPUs may be measuring other layers into the same file. One that cannot be read is set aside."""
    path = path_for(folder, key)
    with locked(path):
        profile = read_profile(path, key) if path.exists() else Profile()
        if path.exists() and not (profile.layers or profile.races):
            logger.warning("vllm-kimi: the profile that was there is now %s", set_aside(path))
        yield profile
        write_atomically(path, to_json(key, profile))


def record_race(folder: Path, gpu: Gpu, device_name: str, race: tuple[str, Shape, str], times: Times) -> None:
    """Add the times of a first start's race to this GPU's stored profile."""
    with updating(folder, key_of(gpu, device_name)) as profile:
        profile.races[race], profile.variants[race] = times, variant_for(gpu)


def _shipped_profiles(gpu: Gpu, device_name: str) -> Iterator[Profile]:
    # Those that name the card come last, and so win.
    for card in dict.fromkeys((None, card_of(device_name))):
        for path in sorted(SHIPPED.glob(f"{gpu.arch.name}-*.json")):
            if card_of(path.name) == card:
                yield read_profile(path, {"arch": gpu.arch.name, "kernel_revision": REVISION})


def _earlier_profiles(folder: Path, gpu: Gpu, device_names: Sequence[str]) -> Iterator[Profile]:
    for key in (key_of(gpu, name, revision) for revision in range(1, REVISION) for name in device_names):
        if os.path.exists(path := path_for(folder, key)):
            yield read_profile(path, key)


def _void_other_variants(profile: Profile, gpu: Gpu) -> None:
    if not any(profile.variants.values()):
        return
    serving = variant_for(gpu)
    others = {key: variant for key, variant in profile.variants.items() if variant and variant != serving}
    profile.outdated |= {layer for layer in profile.layers if layer in others}
    profile.outdated_races |= {race for race in profile.races if race in others}
    if others:
        logger.warning(
            'vllm-kimi: the profile timed the plugin\'s kernels as "%s", and here they run as "%s". Those times decide '
            "nothing. A first start repeats its own race, and `vllm-kimi tune` replaces the tuned layers.",
            min(others.values()), serving,
        )  # fmt: skip


def load_profile(folder: Path, gpu: Gpu, device_name: str = "") -> Profile:
    names = ("", device_name) if card_of(device_name) else ("",)
    # Once there is one for these versions, those for others are not worth a warning.
    current = [name for name in names if os.path.exists(profile_path(folder, gpu, device_name=name))] or names
    users = (user_profile(folder, gpu, name) for name in current)
    merged = Profile()
    for profile in (*_earlier_profiles(folder, gpu, names), *_shipped_profiles(gpu, device_name), *users):
        merged.layers.update(profile.layers)
        merged.races.update(profile.races)
        merged.variants.update(profile.variants)
        merged.outdated = merged.outdated - profile.layers.keys() | profile.outdated
        merged.outdated_races = merged.outdated_races - profile.races.keys() | profile.outdated_races
    if merged.outdated:
        logger.warning(
            "vllm-kimi: the plugin's kernels have changed since they were tuned, so their times decide nothing. "
            "Run `vllm-kimi tune`."
        )
    _void_other_variants(merged, gpu)
    return merged
