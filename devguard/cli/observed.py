"""`devguard list --observed`: sets a `--devguard-report` beside the linter's verdicts."""

import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from devguard.linter.errors import DevguardError
from devguard.linter.findings import Listed
from devguard.linter.report import machine, terminal
from devguard.linter.report.safe import shown_path
from devguard.linter.report.text import Line, count

Row = Mapping[str, Any]  # one launch of `devguard list --output-format json`

_VERSION = 1
_REPORTED = ("unguarded", "wrong-guard")
_CLEARED = ("guarded", "guarded-by-callers", "backward-only", "own-tensors")
_STATUSES = {
    "agree": "agree",
    "disagree": "disagree",
    "helper": "called past their guard",
    "untested": "reached but not put to the test",
    "not-reached": "not reached",
    "not-listed": "unknown to the linter",
}


class Site(NamedTuple):
    """A line that launched a kernel during the tests."""

    filename: str
    import_path: str  # such as "package/ops/norm.py"
    line: int
    function: str
    kernel: str
    launches: int
    tested: int
    in_backward: int  # of those, the ones for which autograd had selected the device
    faults: int
    expected: int  # more faults, which tests asked for
    test: str
    helper: str
    note: str


class Joined(NamedTuple):
    row: Row
    status: str  # a key of _STATUSES
    detail: str
    sites: Sequence[Site]

    def as_json(self) -> dict[str, Any]:
        counts = {
            name: sum(getattr(site, name) for site in self.sites)
            for name in ("launches", "tested", "faults")
        }
        return {**self.row, "observed": {"status": self.status, "detail": self.detail, **counts}}


def read(path: str) -> list[Site]:
    try:
        with open(path, "rb") as file:
            report = json.load(file)
        version = report["version"]
        sites = [_site(entry) for entry in report["sites"]] if version == _VERSION else []
    except OSError as error:
        raise DevguardError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise DevguardError(f"{path} is not a report of `pytest --devguard-report`") from error
    if version != _VERSION:
        raise DevguardError(f"{path} has version {version!r}, and this devguard reads {_VERSION}")
    return [site for site in sites if site.launches]  # the others are leaks


def _site(entry: Mapping[str, Any]) -> Site:
    for name, kind in Site.__annotations__.items():
        if not isinstance(entry[name], kind):
            raise TypeError(name)
    return Site(*(entry[name] for name in Site._fields))


def join(sites: Iterable[Site], rows: Iterable[Row], roots: Sequence[str] = ()) -> list[Joined]:
    """Each row with what the tests saw of it, then the launches that only the tests saw.

    `roots` are the paths that were listed. Launches elsewhere are another project's.
    """
    rows = list(rows)
    by_file: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        by_file[os.path.realpath(row["filename"])].append(index)
    folders = tuple(os.path.join(os.path.realpath(root), "") for root in roots)

    seen: dict[int, list[Site]] = defaultdict(list)
    unlisted = []
    for site in sites:
        filename = _listed_file(site, by_file)
        if found := _rows_at(site, {index: rows[index] for index in by_file.get(filename, ())}):
            for index in found:
                seen[index].append(site)
        elif filename in by_file or os.path.join(filename, "").startswith(folders):
            unlisted.append(Joined(_row_for(site, filename), "not-listed", _saw([site]), [site]))
    return [_compare(row, seen[index]) for index, row in enumerate(rows)] + unlisted


def _listed_file(site: Site, files: Mapping[str, object]) -> str:
    """The tests may have run on an installed copy, or in another checkout."""
    filename = os.path.realpath(site.filename)
    if filename in files or not site.import_path:
        return filename
    ending = os.sep + os.path.normpath(site.import_path)
    copies = [name for name in files if name.endswith(ending)]
    return copies[0] if len(copies) == 1 else filename


def _rows_at(site: Site, rows: Mapping[int, Row]) -> list[int]:
    spans = {i: (row["location"]["row"], row["end_location"]["row"]) for i, row in rows.items()}
    around = [span for span in spans.values() if span[0] <= site.line <= span[1]]
    # A launch can stand among another's arguments.
    innermost = min(around, key=lambda span: span[1] - span[0], default=None)
    return [index for index, span in spans.items() if span == innermost]


def _row_for(site: Site, filename: str) -> Row:
    place = {"row": site.line, "column": 1}
    names = {"function": site.function, "kernel": site.kernel, "verdict": None, "reason": ""}
    return {"filename": filename, "location": place, "end_location": place, **names}


def _compare(row: Row, sites: Sequence[Site]) -> Joined:
    faulty = [site for site in sites if site.faults or site.expected]
    if not sites:
        status = "not-reached"
    elif faulty and row["verdict"] in _CLEARED:
        bypassed = row["verdict"] != "guarded" and all(site.helper for site in faulty)
        status = "helper" if bypassed else "disagree"
    elif faulty:
        status = "agree"
    elif not any(site.tested for site in sites):
        status = "untested"
    elif row["verdict"] not in _REPORTED:
        status = "agree"
    else:  # the linter's way in is not from a backward, so those launches say nothing of it
        status = "untested" if _only_in_backward(sites) else "disagree"
    return Joined(row, status, _saw(sites), sites)


def _only_in_backward(sites: Sequence[Site]) -> bool:
    return all(site.in_backward == site.tested for site in sites)


def _saw(sites: Sequence[Site]) -> str:
    if not sites:
        return "no test reached it"
    for site in sites:
        if site.faults:
            direct = f", which calls the helper `{site.helper}` directly" if site.helper else ""
            return f"a fault in {site.test}{direct}"
    if any(site.expected for site in sites):
        return "a fault that a test expected"
    if tested := sum(site.tested for site in sites):
        where = "from a backward" if _only_in_backward(sites) else "away from the test's device"
        return f"safe in {count(tested, 'launch')} {where}"
    return sites[0].note


def render(joined: Sequence[Joined]) -> Iterator[Line]:
    """A line for each launch on which the two do not agree, then the totals."""
    order = list(_STATUSES)
    for row, status, detail, _ in sorted(joined, key=lambda each: -order.index(each.status)):
        if status != "agree":
            place = "{}:{row}:{column}".format(shown_path(row["filename"]), **row["location"])
            verdict = f"the linter says {row['verdict']}; " if row["verdict"] else ""
            rest = f" `{row['kernel']}` in `{row['function']}`: {verdict}{detail}"
            style = "bold red" if status == "disagree" else "yellow"
            yield [(f"{place}: ", ""), (status, style), (rest, "")]
    counts = Counter(each.status for each in joined)
    tally = ", ".join(f"{counts[key]:,} {words}" for key, words in _STATUSES.items() if counts[key])
    yield [(count(len(joined), "launch") + (f": {tally}." if tally else "."), "")]


def write(sites: list[Site], listed: list[Listed], roots: Sequence[str], form: str | None) -> None:
    joined = join(sites, machine.launch_rows(listed), roots)
    if form == "json":
        sys.stdout.write(machine.dump([each.as_json() for each in joined]))
    else:
        terminal.write(render(joined))
