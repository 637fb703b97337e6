"""The formats for programs."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from devguard import __version__
from devguard.linter.findings import RULES, Finding, Listed, Problem, Span
from devguard.linter.report.notes import notes, reason
from devguard.linter.report.safe import plain, shown_path
from devguard.linter.report.text import by_entry_point, by_rule


def dump(rows: list[Any]) -> str:
    """An array with one element a line."""
    return _inert(
        "[" + ",".join("\n" + json.dumps(row) for row in rows) + "\n" * bool(rows) + "]\n"
    )


def _inert(text: str) -> str:
    return text.replace("##[", "##\\u005b")


def _located(path: str, span: Span) -> dict[str, Any]:
    return {
        "filename": path,
        "location": {"row": span.row, "column": span.column},
        "end_location": {"row": span.end_row, "column": span.end_column},
    }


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


def _details(finding: Finding) -> list[str]:
    return [finding.message, *notes(finding), f"help: {finding.help}"]


def github(findings: list[Finding]) -> str:
    def data(text: str) -> str:
        return plain(text).replace("%", "%25")

    def field(text: str) -> str:
        return data(text).replace(":", "%3A").replace(",", "%2C")

    lines = []
    for each in findings:
        span, path = each.span, shown_path(each.path)
        where = f"line={span.row},col={span.column},endLine={span.end_row}"
        where += f",endColumn={span.end_column}" if span.row == span.end_row else ""
        text = f"{data(path)}:{span.row}:{span.column}: {each.code} "
        text += "%0A".join(map(data, _details(each)))
        lines.append(f"::error title=devguard ({each.code}),file={field(path)},{where}::{text}\n")
    return "".join(lines)


def _artifact(path: str) -> dict[str, str]:
    shown = Path(shown_path(path))
    uri = (
        shown.as_uri() if shown.is_absolute() else quote(shown.as_posix(), errors="surrogateescape")
    )
    return {"uri": uri}


def _sarif_text(text: str) -> dict[str, str]:
    """Square brackets would make a link, and braces a placeholder (SARIF 2.1.0, 3.11.5 and 6)."""
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": text.translate(str.maketrans(escapes))}


def _sarif_result(finding: Finding) -> dict[str, Any]:
    span = finding.span
    region = {
        "startLine": span.row,
        "startColumn": span.column,
        "endLine": span.end_row,
        "endColumn": span.end_column,
    }
    return {
        "ruleId": finding.code,
        "ruleIndex": list(RULES).index(finding.code),
        "level": "error",
        "message": _sarif_text("\n".join(_details(finding))),
        "locations": [
            {"physicalLocation": {"artifactLocation": _artifact(finding.path), "region": region}}
        ],
    }


def sarif(findings: list[Finding], problems: list[Problem]) -> str:
    rules = [
        {"id": code, "name": rule.name, "shortDescription": {"text": rule.summary}}
        for code, rule in RULES.items()
    ]
    notifications = [
        {
            "level": "error" if each.is_fatal else "warning",
            "message": _sarif_text(each.cause),
            "locations": [{"physicalLocation": {"artifactLocation": _artifact(each.path)}}],
        }
        for each in problems
    ]
    run = {
        "tool": {"driver": {"name": "devguard", "version": __version__, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {
                "executionSuccessful": not any(each.is_fatal for each in problems),
                "toolExecutionNotifications": notifications,
            }
        ],
        "results": [_sarif_result(finding) for finding in findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return _inert(json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]})) + "\n"
