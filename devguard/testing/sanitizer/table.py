"""What a run saw at each launch site, as text and as JSON."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devguard.testing.frames import Site

_REPORT_VERSION = 1
_VERDICTS = (
    "safe",
    "untested",
    "expected",
    "fault",
)  # in the order shown, so that faults end the output


@dataclass
class Row:
    filename: str
    import_path: str  # the file's name below its import root, such as "package/ops/norm.py"
    line: int
    function: str
    kernel: str = ""
    launches: int = 0
    tested: int = 0  # those with a tensor away from the device that the test began on
    in_backward: int = 0  # of those, the safe ones for which autograd had selected the device
    faults: int = 0
    expected: int = 0  # faults that a test asked for, which are not counted above
    note: str = ""  # why a launch was not put to the test
    # One of the faults: its test, and the function that the test called.
    problem: str = ""
    test: str = ""
    entry: str = ""
    is_internal: bool | None = False  # None if only its callers can tell
    guarded_through: list[str] = field(default_factory=list)  # called under another's guard

    @classmethod
    def at(cls, site: Site) -> "Row":
        path = Path(os.path.abspath(site.filename))
        depth = site.module.count(".") + 1 + (path.stem == "__init__")
        return cls(str(path), "/".join(path.parts[-depth:]), site.line, site.function)

    @property
    def verdict(self) -> str:
        if self.faults:
            return "fault"
        if self.expected:
            return "expected"
        return "safe" if self.tested else "untested"

    @property
    def helper(self) -> str:
        """The internal function that the test called directly, if that is how the fault came."""
        by_callers = self.is_internal is None and self.entry in self.guarded_through
        return self.entry.rpartition(".")[2] if self.is_internal or by_callers else ""

    def add(self, other: "Row") -> None:
        # A fault through a public function is the better example. Else any order gives the same.
        if other.faults and (not self.faults or other._rank() < self._rank()):
            self.problem, self.test = other.problem, other.test
            self.entry, self.is_internal = other.entry, other.is_internal
        for name in ("launches", "tested", "in_backward", "faults", "expected"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.kernel, self.note = self.kernel or other.kernel, self.note or other.note
        self.guarded_through = sorted({*self.guarded_through, *other.guarded_through})

    def _rank(self) -> tuple[int, str]:
        return (False, None, True).index(self.is_internal), self.test

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["is_internal"], fields["guarded_through"]
        return {**fields, "helper": self.helper, "verdict": self.verdict}

    def remark(self) -> str:
        if self.faults:
            direct = f" calls the helper {self.helper} directly" if self.helper else ""
            return self.test + (direct if self.launches else f": {self.problem}")
        if self.expected:
            return f"faults that tests expected: {self.expected:,}"
        if not self.tested:
            return self.note
        if self.in_backward == self.tested:
            return "only in backward, where autograd selects the device"
        return ""


class Table:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, int], Row] = {}
        self.unfinished: dict[str, str] = {}  # the reason, by test

    def add(self, row: Row) -> None:
        if (known := self.rows.setdefault((row.filename, row.line), row)) is not row:
            known.add(row)

    def ordered(self) -> list[Row]:
        rows = self.rows.values()
        return sorted(rows, key=lambda r: (_VERDICTS.index(r.verdict), r.filename, r.line))

    def why_nothing_was_checked(self) -> str | None:
        rows = [row for row in self.rows.values() if row.launches]
        if any(row.tested for row in rows):
            return None
        if rows:
            return "; ".join(sorted({row.note for row in rows}))
        if self.unfinished:
            return "no test got as far as a Triton launch"
        return "no test launched a Triton kernel"

    def lines(self, root: Path) -> Iterator[tuple[str, str]]:
        """Each line of the table, with its verdict."""
        cells = [("verdict", "launches", "away", "faults", "site", "kernel", "")]
        for row in self.ordered():
            path = Path(row.filename)
            shown = path.relative_to(root) if path.is_relative_to(root) else row.import_path
            counts = f"{row.launches:,}", f"{row.tested:,}", f"{row.faults:,}"
            cells.append((row.verdict, *counts, f"{shown}:{row.line}", row.kernel, row.remark()))
        cells = [tuple(map(plain, line)) for line in cells]  # type: ignore[misc]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for line in cells if self.rows else ():
            padded = map("{:{}{}}".format, line, "<>>><<<", widths)
            yield "  ".join(padded).rstrip(), line[0]

    def totals(self) -> str:
        counts = Counter(row.verdict for row in self.rows.values())
        expected = f"{counts['expected']:,} with expected ones, " if counts["expected"] else ""
        return (
            f"Sites: {counts['fault']:,} with faults, {expected}"
            f"{counts['untested']:,} not put to the test, {counts['safe']:,} safe."
        )

    def write(self, path: Path, **about: object) -> None:
        report = {
            "version": _REPORT_VERSION,
            **about,
            "nothing_checked": self.why_nothing_was_checked(),
            "sites": [row.as_json() for row in self.ordered()],
            "unfinished": dict(sorted(self.unfinished.items())),
        }
        path.write_text(json.dumps(report, indent=1) + "\n")


def plain(text: str) -> str:
    """Users' text, unable to act on a terminal or on GitHub's runner, which obeys `##[`."""
    inert = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return inert.replace("##[", "##\\[")
