"""List the measurements that `auto` follows, and carry them to other machines."""

import argparse
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.cli.arguments import add_command
from vllm_kimi_plugin.cli.output import emit_report, print_table
from vllm_kimi_plugin.settings import data_folder
from vllm_kimi_plugin.tools.profiles import Stored, export_folder, import_profile, read_export, stored_profiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    actions = parser.add_subparsers(dest="action", required=True)
    add_command(actions, "list", "the profiles in the data folder")
    export = add_command(actions, "export", "write them all to one file")
    for action in (export, add_command(actions, "import", "add those of an exported file, or a single profile")):
        action.add_argument("file", type=Path, metavar="FILE")


def _row(path: Path, stored: Stored | str) -> dict[str, Any]:
    if isinstance(stored, str):
        return {"path": str(path), "problem": f"it cannot be read: {stored}"}
    counts = {"tuned": len(stored.profile.layers), "raced": len(stored.profile.races)}
    return {"path": str(path), "card": None, **stored.key, **counts, "problem": stored.objection}


def _print(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        note = "; ".join(filter(None, (row.get("outcome"), row["problem"])))
        return [Path(row["path"]).name, row.get("card"), row.get("tuned"), row.get("raced"), note]

    print_table(("Profile", "Card", "Layers tuned", "Layers raced", "Note"), list(map(cells, rows)))


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    folder = data_folder()
    if arguments.action == "list":
        rows = [_row(path, stored) for path, stored in stored_profiles(folder)]
    elif arguments.action == "export":
        rows = [_row(path, stored) for path, stored in export_folder(folder, arguments.file).items()]
    else:
        imported = ((stored, *import_profile(folder, stored)) for stored in read_export(arguments.file))
        rows = [{**_row(path, stored), "outcome": outcome} for stored, path, outcome in imported]
    emit_report(arguments.json, rows, _print if rows else lambda _: print(f"{folder} has no profiles."))
    return 0
