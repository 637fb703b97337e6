"""The formats for people. A line is a list of pieces of text, each with a rich style."""

from collections import Counter
from collections.abc import Iterable, Iterator
from unicodedata import east_asian_width

from devguard.linter.findings import RULES, Finding, Listed, Span
from devguard.linter.report.notes import notes, reason
from devguard.linter.report.safe import in_cell, plain, shown_path

Line = list[tuple[str, str]]
_WIDEST = 200
_ENTRY_POINTS_SHOWN = 20
_BAD = ("unguarded", "wrong-guard")


def _position(path: str, span: Span) -> str:
    return f"{shown_path(path)}{in_cell(span.cell)}:{span.row}:{span.column}"


def _title(finding: Finding) -> Line:
    mark = [("[*] ", "cyan")] if finding.fix else []
    return [(f"{finding.code} ", "bold red"), *mark, (finding.message, "bold")]


def concise(findings: list[Finding]) -> Iterator[Line]:
    for finding in findings:
        yield [(_position(finding.path, finding.span) + ": ", ""), *_title(finding)]


def full(findings: list[Finding]) -> Iterator[Line]:
    for finding in findings:
        span = finding.span
        margin = " " * len(str(span.row))
        end = span.end_column - 1 if span.end_row == span.row else len(span.line)
        before = span.line[: span.column - 1].expandtabs(4)[-_WIDEST:]
        marked, after = span.line[span.column - 1 : end][:_WIDEST], span.line[end:][:_WIDEST]
        yield _title(finding)
        yield [(f"{margin}--> ", "blue"), (_position(finding.path, span), "")]
        yield [(f"{margin} |", "blue")]
        yield [(f"{span.row} | ", "blue"), ((before + marked + after).replace("\t", " "), "")]
        yield [(f"{margin} | ", "blue"), (" " * _width(before) + "^" * _width(marked), "bold red")]
        for note in notes(finding):
            yield [(f"{margin} = ", "blue"), (note, "")]
        yield [("help: ", "bold cyan"), (finding.help, "")]
        yield []


def _width(text: str) -> int:
    shown = plain(text.replace("\t", " "))
    return len(shown) if shown.isascii() else sum(1 + (east_asian_width(c) in "WF") for c in shown)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def summary(
    findings: list[Finding], fixed: int, baselined: int, failed: bool, unread: dict[str, int]
) -> Iterator[Line]:
    extra = f" {count(baselined, 'finding')} in the baseline." if baselined else ""
    if fixed:
        total = count(len(findings) + fixed, "finding")
        yield [(f"Found {total} ({fixed:,} fixed, {len(findings):,} remaining).{extra}", "")]
    elif findings:
        yield [(f"Found {count(len(findings), 'finding')}.{extra}", "")]
    elif not failed:
        yield [("No findings." if unread else "All checks passed!", "green"), (extra, "")]
    if unread:
        names = ", ".join(f"{name} ({count(n, 'file')})" for name, n in sorted(unread.items()))
        yield [(f"Not checked, as devguard cannot read them: the launches of {names}.", "yellow")]
    if fixable := sum(finding.fix is not None for finding in findings):
        yield [("[*] ", "cyan"), (f"{fixable:,} fixable with `--fix`.", "")]


def by_rule(findings: list[Finding]) -> list[tuple[str, int, int]]:
    """Each code, with its findings and how many of them are fixable."""
    fixable = Counter(finding.code for finding in findings if finding.fix)
    counts = Counter(finding.code for finding in findings)
    return [(code, number, fixable[code]) for code, number in counts.most_common()]


def by_entry_point(findings: list[Finding]) -> list[tuple[str, int, int]]:
    """Each entry point, with the launches that it reaches and those that only it reaches."""
    alone = Counter(f.entry_points[0] for f in findings if len(f.entry_points) == 1)
    reached = Counter(entry for finding in findings for entry in finding.entry_points)
    rows = [(f"{shown_path(e.path)}: {e.name}", number, alone[e]) for e, number in reached.items()]
    return sorted(rows, key=lambda row: (-row[2], -row[1], row[0]))


def statistics(findings: list[Finding]) -> Iterator[Line]:
    for code, number, fixable in by_rule(findings):
        note = f" ({fixable:,} fixable)" if fixable else ""
        yield [(f"{number:6,}  ", "bold"), (code, "bold red"), (f"  {RULES[code].name}{note}", "")]
    if entries := by_entry_point(findings):
        yield []
        yield [("clears  reaches  unguarded entry point", "bold")]
        for entry, reached, alone in entries[:_ENTRY_POINTS_SHOWN]:
            yield [(f"{alone:6,}  {reached:7,}  {entry}", "")]
        if len(entries) > _ENTRY_POINTS_SHOWN:
            more = len(entries) - _ENTRY_POINTS_SHOWN
            yield [(f"and {more:,} more; `--output-format json` lists them all", "")]
        yield []


def launches(rows: list[Listed]) -> Iterator[Line]:
    for row in rows:
        verdict = (row.verdict, "bold red" if row.verdict in _BAD else "green")
        rest = (f" `{row.kernel}` in `{row.function}`: {reason(row)}", "")
        yield [(_position(row.path, row.span) + ": ", ""), verdict, rest]
    tally = ", ".join(f"{n:,} {v}" for v, n in Counter(r.verdict for r in rows).most_common())
    yield [(count(len(rows), "launch") + (f": {tally}." if tally else "."), "")]


def as_plain(lines: Iterable[Line]) -> str:
    return "".join([plain("".join([text for text, _ in line])) + "\n" for line in lines])
