"""`# devguard: ignore[DG001] reason` comments, and DG008 for those that silence nothing."""

import re
from collections.abc import Iterator

from devguard.linter.findings import RULES, Finding, FunctionId, Span

_NAMES = "|".join(rule.name for rule in RULES.values())
_CODE_NEXT = rf"[^\w#]*(?i:DG?\W?\d|0\d\d|{_NAMES})"
_LISTED = r"\s*\[(?P<codes>[\s,]*[^\s,\]][^\]]*)\]"
_BARE = rf"(?=[:,.;]?(?:\s|#|$))(?![:\s]*\[|{_CODE_NEXT})"  # a reason may follow, but not a code
COMMENT = re.compile(rf"#\s*devguard:\s*ignore(?:{_LISTED}|{_BARE})")
_ATTEMPT = re.compile(
    rf"#\s*devguard(?:\s*:\s*(?i:ign|noqa|disable)|(?:\s*:|\W+ignore\b)\s*[\w-]*{_CODE_NEXT})"
)
_MALFORMED = "this comment is malformed, so it silences nothing"
_EVERY_CODE = "*"


class Suppressions:
    def __init__(self, path: str, comments: list[tuple[Span, str]]) -> None:
        self._file = FunctionId(path, 0, 0, "")
        self._rows: dict[int, tuple[Span, list[str]]] = {}
        self._used: set[tuple[int, str]] = set()
        self._malformed: list[Span] = []
        for span, text in comments:
            if found := COMMENT.search(text):
                codes = re.findall(r"[^\s,]+", found["codes"] or _EVERY_CODE)
                self._rows[span.row] = span._replace(column=span.column + found.start()), codes
            elif found := _ATTEMPT.search(text):
                self._malformed.append(span._replace(column=span.column + found.start()))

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
        for span in self._malformed:
            form = "write it as `# devguard: ignore[CODE] reason`"
            yield Finding("DG008", self._file, span, _MALFORMED, form, "malformed")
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
