"""Writes to the user: through rich on a terminal, and plainly, without loading it, in a pipe."""

import os
import sys
import time
from collections.abc import Iterable

lazy from rich.console import Console
lazy from rich.markdown import Markdown
lazy from rich.progress import Progress
lazy from rich.segment import Segment, Segments
lazy from rich.style import Style

from devguard.linter.findings import Problem
from devguard.linter.report.safe import in_cell, plain, shown_path
from devguard.linter.report.text import Line, as_plain

_PATIENCE_SECONDS = 0.5


def wants_colour() -> bool:
    return not os.environ.get("NO_COLOR") and (
        sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
    )


def write(lines: Iterable[Line]) -> None:
    if not wants_colour():
        sys.stdout.write(as_plain(lines))
        return
    pieces = [
        piece
        for line in lines
        for piece in (*(Segment(plain(t), Style.parse(s)) for t, s in line), Segment.line())
    ]
    Console(force_terminal=True).print(Segments(pieces), soft_wrap=True, end="")


def write_markdown(page: str) -> None:
    if wants_colour():
        Console().print(Markdown(page))
    else:
        sys.stdout.write(page)


def say(label: str, message: str) -> None:
    print(f"{label}: {plain(message)}", file=sys.stderr)


def complain(problem: Problem) -> None:
    row = f"{in_cell(problem.cell)}:{problem.row}" if problem.row else ""
    say(
        "error" if problem.is_fatal else "warning",
        f"{shown_path(problem.path)}{row}: {problem.cause}",
    )


class ProgressBar:
    """Appears on a terminal once a run has taken long enough to need one."""

    def __init__(self, enabled: bool) -> None:
        self._due = time.monotonic() + _PATIENCE_SECONDS if enabled else float("inf")
        self._bar: Progress | None = None

    def update(self, done: int, total: int) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        if self._bar is None:
            # No refresh thread: it would not mix with forking.
            self._bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._bar.add_task("Reading files")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
