"""Runs the `vega` program: inside the test's process, as a child, or as a child on a terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager

import psutil
from click.testing import CliRunner

from tests.support.waits import until
from vega_celery.cli import command_for, main

PIPE = dict.fromkeys(
    ["COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "CELERY_APP", "VEGA_DATABASE_URL"]
)
TERMINAL = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "200"}
VEGA = [sys.executable, "-m", "vega_celery.cli"]


def invoke(*arguments, app=None, code=0, charset="utf-8", **environment):
    """An exception that would be a traceback fails the test."""
    program = main if app is None else command_for(app)
    runner = CliRunner(charset=charset)
    result = runner.invoke(program, arguments, env={**PIPE, **environment}, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run(site, *arguments, **options):
    """What `vega --database URL ...` prints."""
    return invoke("--database", site.url, *arguments, **options).stdout


def report(site, *arguments, **options):
    return strict_json(run(site, *arguments, "--json", **options))


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def refusal(*arguments, **options):
    """The one line with which the command fails."""
    result = invoke(*arguments, code=1, **options)
    (line,) = result.stderr.splitlines()
    assert result.stdout == ""
    return line


def environment(**changes):
    return {**{name: value for name, value in os.environ.items() if name not in PIPE}, **changes}


class Child:
    def __init__(self, command, terminal, cwd, env):
        self._reader, writer = pty.openpty() if terminal else os.pipe()
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer, cwd=cwd, env=env
        )
        os.close(writer)
        os.set_blocking(self._reader, False)
        self._said = b""

    def said(self):
        try:
            while chunk := os.read(self._reader, 1 << 16):
                self._said += chunk
        except OSError:  # nothing yet, or a terminal whose other end has closed
            pass
        return self._said.decode(errors="replace").replace("\r\n", "\n")

    def says(self, text):
        until(lambda: text in self.said(), lambda: f"{text!r} in:\n{self.said()}")

    def ends(self, code=0):
        until(lambda: (self.said(), self.process.poll())[1] is not None, lambda: f"the end of:\n{self.said()}", 100)
        assert self.process.returncode == code, self.said()
        return self.said()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._reader)


@contextmanager
def child(*command, terminal=False, cwd=None, **changes):
    started = Child(command, terminal, cwd, environment(TERM="xterm-256color", PYTHONUTF8="1", **changes))
    try:
        yield started
    finally:
        started.close()
