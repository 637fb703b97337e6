"""Puts a report on one buffer into the terms of the Language Server Protocol."""

import re
from collections.abc import Iterable
from pathlib import Path

from lsprotocol import types
from pygls.workspace import PositionCodec

from devguard.linter.driver.session import Report
from devguard.linter.driver.suppressions import COMMENT
from devguard.linter.findings import Edit, Finding, Span, Step
from devguard.linter.report.notes import notes, reason
from devguard.linter.report.text import count
from devguard.linter.syntax.source import Source

FIX_ALL = "source.fixAll.devguard"
_LAUNCHES_SHOWN = 10


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text)


def _twin(row: int, lines: list[str], others: list[str]) -> int | None:
    """The nearest row of another text that reads the same."""
    same = (n for n, line in enumerate(others, 1) if [line] == lines[row - 1 : row])
    return min(same, key=lambda each: abs(each - row), default=None)


def moved_calls(old: Report | None, text: str) -> dict[int, list[Finding]]:
    """The marks on calls stay with their lines until the next thorough look."""
    if not (old and old.calls):
        return {}
    before, now = _lines(old.text), _lines(text)
    return {twin: its for row, its in old.calls.items() if (twin := _twin(row, before, now))}


class Page:
    def __init__(self, path: str, uri: str, report: Report, codec: PositionCodec) -> None:
        self.path, self.uri = path, uri
        self._report, self._codec, self._lines = report, codec, _lines(report.text)

    def _position(self, row: int, column: int) -> types.Position:
        line = "".join(self._lines[row - 1 : row])
        bom = line.startswith("\ufeff") and row == 1  # the analysis does not count it
        return types.Position(row - 1, self._codec.client_num_units(line[: column - 1 + bom]))

    def _range(self, span: Span | Edit) -> types.Range:
        return types.Range(self._position(*span[:2]), self._position(*span[2:4]))

    def _code_of(self, row: int) -> types.Range:
        line = "".join(self._lines[row - 1 : row]).rstrip()
        return self._range(Span(row, len(line) - len(line.lstrip()) + 1, row, len(line) + 1, ""))

    def _related(self, step: Step, message: str) -> types.DiagnosticRelatedInformation:
        row = 1 if step.cell else step.row or 1
        if step.path == self.path:
            place = types.Location(self.uri, self._code_of(row))
        else:
            start = types.Position(row - 1, 0)
            place = types.Location(Path(step.path).as_uri(), types.Range(start, start))
        return types.DiagnosticRelatedInformation(place, message)

    def _finding(self, finding: Finding) -> types.Diagnostic:
        way, related = finding.way, []
        if way and way.entry.path:
            related.append(self._related(way.entry, f"`{way.entry.name}` {way.why}"))
        if way:
            calls = dict.fromkeys((*way.calls, *way.unguarded))
            related += [self._related(s, f"way in: a call in `{s.name}`") for s in calls]
        lines = [finding.message, *notes(finding._replace(obstacle="")), f"help: {finding.help}"]
        return types.Diagnostic(
            self._range(finding.span),
            "\n".join(lines),
            types.DiagnosticSeverity.Warning,
            finding.code,
            source="devguard",
            related_information=related,
        )

    def _call(self, row: int, findings: list[Finding]) -> types.Diagnostic:
        what = count(len(findings), "launch") if findings[1:] else f"`{findings[0].subject}`"
        related = [
            self._related(Step("", each.path, each.span.row, each.span.cell), each.message)
            for each in findings[:_LAUNCHES_SHOWN]
        ]
        return types.Diagnostic(
            self._code_of(row),
            f"this call reaches {what} without a guard for its tensors' device",
            types.DiagnosticSeverity.Information,
            findings[0].code,
            source="devguard",
            related_information=related,
        )

    def diagnostics(self) -> list[types.Diagnostic]:
        report, error = self._report, types.DiagnosticSeverity.Error
        problems = [
            types.Diagnostic(self._code_of(p.row or 1), p.cause, error, source="devguard")
            for p in report.problems
        ]
        calls = [self._call(*each) for each in sorted((report.calls or {}).items())]
        return [*problems, *map(self._finding, report.findings), *calls]

    def hover(self, row: int, text: str) -> types.Hover | None:
        row = _twin(row, _lines(text), self._lines) or 0
        shown = {each.order for each in self._report.findings}
        for each in self._report.launches:
            if each.span.row <= row <= each.span.end_row:
                is_open = each.finding and each.verdict != "suppressed"
                is_known = is_open and each.finding and each.finding.order not in shown
                verdict = each.verdict + ", in the baseline" * bool(is_known)
                value = f"devguard: `{each.kernel}` is {verdict}: {reason(each)}"
                return types.Hover(types.MarkupContent(types.MarkupKind.PlainText, value))
        return None

    def within(self, rows: types.Range) -> list[Finding]:
        first, last = rows.start.line + 1, rows.end.line + 1
        return [f for f in self._report.findings if f.span.row <= last and first <= f.span.end_row]

    def actions(
        self, rows: types.Range, fixed: list[Finding], all_edits: tuple[Edit, ...]
    ) -> list[types.CodeAction]:
        found, edits = [], {each.order: each.edits for each in fixed}
        for finding in self.within(rows):
            if finding.order in edits:
                title = f"Guard `{finding.subject}` ({finding.code})"
                found.append(self._action(title, edits[finding.order], finding))
                found[-1].is_preferred = True
            if finding.code != "DG008":
                title = f"Suppress {finding.code} here"
                found.append(self._action(title, [self._suppression(finding)], finding))
        return found + [self._action("Fix all in this file", all_edits, None)] * bool(all_edits)

    def _action(self, title: str, edits: Iterable[Edit], of: Finding | None) -> types.CodeAction:
        changes = [types.TextEdit(self._range(each), each.content) for each in edits]
        return types.CodeAction(
            f"devguard: {title}",
            types.CodeActionKind.QuickFix.value if of else FIX_ALL,
            [self._finding(of)] if of else None,
            edit=types.WorkspaceEdit({self.uri: changes}),
        )

    def _suppression(self, finding: Finding) -> Edit:
        """It joins a list that is there, or else goes on the first line that can end in one."""
        source, span = Source("\n".join(self._lines).removeprefix("\ufeff") + "\n"), finding.span
        for at, comment in source.comments():
            found = COMMENT.search(comment)
            if found and found["codes"] and span.row <= source.row(at) <= span.end_row:
                start = at + found.start("codes")
                return Edit(*source.span(start, start)[:4], f"{finding.code}, ")
        at = sum(len(line) + 1 for line in source.text.split("\n")[: span.row - 1])
        end = source.masked.index("\n", at)
        return Edit(*source.span(end, end)[:4], f"  # devguard: ignore[{finding.code}]")
