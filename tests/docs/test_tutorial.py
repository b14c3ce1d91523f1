"""Follows docs/tutorial.md in an empty folder, and compares what each command prints with what the page shows.

A `python` block is the file that its first line names, and a `console` block is commands with their output. The `sh`
blocks install the package and start Redis: the test has this environment, and a Redis of its own, in their place.
"""

import os
import re
import shlex
import signal
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import servers, until
from tests.support.commands import child

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
BROKER = "redis://localhost"
MASKS = {
    "ID": r"\b[0-9a-f]{8}(-[0-9a-f-]{27})?\b",
    "TIME": r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.,]\d+",
    "DURATION": r"\b(\d+m)?[\d.]+m?s\b",
    "WORKER": r"celery@\S+",
}


def masked(text):
    """Spaces and line breaks count as one space, since they move with the width of what is masked."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    for name, pattern in MASKS.items():
        text = re.sub(pattern, name, text)
    return " ".join(text.split())


class Reader:
    """Someone at two terminals, one of which holds the worker."""

    def __init__(self, folder, broker, worker_terminal):
        self.folder, self.broker, self.worker_terminal = folder, broker, worker_terminal
        self.worker = None

    def save(self, source):
        name, continued = re.match(r"# (\w+\.py)(, continued)?\n", source).groups()
        assert "Celery(" not in source or f'broker="{BROKER}"' in source, "the app must use the test's own Redis"
        with open(self.folder / name, "a" if continued else "w") as file:
            file.write(source.replace(BROKER, self.broker))

    def follow(self, command, shown):
        words = shlex.split(command)
        if "worker" in words:
            self.restart_worker(words, shown.removeprefix("...\n"))
        elif {"tree", "why", "show"} & set(words):
            self.look(words, shown)
        else:
            assert masked(self.run(words)) == masked(shown), command

    @contextmanager
    def start(self, words):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with child(*words, terminal=True, cwd=self.folder, PATH=path, COLUMNS="120") as started:
            try:
                yield started
            finally:
                for process in started.descendants() if started.process.poll() is None else ():
                    with suppress(psutil.NoSuchProcess):
                        process.kill()

    def run(self, words):
        with self.start(words) as started:
            return started.ends()

    def look(self, words, shown):
        """The command changes nothing, so it is repeated until the worker has caught up with the page."""
        printed = []

        def matches():
            printed.append(self.run(words))
            return masked(printed[-1]) == masked(shown)

        until(matches, lambda: f"`{shlex.join(words)}` to print:\n{shown}\nIt prints:\n{printed[-1]}")

    def restart_worker(self, words, shown):
        if self.worker:
            self.worker.process.send_signal(signal.SIGINT)
            until(lambda: (self.worker.said(), self.worker.process.poll())[1] is not None, "the worker to stop")
            self.worker_terminal.close()
        self.worker = worker = self.worker_terminal.enter_context(self.start(words))

        def is_ready():
            assert worker.process.poll() is None, worker.said()
            return masked(shown) in masked(worker.said())

        until(is_ready, lambda: f"{shown!r} in:\n{worker.said()}")


@pytest.fixture
def reader(tmp_path, monkeypatch):
    if servers.program("redis-server") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("redis-server is not installed")
    for name in [name for name in os.environ if name.startswith(("CELERY_", "VEGA_"))]:
        monkeypatch.delenv(name)
    with closing(servers.Redis()) as redis, ExitStack() as worker_terminal:
        yield Reader(tmp_path, redis.start().url, worker_terminal)


@pytest.mark.timeout(300)  # it starts some twenty programs in turn, which a busy machine slows many times over
def test_each_step_prints_what_the_page_shows(reader):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert {language for language, _ in blocks[:2]} == {"sh"}
    assert {language for language, _ in blocks[2:]} == {"python", "console"}
    for language, text in blocks[2:]:
        if language == "python":
            reader.save(text)
            continue
        before, *steps = re.split(r"^\$ ", text, flags=re.MULTILINE)
        assert before == "", "output with no command"
        for step in steps:
            reader.follow(*step.split("\n", 1))
