"""Measurements that `auto` follows: the user's from `vllm-kimi tune`, then those that ship."""

import json
import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata, resources
from pathlib import Path
from typing import Any, NamedTuple

from vllm_kimi_plugin.hardware import Gpu
from vllm_kimi_plugin.kernels import REVISION
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, Config, MoEConfig, Tile, parse_config
from vllm_kimi_plugin.kernels.shapes import Activation, LinearShape, MoEShape, Shape
from vllm_kimi_plugin.settings import Backend
from vllm_kimi_plugin.storage import locked, write_atomically

FORMAT_VERSION = 2
"""Version 1 has shorter configs, and `parse_config` gives the missing fields their defaults."""
_MOST_UNSORTED_SLOTS = 2**16 - 1
"""The longest second axis of a CUDA grid."""
SHIPPED = Path(str(resources.files("vllm_kimi_plugin.tuning_tables"))) / "profiles"

logger = logging.getLogger("vllm.kimi_plugin")


class Measurement(NamedTuple):
    config: Config
    """The best for w4a8."""
    microseconds: Mapping[str, float]
    """By contender: "w4a8", "fp8-compute", or a kernel of vLLM's."""


@dataclass
class Profile:
    layers: dict[tuple[str, Shape], dict[int, Measurement]] = field(default_factory=dict)
    """By format and shape, then by token bucket."""
    outdated: set[tuple[str, Shape]] = field(default_factory=set)
    """Layers that were timed with earlier kernels of ours. Only the other contenders' times still hold."""

    def ranking(self, number_format: str, shape: Shape) -> list[str]:
        """Fastest first, by the geometric mean over the buckets. Empty until a race is complete."""
        buckets = self.layers.get((number_format, shape), {})
        if len(buckets) < len(TOKEN_BUCKETS):
            return []
        times = [measurement.microseconds for measurement in buckets.values()]
        names = [name for name in times[0] if all(name in one for one in times)]
        if (number_format, shape) in self.outdated:
            names = [name for name in names if name != Backend.W4A8]
        return (
            sorted(names, key=lambda name: statistics.geometric_mean(one[name] for one in times)) if names[1:] else []
        )

    def schedule(self, number_format: str, shape: Shape, defaults: Sequence[Any]) -> tuple[Any, ...]:
        buckets = {} if (number_format, shape) in self.outdated else self.layers.get((number_format, shape), {})
        pairs = zip(TOKEN_BUCKETS, defaults, strict=True)
        return tuple(buckets[tokens].config if tokens in buckets else default for tokens, default in pairs)


def installed_versions() -> dict[str, str]:
    # ROCm builds of Triton go by other names, and a bare test machine has no vLLM.
    names = ("torch", "triton", "triton-rocm", "pytorch-triton-rocm", "vllm")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _key(gpu: Gpu) -> dict[str, Any]:
    return {"arch": gpu.arch.name, "kernel_revision": REVISION, "units": gpu.units, "versions": installed_versions()}


def profile_path(folder: Path, gpu: Gpu, revision: int = REVISION) -> Path:
    versions = "-".join(f"{name}{version}" for name, version in installed_versions().items())
    return folder / "profiles" / f"{gpu.arch.name}-{gpu.units}-r{revision}-{versions}.json"


def save_profile(folder: Path, gpu: Gpu, profile: Profile) -> None:
    rows = [
        {"format": name, "shape": shape, "tokens": tokens, "config": config, "us": microseconds}
        for (name, shape), buckets in profile.layers.items()
        for tokens, (config, microseconds) in buckets.items()
    ]
    write_atomically(
        profile_path(folder, gpu), json.dumps({"version": FORMAT_VERSION, **_key(gpu), "measurements": rows})
    )


