"""The keys of the releases' JSON reports. The `cli` fixture holds every report that a test sees to them."""

import json
from pathlib import Path

REPORTS = json.loads((Path(__file__).parent / "c17994a" / "reports.json").read_text())


def missing_keys(report, keys, path=""):
    """A list stands for its items, and the key "*" for every key."""
    if keys is None or report is None:
        return []
    if isinstance(report, list):
        return [key for item in report for key in missing_keys(item, keys, path)]
    keys = dict.fromkeys(report, keys["*"]) if "*" in keys else keys
    return [
        found
        for key, inner in keys.items()
        for found in (missing_keys(report[key], inner, f"{path}{key}.") if key in report else [path + key])
    ]


def released(arguments, report):
    """Returns the report."""
    command, *rest = map(str, arguments)
    if command == "tables":
        command += " " + rest[0]
    elif "--static" in rest:
        command += " --static"
    # That flag is newer than the release, and its report has other rows.
    if "--executed" not in rest:
        assert missing_keys(report, REPORTS.get(command)) == [], f"`{command} --json` has lost keys of the release's"
    return report
