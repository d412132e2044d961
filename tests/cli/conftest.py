import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import runs

from pcngd import cli
from pcngd.cli.planning import Scripts
from pcngd.cli.sweep import sweep as run_sweep
from pcngd.errors import exit_status

USUAL = {"Dataset": "Digits", "Architecture": "Linear", "Algorithm": "SGD", "LR": "0.1", "BS": "128"}


class Sweeps:
    """PythonRunManager.sh in a folder of its own. What it hands to Python runs here, so one fork server serves all."""

    def __init__(self, folder, capfd):
        self.capfd = capfd
        self.work = folder / "work"
        self.work.mkdir()
        self.results = self.work / "Results"
        self.echo = folder / "echo"
        self.echo.write_text('#!/bin/sh\nprintf "%s\\1" "$@"\ncat\n')
        self.echo.chmod(0o755)

    def __call__(self, *words, stand_in=False, **variables):
        """Returns the exit status and the output, which holds the runs' own only under Jobs."""
        self.capfd.readouterr()
        environment = os.environ | USUAL | {"PYTHON": str(self.echo)} | variables
        shell = subprocess.run([runs.ROOT / "PythonRunManager.sh", *words], env=environment, stdout=subprocess.PIPE)
        status = shell.returncode
        if not status:
            _, _, _, jobs, seed, vary, *options, listed = shell.stdout.decode().split("\1")
            scripts = Scripts("stand_in") if stand_in else Scripts()
            try:
                status = exit_status(
                    lambda: sys.exit(run_sweep(listed.split("\0")[:-1], jobs, seed, vary, options, scripts))
                )
            except SystemExit as end:
                status = end.code
        return status, "".join(self.capfd.readouterr())

    def start(self, *words, **variables):
        """The whole command, as a terminal starts it."""
        return subprocess.Popen(
            [runs.ROOT / "PythonRunManager.sh", *words],
            env=os.environ | USUAL | {"PYTHON": sys.executable} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background test run ignores it
        )

    def calls(self):
        """Of the stand-in: its arguments, and then its GPU."""
        return [json.loads(line) for line in (self.work / "calls").read_text().splitlines()]

    def counts(self):
        self.capfd.readouterr()
        assert cli.main(["status", str(self.results), "--json"]) == 0
        found = json.loads(self.capfd.readouterr().out)
        return [found[key] for key in ("planned", "finished", "unfinished", "failed", "not_started")]


@pytest.fixture
def sweep(tmp_path, monkeypatch, capfd):
    sweeps = Sweeps(tmp_path, capfd)
    monkeypatch.chdir(sweeps.work)
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))
    monkeypatch.syspath_prepend(Path(__file__).parent)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield sweeps
    for number, handler in handlers.items():
        signal.signal(number, handler)