def suits(config: Config, shape: Shape, tokens: int) -> bool:
    """Whether the kernels can run it."""
    if isinstance(shape, LinearShape):
        return isinstance(config, Tile) and config.is_valid() and config.fits(*shape.padded)
    if not isinstance(config, MoEConfig):
        return False
    if not (suits(config.gate_up, shape.gate_up, tokens) and suits(config.down, shape.down, tokens)):
        return False
    return not config.unsorted or (config.down.stacks_splits and tokens * shape.top_k <= _MOST_UNSORTED_SLOTS)


def _parse_row(row: Mapping[str, Any]) -> tuple[Shape, Measurement]:
    sizes, config = row["shape"], parse_config(row["config"])
    shape: Shape
    if isinstance(config, MoEConfig):
        experts, top_k, hidden, intermediate, activation, ranks = sizes
        shape = MoEShape(experts, top_k, hidden, intermediate, Activation(*activation), ranks)
    else:
        shape = LinearShape(*sizes)
    if not suits(config, shape, row["tokens"]):
        raise ValueError(f"{config} does not suit {shape}")
    if row["tokens"] not in TOKEN_BUCKETS or not all(0 < time < math.inf for time in row["us"].values()):
        raise ValueError("a token count or a time is out of range")
    return shape, Measurement(config, row["us"])


def read_profile(path: Path, key: Mapping[str, Any]) -> Profile:
    """Empty, with a warning, if the file is corrupt or was measured with anything but `key`."""
    profile = Profile()
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"its version is {stored['version']}, and the newest known here is {FORMAT_VERSION}")
        for name, value in key.items():
            if stored[name] != value:
                raise ValueError(f"its {name} is {stored[name]}, not {value}")
        for row in stored["measurements"]:
            shape, measurement = _parse_row(row)
            profile.layers.setdefault((row["format"], shape), {})[row["tokens"]] = measurement
        if stored["kernel_revision"] != REVISION:
            profile.outdated.update(profile.layers)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        logger.warning(
            "vllm-kimi: ignoring the profile %s (%s: %s). Run `vllm-kimi tune`.", path, type(error).__name__, error
        )
        return Profile()
    return profile


def user_profile(folder: Path, gpu: Gpu) -> Profile:
    path = profile_path(folder, gpu)
    # Reading one for other versions yields only the warning that says so.
    found = set(path.parent.glob(f"{gpu.arch.name}-{gpu.units}-*.json"))
    others = sorted(found - {profile_path(folder, gpu, revision) for revision in range(1, REVISION)})
    return read_profile(path if path in others else others[-1], _key(gpu)) if others else Profile()


def record_measurement(folder: Path, gpu: Gpu, name: str, shape: Shape, tokens: int, measurement: Measurement) -> None:
    """Other GPUs of this machine may be tuning other layers into the same file."""
    path = profile_path(folder, gpu)
    with locked(path):
        profile = read_profile(path, _key(gpu)) if path.exists() else Profile()
        if path.exists() and not profile.layers:
            path.replace(path.with_suffix(".ignored"))
        profile.layers.setdefault((name, shape), {})[tokens] = measurement
        save_profile(folder, gpu, profile)


def _shipped_profiles(gpu: Gpu) -> Iterator[Profile]:
    for path in sorted(SHIPPED.glob(f"{gpu.arch.name}-*.json")):
        yield read_profile(path, {"arch": gpu.arch.name, "kernel_revision": REVISION})


def _earlier_profiles(folder: Path, gpu: Gpu) -> Iterator[Profile]:
    for revision in range(1, REVISION):
        if (path := profile_path(folder, gpu, revision)).exists():
            yield read_profile(path, {**_key(gpu), "kernel_revision": revision})


def load_profile(folder: Path, gpu: Gpu) -> Profile:
    merged = Profile()
    for profile in (*_earlier_profiles(folder, gpu), *_shipped_profiles(gpu), user_profile(folder, gpu)):
        merged.layers.update(profile.layers)
        merged.outdated = merged.outdated - profile.layers.keys() | profile.outdated
    if merged.outdated:
        logger.warning(
            "vllm-kimi: w4a8 has changed since it was tuned, so those times decide nothing. Run `vllm-kimi tune`."
        )
    return merged
