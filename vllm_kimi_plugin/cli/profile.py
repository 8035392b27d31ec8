"""List the measurements that `auto` follows, and carry them to other machines."""

import argparse
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.cli.output import print_json, print_table
from vllm_kimi_plugin.settings import data_folder
from vllm_kimi_plugin.tools.profiles import (
    Stored,
    export_folder,
    import_profile,
    read_export,
    stored_profiles,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    actions = parser.add_subparsers(dest="action", required=True)
    for name, summary in {
        "list": "the profiles in the data folder",
        "export": "write them all to one file",
        "import": "add those of an exported file, or a single profile",
    }.items():
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the report as JSON")
        if name != "list":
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


def _import(folder: Path, source: Path) -> list[dict[str, Any]]:
    rows = []
    for stored in read_export(source):
        path, outcome = import_profile(folder, stored)
        rows.append({**_row(path, stored), "outcome": outcome})
    return rows


def run(arguments: argparse.Namespace) -> int:
    """Run the command, print its report, and return the exit status."""
    folder = data_folder()
    if arguments.action == "list":
        rows = [_row(path, stored) for path, stored in stored_profiles(folder)]
    elif arguments.action == "export":
        rows = [_row(path, stored) for path, stored in export_folder(folder, arguments.file).items()]
    else:
        rows = _import(folder, arguments.file)
    if arguments.json:
        print_json(rows)
    elif rows:
        _print(rows)
    else:
        print(f"{folder} has no profiles.")
    return 0
