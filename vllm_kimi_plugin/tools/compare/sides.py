"""Run both sides of a comparison, and write its report."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_kimi_plugin import __version__, settings
from vllm_kimi_plugin.errors import PluginError, UnknownModelError
from vllm_kimi_plugin.hardware import detect_gpu
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.storage import locked, write_atomically
from vllm_kimi_plugin.tools.compare.command import BASELINE, PLUGIN, Command, Side, make_sides
from vllm_kimi_plugin.tools.compare.page import render_page
from vllm_kimi_plugin.tools.compare.record import SavedResults
from vllm_kimi_plugin.tools.compare.report import CompareReport, make_report
from vllm_kimi_plugin.tools.compare.run import run_side
from vllm_kimi_plugin.tools.compare.steps import CompareStep
from vllm_kimi_plugin.tools.configs import find_config, read_config
from vllm_kimi_plugin.tools.planner.machine import Machine, find_machine, make_planner
from vllm_kimi_plugin.tools.recipes import UNFUSED, Recipe
from vllm_kimi_plugin.tuning.profile import installed_versions


def _machine(dry_run: str | None) -> Machine:
    if not dry_run and detect_gpu() is None:
        raise PluginError(f"this machine has no sm90, gfx942 or gfx950 GPU; {settings.DRY_RUN} tries it on the CPU")
    return find_machine(dry_run)


def _recipe_flags(command: Command, machine: Machine, notes: list[str]) -> list[str]:
    """Return the flags with which the model's recipe selects kernels, but for those that the user has given."""

    def size(name: str, short: str) -> int:
        value = (command.flags.get(f"{name}-parallel-size") or command.flags.get(short) or ["1"])[-1]
        return max(1, int(value)) if value.isdecimal() else 1

    is_expert = command.has("enable-expert-parallel") or command.has("-ep")
    layout = Parallelism(size("tensor", "-tp"), expert=is_expert, data=size("data", "-dp"))
    try:
        dtype = (command.flags.get("dtype") or ["auto"])[-1].replace("half", "float16")
        planner = make_planner(read_config(find_config(command.model)), machine, dtype=dtype)
    except UnknownModelError:
        return []
    except PluginError as error:
        notes.append(f"The baseline has vLLM's default kernels, since its recipe could not be looked up: {error}")
        return []
    recipe = planner.as_stock().recipe(layout)
    flags = Recipe(
        None if command.has("moe-backend") or command.has("enable-lora") else recipe.experts,
        None if command.has("attention-backend") else recipe.attention,
    ).flags()
    # vLLM merges the keys that follow `-cc.`, and lets them replace a compilation config in any other spelling.
    if UNFUSED in flags and any(name == "-cc" or name.startswith("compilation-config") for name in command.flags):
        flags.remove(UNFUSED)
        notes.append(
            "The baseline's FlyDSL kernel needs pass_config.fuse_allreduce_rms off in your compilation config."
        )
    return flags


def _setup(machine: Machine, dry_run: str | None, sides: dict[str, Side]) -> dict[str, Any]:
    return {
        "gpu": f"none, as {dry_run}" if dry_run else f"{machine.gpus} x {machine.name}",
        "dry_run": dry_run,
        "versions": {"vllm-kimi-plugin": __version__, **installed_versions()},
        **{name: side.describe() for name, side in sides.items()},
    }


def compare_sides(
    words: Sequence[str], baseline_flags: str, steps: Sequence[CompareStep], folder: Path, lengths: dict[str, int],
    notes: list[str],
) -> CompareReport:  # fmt: skip
    """Take the steps on both sides of a `vllm serve` command. However that ends, the folder gets the report."""
    dry_run = settings.read_settings().dry_run
    machine = _machine(dry_run)
    sides = make_sides(words, baseline_flags, machine.gpu.arch, machine.has_aiter)
    # vLLM's GPU kernels cannot be named in a dry run.
    if not dry_run and (flags := _recipe_flags(sides[BASELINE].command, machine, notes)):
        sides = make_sides(words, f"{shlex.join(flags)} {baseline_flags}", machine.gpu.arch, machine.has_aiter)
    with locked(folder / "results.json"):
        record = SavedResults.open(folder / "results.json", _setup(machine, dry_run, sides))
        try:
            for name, side in sides.items():
                run_side(name, side, steps, record)
        finally:
            report = {"model": sides[PLUGIN].command.model, "lengths": lengths, **make_report(record, steps, notes)}
            write_atomically(folder / "report.json", json.dumps(report, indent=2))
            write_atomically(folder / "report.html", render_page(report))
    return report
