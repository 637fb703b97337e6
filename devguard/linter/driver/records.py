"""The answers that are kept for each file. They pass between processes and into the cache."""

from typing import NamedTuple

from devguard.linter.devices.model import Helper, Launcher, Need
from devguard.linter.findings import Finding, FunctionId, Listed, Span

Hints = frozenset[tuple[int, int, Launcher]]  # launches, by unit and by the end of the call


class Pending(NamedTuple):
    """A finding that stands if some way into `function` leaves one of the needs unmet."""

    finding: Finding
    function: FunctionId
    needs: tuple[Need, ...] | None  # None if it stands anyway
    met: tuple[Need, ...] = ()  # a launch's needs that its own function meets
    helper_files: frozenset[str] = frozenset()  # where its would-be guards are defined


class Summary(NamedTuple):
    """What the checks claim in one file, before any caller is read."""

    pending: list[Pending]
    sites: frozenset[tuple[int, int]]  # of its launches
    comments: list[tuple[Span, str]]
    error: tuple[str, int] | None


class Verdicts(NamedTuple):
    launches: list[Listed]
    findings: list[Finding]  # of the rules other than DG001, DG002 and DG008
    comments: list[tuple[Span, str]]
    errors: list[tuple[str, str, int]]  # the path, the cause and the row
    helpers: list[Helper]  # the project's own guards that its launches are under


class Checked(NamedTuple):
    """A whole package."""

    hints: dict[str, Hints]
    verdicts: dict[str, Verdicts]
