"""A pytest plugin that writes a line of JSON as each test ends, so that a killed run leaves its results.

python3 -m pytest -p tests.gpu.results --results=FILE tests/gpu
"""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(eq=False)
class Writer:
    path: Path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            result = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
            with self.path.open("a") as file:
                print(json.dumps({**result, "details": report.longreprtext}), file=file)


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="the file that each result is added to")


def pytest_configure(config):
    # xdist's workers send their reports to the first process.
    if config.option.results and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Writer(config.option.results))
