"""The analysis sees a notebook as one text. This puts what it found back in terms of cells."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from devguard.linter.errors import SourceError
from devguard.linter.findings import Edit, Finding, Listed, Problem, Span, Step
from devguard.linter.semantic.files import is_notebook
lazy from devguard.linter.syntax.notebook import Notebook, lines_of


class Cells:
    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._notebook = cache(lambda path: Notebook(read(path)))

    def _placed[Item: (Step, Problem)](self, item: Item) -> Item:
        if not (item.row and is_notebook(item.path)):
            return item
        cell, row = self._notebook(item.path).place(item.row)
        return item._replace(cell=cell, row=row)

    def _span(self, path: str, span: Span) -> Span:
        if not is_notebook(path):
            return span
        cell, row = self._notebook(path).place(span.row)
        return span._replace(cell=cell, row=row, end_row=row + span.end_row - span.row)

    def problem(self, problem: Problem) -> Problem:
        return self._placed(problem)

    def listed(self, row: Listed) -> Listed:
        return row._replace(
            span=self._span(row.path, row.span),
            guards=(*map(self._placed, row.guards),),
            finding=row.finding and self.finding(row.finding),
        )

    def finding(self, finding: Finding) -> Finding:
        way, path = finding.way, finding.path
        if way and any(is_notebook(s.path) for s in (way.entry, *way.calls, *way.unguarded)):
            calls, unguarded = ((*map(self._placed, s),) for s in (way.calls, way.unguarded))
            way = way._replace(entry=self._placed(way.entry), calls=calls, unguarded=unguarded)
            finding = finding._replace(way=way)
        if not is_notebook(path):
            return finding

        def line(found: re.Match[str]) -> str:
            return "at line {1} of cell {0}".format(*self._notebook(path).place(int(found[1])))

        notes = (*(re.sub(r"at line (\d+)", line, note) for note in finding.notes),)
        edits = (*self._edits(path, finding.edits),) if finding.edits else ()
        return finding._replace(span=self._span(path, finding.span), notes=notes, edits=edits)

    def _edits(self, path: str, edits: tuple[Edit, ...]) -> Iterator[Edit]:
        """Each replaces a whole cell."""
        notebook = self._notebook(path)
        lines = lines_of(notebook.python.decode())
        for edit in reversed(edits):
            lines[edit.row - 1 : edit.end_row - 1] = [edit.content]
        with suppress(SourceError):
            for cell, (old, new) in notebook.changed("".join(lines).encode()).items():
                rows = old.split("\n")
                yield Edit(1, 1, len(rows), len(rows[-1]) + 1, new, cell)
