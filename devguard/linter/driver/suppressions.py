"""`# devguard: ignore[DG001] reason` comments, and DG008 for those that silence nothing."""

import re
from collections.abc import Iterator

from devguard.linter.findings import RULES, Finding, FunctionId, Span

_COMMENT = re.compile(r"#\s*devguard:\s*ignore\b(?:\s*\[([^\]]*)\])?")
_EVERY_CODE = "*"


class Suppressions:
    def __init__(self, path: str, comments: list[tuple[Span, str]]) -> None:
        self._file = FunctionId(path, 0, 0, "")
        self._rows: dict[int, tuple[Span, list[str]]] = {}
        self._used: set[tuple[int, str]] = set()
        for span, text in comments:
            if found := _COMMENT.search(text):
                codes = re.findall(r"[^\s,]+", found[1]) if found[1] is not None else [_EVERY_CODE]
                self._rows[span.row] = span._replace(column=span.column + found.start()), codes

    def silences(self, code: str, span: Span) -> bool:
        """A formatter may move the comment to any line of a long call."""
        for row in range(span.row, span.end_row + 1) if self._rows else ():
            for listed in self._rows[row][1] if row in self._rows else ():
                if listed in (code, _EVERY_CODE):
                    self._used.add((row, listed))
                    return True
        return False

    def unused(self, enabled: set[str]) -> Iterator[Finding]:
        """Call this last. A code that is switched off is given the benefit of the doubt."""
        for row, (span, codes) in self._rows.items():
            checked = [c for c in codes if c in enabled or c not in RULES]
            idle = [c for c in checked if (row, c) not in self._used and c != "DG008"]
            if _EVERY_CODE in idle and enabled != set(RULES):
                continue
            if idle and "DG008" not in codes:
                listed = ", ".join(c if c in RULES else f"{c} (no such rule)" for c in idle)
                what = "anything" if idle == [_EVERY_CODE] else listed
                message = f"this comment has no finding of {what} to silence"
                yield Finding("DG008", self._file, span, message, "remove it", ",".join(idle))
