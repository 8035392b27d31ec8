"""The one table of released modules and names that have moved. The plugin's own code uses only the new ones."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "vllm_kimi_plugin."
# Each row has an old package, a new package, and the modules that went from one to the other with their submodules.
# After a colon, it has an old module, a new module, and the names that went. "old=new" also changes a name.
_MOVED = (
    ("cli", "tools.bench", "peers"),
    ("cli", "tools.planner", "plan_sources=sources"),
    ("cli", "cli", "planning=arguments"),
    ("", "tools", "comparison=compare demo dryrun evaluation"),
    ("demo", "", "processes"),
    ("demo", "tools", "server"),
    ("dryrun", "tools", "emulator rehearsal"),
    ("dryrun.emulator", "tools.emulator.instructions", "control cross_lane global_access lds_access matrix operations"),
    ("dryrun.emulator", "tools.emulator.instructions", "scalar scratch vector"),
    ("dryrun", "tools.analysis", "executed stock_int4"),
    ("dryrun.rehearsal", "tools.rehearsal", "series=process"),
    ("integration", "integration.patches", "after_import changes=probes compat gauges overlays plugin=hooks"),
    ("integration", "integration.patches", "ray_workers temporary"),
    ("integration", "integration.measure", "first_start race_process stock_peers"),
    ("integration", "tools.evaluation", "scoring"),
    ("kernels", "kernels.moe", "activation batched choices down gate_up hidden lane_rows routing scatter short_down"),
    ("kernels", "kernels.moe", "unsorted_down"),
    ("kernels", "kernels.hopper", "assembly sass wgmma_hazards"),
    ("kernels", "kernels.selfcheck", "batched_check=batched bounds routing_check=routing trial variants"),
    ("kernels", "kernels.gemm", "fence lookup mainloop operand permute step sum_parts unpack_exact unpack_fp8"),
    ("kernels", "kernels.launch", "offline plan=replay workspace"),
    ("models", "tools", "catalog"),
    ("models", "tools.planner", "drafts"),
    ("selection", "tools.planner", "command kv_cache layouts plan=planner search"),
    ("tuning.aiter_tables", "tools.aiter_tables", "imports predict shapes"),
    ("tuning", "tools.analysis", "disassembly layer_report load_queue padding static"),
    ("tuning", "tools", "sharing=profiles"),
    ("tuning", "tools.bench", "workloads"),
    ("tuning.timing", "tools.bench", "benchmark humming search=tile_search"),
    ("cli.check:", "tools.check", "server_report"),
    ("cli.output:", "tools.progress", "progress say"),
    ("cli.planning:", "tools.planner.machine", "Machine find_machine make_planner choose_fit"),
    ("comparison.record:", "tools.compare.record", "Record=SavedResults"),
    ("comparison.report:", "tools.compare.report", "Report=CompareReport"),
    ("comparison.steps:", "tools.compare.steps", "Step=CompareStep"),
    ("comparison.tables:", "tools.compare.tables", "Table=ReportTable"),
    ("demo.server:", "processes", "stop"),
    ("dryrun.emulator.assembly:", "tools.emulator.assembly", "Operand=AsmOperand Instruction=AsmInstruction"),
    ("dryrun.emulator.program:", "tools.emulator.program", "Step=ProgramStep"),
    ("demo.processes:", "tools.children", "failure_of"),
    ("demo.server:", "tools.children", "failure_of"),
    ("dryrun.parallel:", "integration.patches.versions", "share_memory_nodes"),
    ("formats.block_fp8:", "tools.dryrun.rounding", "round_activations"),
    ("hardware:", "tools.catalog", "MEMORY_BYTES"),
    ("integration.overlays:", "tools.overlay_states", "overlay_states"),
    ("integration.compat:", "integration.patches.probes", "probe_layers"),
    ("integration.compat:", "integration.patches.versions", "TESTED_VERSION modelopt_recipe"),
    ("integration.decisions:", "integration.decisions", "record_kernel=record_choice"),
    ("integration.loading.ledger:", "integration.loading.ledger", "Record=RecordReceipt"),
    ("kernels.launch:", "kernels.launch.steps", "Launch Call Offer Step is_recording submit launch zero"),
    ("kernels.launch:", "kernels.launch.steps", "record_launches record_steps"),
    ("kernels.moe:", "kernels.moe.layer", "moe MoEKernel"),
    ("kernels.offline:", "tools.analysis.released", "batched_launches"),
    ("kernels.plan:", "kernels.launch.replay", "Kind=TensorSpec Plan=Recording plan_for=recording_for"),
    ("kernels.plan:", "kernels.launch.replay", "run_planned=run_recorded"),
    ("kernels.selfcheck:", "kernels.selfcheck.bounds", "MismatchError"),
    ("kernels.selfcheck:", "kernels.selfcheck.layers", "check_moe check_linear check_layer"),
    ("kernels.selfcheck:", "tools.analysis.released", "tolerance"),
    ("kernels.trial:", "kernels.selfcheck.trial", "Experts=ExpertSample"),
    ("kernels.unpack_exact:", "kernels.scales", "fit_to_tables"),
    ("kernels.unpack_exact:", "tools.analysis.released", "encode_scales"),
    ("kernels.unpack_fp8:", "kernels.scales", "encode_scales=store_scales"),
    ("models.describe:", "tools.configs", "edits_for_vllm text_size longest_sequence"),
    ("models.files:", "tools.configs", "find_config with_modelopt_config read_config"),
    ("selection.gauges:", "tools.gauges", "samples_of choices_in merge_workers"),
    ("selection.kv_cache:", "tools.planner.kv_cache", "Kind=CacheKind"),
    ("tuning.aiter_tables.imports:", "tuning.aiter_tables.table", "FORMAT_VERSION"),
    ("tuning.aiter_tables.shapes:", "tuning.aiter_tables.merge", "COVERED_MODELS"),
    ("tuning.aiter_tables.table:", "tuning.aiter_tables.table", "Kind=TableKind"),
    ("tuning.load_queue:", "tools.analysis.load_queue", "Load=PendingLoad"),
    ("tuning.profile:", "tools.profiles", "record_measurement save_profile"),
    ("tuning.timing.race:", "tools.bench.benchmark", "Floor"),
    ("tuning.workloads:", "models.parts", "family_of"),
)
_ROWS = [(old, new, *(name.split("=") * 2)[:2]) for old, new, names in _MOVED for name in names.split()]
_MODULES = {f"{old}.{a}".lstrip("."): f"{new}.{b}".lstrip(".") for old, new, a, b in _ROWS if not old.endswith(":")}


def _new_module(old: str) -> str:
    parent, _, last = old.rpartition(".")
    return _MODULES.get(old) or (f"{_new_module(parent)}.{last}" if parent else last)


def _moved_name(module: str, names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(_PACKAGE + names[name])


class _Finder:
    """Imports an old path as the very module that is at the new one, and lets a module find names that have left it."""

    def __init__(self) -> None:
        self.names: dict[str, dict[str, str]] = {}
        for old, new, name, new_name in _ROWS:
            if old.endswith(":"):
                self.names.setdefault(_PACKAGE + _new_module(old[:-1]), {})[name] = f"{new}:{new_name}"
            elif _new_module(old) != old:
                # For `from package import module`, Python looks under the package's new name.
                self.names.setdefault(_PACKAGE + _new_module(old), {})[name] = _new_module(f"{old}.{name}")

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> ModuleSpec | None:
        """Return a spec for an old path, or for a module that names have left. Leave any other to Python."""
        if name.startswith(_PACKAGE) and (new := _PACKAGE + _new_module(name.removeprefix(_PACKAGE))) != name:
            # An import returns whatever `sys.modules` holds once the loader has run.
            loader: Any = SimpleNamespace(
                create_module=lambda _: None, exec_module=lambda _: sys.modules.update({name: import_module(new)})
            )
            return ModuleSpec(name, loader)
        if name not in self.names or not (spec := PathFinder.find_spec(name, path)):
            return None
        module = ModuleType(name)
        vars(module)["__getattr__"] = partial(_moved_name, name, self.names[name])
        vars(spec.loader)["create_module"] = lambda _: module
        return spec


def install() -> None:
    """Make the old paths and names importable. Importing the package does this."""
    sys.meta_path.insert(0, _Finder())
