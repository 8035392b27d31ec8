"""Checkpoints written by GPTQModel, AutoGPTQ, AutoAWQ and AutoRound, which all store `qweight`, `scales` and `qzeros`.

Their configs state the settings once, and then override them for modules that they match by name.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vllm_kimi_plugin.formats import INT4_FP16, INT4_ZP
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Packing, Scheme, Uncovered, with_groups
from vllm_kimi_plugin.formats.int4 import GROUP_SIZES

SOURCES = GPTQ, AWQ, AUTO_ROUND = "gptq", "awq", "auto-round"
AUTO_ROUND_V2 = "auto_round", "auto_round:gptqmodel"
"""Packings that AutoRound writes for zero points, and that vLLM refuses."""

_PACKINGS = {
    GPTQ: {"gptq": Packing.GPTQ, "gptq_v2": Packing.GPTQ_V2},
    AWQ: {"gemm": Packing.AWQ},
    AUTO_ROUND: {"auto_round:auto_gptq": Packing.GPTQ, "auto_round:auto_awq": Packing.AWQ}
    | dict.fromkeys(AUTO_ROUND_V2, Packing.GPTQ_V2),
}
_PACKING_FIELDS = {GPTQ: ("checkpoint_format", "format"), AWQ: ("version", "format"), AUTO_ROUND: ("packing_format",)}
_USUAL = {"data_type": "int", "pack_dtype": "int32", "desc_act": False, "is_marlin_format": False, "rotation": None}
Names = Sequence[str]
_EXPERT = re.compile(r"(.*experts)\W+(\d+)")


def classify(source: str, settings: Mapping[str, Any]) -> Scheme | None:
    """Return the scheme of a module with these settings, which are the config's with its own overrides on top."""
    bits, size = settings.get("bits") or settings["w_bit"], settings.get("group_size") or settings.get("q_group_size")
    if bits >= 16:
        return None
    has_zero_points = settings.get("zero_point") is not False if source == AWQ else settings.get("sym") is False
    field = next(filter(settings.get, _PACKING_FIELDS[source]), None)
    packing = _PACKINGS[source].get(settings[field].lower()) if field else next(iter(_PACKINGS[source].values()))
    others = [name for name, usual in _USUAL.items() if (settings.get(name) or usual) != usual]
    others += [str(field)] * (packing is None)
    if others or bits != 4 or size not in GROUP_SIZES:
        cause = f"bits={bits}" if bits != 4 else f"group_size={size}"
        cause = f"{others[0]}={settings[others[0]]}" if others else cause
        name = f"{settings.get('data_type') or 'int'}{bits:g}"
        scheme = Uncovered(name, f"the kernels do not take {cause}", bits, source)
        return with_groups(scheme, None if isinstance(size, list | tuple) else size, has_zero_points=True)
    return Dialect(
        (INT4_ZP if has_zero_points else INT4_FP16)[size], source, "qweight", "int32", "scales",
        unused=("g_idx",) if has_zero_points else ("g_idx", "qzeros"),
        zero_points="qzeros" if has_zero_points else None, packing=packing,
    )  # fmt: skip


def _flat(names: Any) -> list[str]:
    return names.split(",") if isinstance(names, str) else [name for one in names or () for name in _flat(one)]


def _as_wholes(names: Names) -> Names:
    return [re.sub(r"(?<=\.experts)\..*", "", name) for name in names]


@lru_cache(4)
def _patterns(keys: tuple[str, ...]) -> list[tuple[str, re.Pattern[str]]]:
    """Return those of AutoRound's keys that are regular expressions. A config may have thousands that are not."""
    patterns = []
    for key in filter(re.compile(r"[*+?^$()\[\]{}|\\]").search, keys):
        with suppress(re.error):  # As in vLLM, such a key can still match as a plain name.
            patterns.append((key, re.compile(re.sub(r"^\.\*[?+]?", "", key), re.MULTILINE)))
    return patterns


def _auto_round_overrides(config: Mapping[str, Any], names: Names, searched: Names) -> Mapping[str, Any] | None:
    rules, lines = config.get("extra_config") or {}, "\n".join(searched)
    # A plain key may be any run of a name's parts. The longest runs come first, from the name's end.
    parts = (f"model.{name}".split(".") for name in names)
    runs = (".".join(one[start:end]) for one in parts for end in range(len(one), 0, -1) for start in range(end))
    matches = (key for key, pattern in _patterns(tuple(rules)) if pattern.search(lines))
    key = next(filter(rules.__contains__, runs), None) or next(matches, None) if rules else None
    overrides: Mapping[str, Any] = rules.get(key, {})
    blocks = tuple(_flat(config.get("block_name_to_quantize") or config.get("to_quant_block_names")))
    is_in_block = any(name.startswith(blocks) if blocks else not name.endswith("lm_head") for name in names)
    return overrides if is_in_block or "bits" in overrides else None


def _overrides(config: Mapping[str, Any], names: Names, searched: Names) -> Mapping[str, Any] | None:
    """Return what the first of the `dynamic` rules that matches changes, or None if the module is not quantized."""
    # As in vLLM, the two lists name experts only as a whole. Otherwise "gate" would match each gate_proj.
    wholes = "\n".join(_as_wholes(names))
    listed = [] if ".experts" in wholes else _flat(config.get("modules_in_block_to_quantize"))
    excluded = [*(config.get("modules_to_not_convert") or ()), *["lm_head"] * (not config.get("lm_head"))]
    if any(one in wholes for one in excluded) or (listed and not any(one in wholes for one in listed)):
        return None
    for rule, overrides in (config.get("dynamic") or {}).items():
        if any(map(re.compile(re.sub("^[-+]:", "", rule)).match, searched)):
            return None if rule.startswith("-:") else overrides or {}
    return {}


def scheme_of(source: str, config: Mapping[str, Any], names: Sequence[str]) -> Scheme | None:
    """Return the scheme of the module that has these names, or None if it is not quantized."""
    find, schemes = _auto_round_overrides if source == AUTO_ROUND else _overrides, list[Scheme | None]()
    for searched in dict.fromkeys((tuple(names), tuple(_as_wholes(names)))):
        overrides = find(config, names, searched)
        given = {name: value for name, value in (overrides or {}).items() if value is not None}
        schemes.append(None if overrides is None else classify(source, {**config, **given}))
    ours, as_vllm_reads = schemes[0], schemes[-1]
    return replace(ours, is_misread=True) if isinstance(ours, Dialect) and ours != as_vllm_reads else ours


def telling_experts(config: Mapping[str, Any]) -> list[int]:
    """Return the experts that show whether a layer's are alike: the first, and one for each override in each layer."""
    rules = config.get("extra_config") or config.get("dynamic") or {}
    found = {(match[1], str(rules[rule])): int(match[2]) for rule in rules if (match := _EXPERT.match(rule))}
    return sorted({0, 1, *found.values()}) if found else [0]
