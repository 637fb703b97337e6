"""The formats that code hosts read. Their paths start at the root of the repository."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote

from devguard import __version__
from devguard.linter.findings import RULES, Finding, Problem, Rule, Span, Step
from devguard.linter.report.machine import dump, inert
from devguard.linter.report.notes import notes
from devguard.linter.report.safe import plain

_CHECKOUT_VARIABLES = ("GITHUB_WORKSPACE", "CI_PROJECT_DIR")  # for a checkout without `.git`


def _repository(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


@lru_cache
def _from_root(file: str) -> Path:
    """The working folder's repository comes first, since the file's own may be a submodule."""
    path, here = Path(file), Path.cwd()
    roots = _repository(here), _repository(path.parent), *map(os.getenv, _CHECKOUT_VARIABLES), here
    return next((path.relative_to(r) for r in roots if r and path.is_relative_to(r)), path)


def _in_file(span: Span) -> Span:
    """Hosts show a notebook as JSON, so the message has the cell."""
    return Span(1, 1, 1, 1, "") if span.cell else span


def _details(finding: Finding) -> list[str]:
    span = finding.span
    cell = f"cell {span.cell}, line {span.row}: " if span.cell else ""
    return [cell + finding.message, *notes(finding), f"help: {finding.help}"]


def _fingerprinted(findings: list[Finding]) -> Iterator[tuple[Finding, str]]:
    """No two share a fingerprint, and one keeps it when lines move."""
    seen = Counter[object]()
    for each in findings:
        key = _from_root(each.path).as_posix(), each.function.name, each.code, each.subject
        seen[key] += 1
        yield each, sha256(json.dumps([*key, seen[key]]).encode()).hexdigest()[:32]


def github(findings: list[Finding]) -> str:
    def data(text: str) -> str:
        return plain(text).replace("%", "%25")

    def field(text: str) -> str:
        return data(text).replace(":", "%3A").replace(",", "%2C")

    lines = []
    for each in findings:
        span, path = _in_file(each.span), _from_root(each.path).as_posix()
        where = f"line={span.row},col={span.column},endLine={span.end_row}"
        where += f",endColumn={span.end_column}" if span.row == span.end_row else ""
        text = f"{data(path)}:{span.row}:{span.column}: {each.code} "
        text += "%0A".join(map(data, _details(each)))
        lines.append(f"::error title=devguard ({each.code}),file={field(path)},{where}::{text}\n")
    return "".join(lines)


def gitlab(findings: list[Finding]) -> str:
    return dump(
        [
            {
                "check_name": each.code,
                "description": f"{each.code}: {_details(each)[0]}",
                "severity": "major",
                "fingerprint": fingerprint,
                "location": {
                    "path": _from_root(each.path).as_posix(),
                    "lines": {"begin": span.row, "end": span.end_row},
                },
            }
            for each, fingerprint in _fingerprinted(findings)
            for span in [_in_file(each.span)]
        ]
    )


def _location(file: str, **region: int) -> dict[str, Any]:
    path = _from_root(file)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")
    place = {"artifactLocation": {"uri": uri}, "region": region}
    return {"physicalLocation": {name: part for name, part in place.items() if part}}


def _text(text: str) -> dict[str, str]:
    """Square brackets would make a link, and braces a placeholder (SARIF 2.1.0, 3.11.5 and 6)."""
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": text.translate(str.maketrans(escapes))}


def _related(number: int, call: Step) -> dict[str, Any]:
    about = {"id": number, "message": _text(f"way in: a call in `{call.name}`")}
    return about | _location(call.path, startLine=1 if call.cell else call.row or 1)


def _result(finding: Finding, fingerprint: str) -> dict[str, Any]:
    names = ("startLine", "startColumn", "endLine", "endColumn")
    region = dict(zip(names, _in_file(finding.span)[:4], strict=True))
    calls = finding.way.calls if finding.way else ()
    return {
        "ruleId": finding.code,
        "ruleIndex": list(RULES).index(finding.code),
        "level": "error",
        "message": _text("\n".join(_details(finding))),
        "locations": [_location(finding.path, **region)],
        "relatedLocations": [_related(*each) for each in enumerate(calls, 1)],
        "partialFingerprints": {"primaryLocationLineHash": fingerprint},
    }


def _rule(code: str, rule: Rule) -> dict[str, Any]:
    """The paragraph after the summary says why the rule matters."""
    prose = [part for part in rule.page.split("\n\n") if not part.startswith("#")]
    return {
        "id": code,
        "name": rule.name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": " ".join(" ".join(prose[:2]).split())[:1024]},
        "help": {"text": rule.page, "markdown": rule.page},
        "defaultConfiguration": {"level": "error"},
        "properties": {"tags": ["correctness"], "precision": "high", "problem.severity": "error"},
    }


def sarif(findings: list[Finding], problems: list[Problem]) -> str:
    rules = [_rule(*each) for each in RULES.items()]
    notifications = [
        {
            "level": "error" if each.is_fatal else "warning",
            "message": _text(each.cause),
            "locations": [_location(each.path)],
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
        "results": [_result(*each) for each in _fingerprinted(findings)],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return inert(json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]})) + "\n"
