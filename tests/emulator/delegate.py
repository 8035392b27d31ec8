"""Run the tests that compile Triton in a second pytest process, on behalf of one that interprets Triton.

Each test is still collected, scheduled and reported by the first process, with its own traceback and duration.
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe

import pytest


class Delegate:
    """The first process's side, as a pytest plugin."""

    def __init__(self, folders):
        self.folders, self.process = folders, None

    def _start(self, config):
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        dropped = ("TRITON_INTERPRET", "PYTEST_")
        arguments = str(theirs.fileno()), f"--tb={config.option.tbstyle}", *self.folders
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, *arguments],
            cwd=config.rootpath,
            env={name: value for name, value in os.environ.items() if not name.startswith(dropped)},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
        )
        theirs.close()

    def _stop(self):
        """Returns what the process printed."""
        self.connection.close()
        status, self.process = self.process.wait(), None
        with self.output:
            self.output.seek(0)
            return f"{self.output.read()}\nThe process that compiles Triton ended with status {status}."

    def _reports(self, item):
        if self.process is None:
            self._start(item.config)
        try:
            self.connection.send(item.nodeid)
            reports = self.connection.recv()
        except (EOFError, ConnectionError):
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", self._stop(), "call")]
        return [item.config.hook.pytest_report_from_serializable(config=item.config, data=one) for one in reports]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if item.path.parent not in self.folders:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        if self.process is not None:
            self._stop()


class _Server:
    """The second process's side: runs the tests that it is asked for."""

    def __init__(self, connection):
        self.connection, self.reports = connection, []

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items, config = {item.nodeid: item for item in session.items}, session.config
        while True:
            try:
                item = items[self.connection.recv()]
            except EOFError:
                return True
            self.reports = []
            config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            serialize = config.hook.pytest_report_to_serializable
            self.connection.send([serialize(config=config, report=report) for report in self.reports])


if __name__ == "__main__":
    descriptor, *options = sys.argv[1:]
    arguments = ["-m", "", "-q", "-p", "no:cacheprovider", *options]
    sys.exit(pytest.main(arguments, plugins=[_Server(Connection(int(descriptor)))]))
