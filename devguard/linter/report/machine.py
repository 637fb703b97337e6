"""The formats for programs."""

import json
from typing import Any

from devguard.linter.findings import RULES, Edit, Finding, Listed, Span
from devguard.linter.report.notes import notes, reason
from devguard.linter.report.text import by_entry_point, by_rule


def dump(rows: list[Any]) -> str:
    """An array with one element a line."""
    return inert("[" + ",".join("\n" + json.dumps(row) for row in rows) + "\n" * bool(rows) + "]\n")


def inert(text: str) -> str:
    return text.replace("##[", "##\\u005b")


def _range(span: Span | Edit) -> dict[str, Any]:
    return {
        "cell": span.cell or None,
        "location": {"row": span.row, "column": span.column},
        "end_location": {"row": span.end_row, "column": span.end_column},
    }


def _located(path: str, span: Span) -> dict[str, Any]:
    return {"filename": path} | _range(span)


def _fix(finding: Finding) -> dict[str, Any] | None:
    edits = [{"content": each.content} | _range(each) for each in finding.edits]
    return {"applicability": "safe", "message": finding.help, "edits": edits} if edits else None


def findings_json(findings: list[Finding]) -> str:
    return dump(
        [
            {
                "code": each.code,
                "name": RULES[each.code].name,
                "message": each.message,
                **_located(each.path, each.span),
                "function": each.function.name,
                "kernel": each.subject,
                "notes": notes(each),
                "help": each.help,
                "fixable": each.fix is not None,
                "fix": _fix(each),
            }
            for each in findings
        ]
    )


def launches_json(rows: list[Listed]) -> str:
    return dump(launch_rows(rows))


def launch_rows(rows: list[Listed]) -> list[dict[str, Any]]:
    return [
        _located(each.path, each.span)
        | {"function": each.function, "kernel": each.kernel}
        | {"verdict": each.verdict, "reason": reason(each)}
        for each in rows
    ]


def statistics_json(findings: list[Finding]) -> str:
    rules = [
        {"code": code, "name": RULES[code].name, "count": number, "fixable_count": fixable}
        for code, number, fixable in by_rule(findings)
    ]
    entries = [
        {"entry_point": entry, "reaches": reached, "clears": alone}
        for entry, reached, alone in by_entry_point(findings)
    ]
    return dump([*rules, *entries])
