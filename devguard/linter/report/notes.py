"""Puts the way in to a finding, and the reason for a verdict, into words."""

from devguard.linter.findings import Finding, Listed, Step, WayIn
from devguard.linter.report.safe import in_cell, shown_path

_CALLERS_SHOWN = 3


def notes(finding: Finding) -> list[str]:
    found, way = list[str](), finding.way
    if way:
        found.append(f"way in: {_route(way)}")
    if way and way.guarded and way.unguarded:
        bare = len(way.unguarded)
        which = "this one is" if bare == 1 else f"these {bare} are"
        callers = f"{way.guarded} of {way.guarded + bare} callers are guarded"
        found.append(f"{callers}; {which} not: {_sites(way.unguarded)}")
    unfixed = [f"not fixable: {finding.obstacle}"] if finding.obstacle and not finding.fix else []
    return [*finding.notes, *found, *unfixed]


def reason(row: Listed) -> str:
    if row.finding:
        wrong = [row.finding.message] if row.finding.code == "DG002" else []
        parts = [row.reason, *wrong, *notes(row.finding._replace(obstacle=""))]
        return "; ".join(filter(None, parts))
    return f"{row.reason}: {_sites(row.guards)}" if row.guards else row.reason


def _route(way: WayIn) -> str:
    where = f" in {_place(way.entry)}" if way.entry.path else ""
    names = [f"`{each}`" for each in (*(step.name for step in way.calls), way.last)]
    omitted = [f"({way.omitted} more)"] if way.omitted else []
    return " -> ".join([f"{names[0]} ({way.why}{where})", *omitted, *names[1:]])


def _place(step: Step) -> str:
    return shown_path(step.path) + in_cell(step.cell) + (f":{step.row}" if step.row else "")


def _sites(steps: tuple[Step, ...]) -> str:
    shown = [f"`{each.name}` at {_place(each)}" for each in steps[:_CALLERS_SHOWN]]
    return ", ".join(shown + ["..."] * (len(steps) > _CALLERS_SHOWN))
