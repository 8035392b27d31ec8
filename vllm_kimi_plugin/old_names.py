"""The one table of released modules and names that have moved. The plugin's own code uses only the new ones."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "vllm_kimi_plugin."
# A key is an old module, which takes along those of its submodules that have no row. Or it is an old module and some
# names that have left it, each with its new name after "=" if it has one. The value is the module that has them now.
_MOVED = {
    "cli.peers": "tools.bench.peers",
    "cli.plan_sources": "tools.planner.sources",
    "cli.planning": "cli.arguments",
    "comparison": "tools.compare",
    "demo": "tools.demo",
    "demo.processes": "processes",
    "demo.server": "tools.server",
    "dryrun": "tools.dryrun",
    "dryrun.emulator": "tools.emulator",
    "dryrun.emulator.control": "tools.emulator.instructions.control",
    "dryrun.emulator.cross_lane": "tools.emulator.instructions.cross_lane",
    "dryrun.emulator.global_access": "tools.emulator.instructions.global_access",
    "dryrun.emulator.lds_access": "tools.emulator.instructions.lds_access",
    "dryrun.emulator.matrix": "tools.emulator.instructions.matrix",
    "dryrun.emulator.operations": "tools.emulator.instructions.operations",
    "dryrun.emulator.scalar": "tools.emulator.instructions.scalar",
    "dryrun.emulator.scratch": "tools.emulator.instructions.scratch",
    "dryrun.emulator.vector": "tools.emulator.instructions.vector",
    "dryrun.executed": "tools.analysis.executed",
    "dryrun.rehearsal": "tools.rehearsal",
    "dryrun.rehearsal.series": "tools.rehearsal.process",
    "dryrun.stock_int4": "tools.analysis.stock_int4",
    "evaluation": "tools.evaluation",
    "integration.after_import": "integration.patches.after_import",
    "integration.changes": "integration.patches.probes",
    "integration.compat": "integration.patches.compat",
    "integration.first_start": "integration.measure.first_start",
    "integration.gauges": "integration.patches.gauges",
    "integration.overlays": "integration.patches.overlays",
    "integration.plugin": "integration.patches.hooks",
    "integration.race_process": "integration.measure.race_process",
    "integration.ray_workers": "integration.patches.ray_workers",
    "integration.scoring": "tools.evaluation.scoring",
    "integration.stock_peers": "integration.measure.stock_peers",
    "integration.temporary": "integration.patches.temporary",
    "kernels.activation": "kernels.moe.activation",
    "kernels.assembly": "kernels.hopper.assembly",
    "kernels.batched": "kernels.moe.batched",
    "kernels.batched_check": "kernels.selfcheck.batched",
    "kernels.bounds": "kernels.selfcheck.bounds",
    "kernels.choices": "kernels.moe.choices",
    "kernels.down": "kernels.moe.down",
    "kernels.fence": "kernels.gemm.fence",
    "kernels.gate_up": "kernels.moe.gate_up",
    "kernels.hidden": "kernels.moe.hidden",
    "kernels.lane_rows": "kernels.moe.lane_rows",
    "kernels.lookup": "kernels.gemm.lookup",
    "kernels.mainloop": "kernels.gemm.mainloop",
    "kernels.offline": "kernels.launch.offline",
    "kernels.operand": "kernels.gemm.operand",
    "kernels.permute": "kernels.gemm.permute",
    "kernels.plan": "kernels.launch.replay",
    "kernels.routing": "kernels.moe.routing",
    "kernels.routing_check": "kernels.selfcheck.routing",
    "kernels.sass": "kernels.hopper.sass",
    "kernels.scatter": "kernels.moe.scatter",
    "kernels.short_down": "kernels.moe.short_down",
    "kernels.step": "kernels.gemm.step",
    "kernels.sum_parts": "kernels.gemm.sum_parts",
    "kernels.trial": "kernels.selfcheck.trial",
    "kernels.unpack_exact": "kernels.gemm.unpack_exact",
    "kernels.unpack_fp8": "kernels.gemm.unpack_fp8",
    "kernels.unsorted_down": "kernels.moe.unsorted_down",
    "kernels.variants": "kernels.selfcheck.variants",
    "kernels.wgmma_hazards": "kernels.hopper.wgmma_hazards",
    "kernels.workspace": "kernels.launch.workspace",
    "selection.combinations": "tools.planner.combinations",
    "selection.command": "tools.planner.command",
    "selection.layouts": "tools.planner.layouts",
    "selection.plan": "tools.planner.planner",
    "selection.search": "tools.planner.search",
    "tuning.aiter_tables.predict": "tools.aiter_tables.predict",
    "tuning.disassembly": "tools.analysis.disassembly",
    "tuning.layer_report": "tools.analysis.layer_report",
    "tuning.load_queue": "tools.analysis.load_queue",
    "tuning.padding": "tools.analysis.padding",
    "tuning.sharing": "tools.profiles",
    "tuning.static": "tools.analysis.static",
    "tuning.timing.benchmark": "tools.bench.benchmark",
    "tuning.timing.humming": "tools.bench.humming",
    "tuning.timing.search": "tools.bench.tile_search",
    "cli.check: server_report": "tools.check",
    "cli.output: progress say": "tools.progress",
    "cli.planning: Machine find_machine make_planner choose_fit": "tools.planner.machine",
    "comparison.record: Record=SavedResults": "tools.compare.record",
    "comparison.report: Report=CompareReport": "tools.compare.report",
    "comparison.steps: Step=CompareStep": "tools.compare.steps",
    "comparison.tables: Table=ReportTable": "tools.compare.tables",
    "dryrun.emulator.assembly: Operand=AsmOperand Instruction=AsmInstruction": "tools.emulator.assembly",
    "dryrun.emulator.program: Step=ProgramStep": "tools.emulator.program",
    "integration.compat: probe_layers": "integration.patches.probes",
    "integration.decisions: record_kernel=record_choice": "integration.decisions",
    "integration.loading.ledger: Record=RecordReceipt": "integration.loading.ledger",
    "kernels.launch: Launch Call Offer Step is_recording submit launch zero record_launches": "kernels.launch.steps",
    "kernels.launch: record_steps": "kernels.launch.steps",
    "kernels.moe: moe MoEKernel": "kernels.moe.layer",
    "kernels.plan: Kind=TensorSpec Plan=Recording plan_for=recording_for": "kernels.launch.replay",
    "kernels.plan: run_planned=run_recorded": "kernels.launch.replay",
    "kernels.selfcheck: tolerance check_moe check_linear check_layer": "kernels.selfcheck.layers",
    "kernels.trial: Experts=ExpertSample": "kernels.selfcheck.trial",
    "kernels.unpack_exact: fit_to_tables encode_scales": "kernels.scales",
    "kernels.unpack_fp8: encode_scales=store_scales": "kernels.scales",
    "selection.kv_cache: Kind=CacheKind": "selection.kv_cache",
    "tuning.aiter_tables.table: Kind=TableKind": "tuning.aiter_tables.table",
    "tuning.load_queue: Load=PendingLoad": "tools.analysis.load_queue",
}


def _new_module(old: str) -> str:
    parent, _, last = old.rpartition(".")
    return _MOVED.get(old) or (f"{_new_module(parent)}.{last}" if parent else last)


def _moved_name(module: str, names: dict[str, tuple[str, str]], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(import_module(_PACKAGE + names[name][0]), names[name][1])


class _Finder:
    """Imports an old path as the very module that is at the new one, and lets a module find names that have left it."""

    def __init__(self) -> None:
        self.names: dict[str, dict[str, tuple[str, str]]] = {}
        for key, target in _MOVED.items():
            module, _, names = key.partition(": ")
            for old, _, new in (name.partition("=") for name in names.split()):
                self.names.setdefault(_PACKAGE + _new_module(module), {})[old] = target, new or old

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> ModuleSpec | None:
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
