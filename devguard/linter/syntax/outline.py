"""Cuts a file into units without parsing it, so that libcst reads only those that matter.

A unit is a top-level statement or a member of a top-level class. The tests hold this against `ast`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from devguard.linter.errors import SourceError
from devguard.linter.syntax.source import Source

NO_CLASS = -1
_OPENER = (
    r"(?:(?:async[ \t]+)?(?P<kind>def|class)[ \t]+(?P<name>[^\s(:\[]+)"
    r"|(?P<decorator>@)|(?P<clause>else|elif|except|finally)\b|[^\s)\]}])"
)
_BODY_INDENT = re.compile(r":[ \t]*\n(?:[ \t\f]*\n)*([ \t]+)")


class Unit(NamedTuple):
    """The unit of a class with a block of members ends where they start."""

    kind: str  # "def", "class" or "other"
    name: str
    start: int  # the start of its first line, decorators included
    header: int  # the start of the `def` or `class` line
    end: int
    owner: int  # the class unit that it is a member of


def outline(source: Source) -> list[Unit]:
    units: list[Unit] = []
    for unit in _split(source, 0, len(source.masked), "", NO_CLASS):
        members = list(_members(source, unit, len(units))) if unit.kind == "class" else []
        units += [unit._replace(end=members[0].start), *members] if members else [unit]
    return units


def _split(source: Source, start: int, end: int, indent: str, owner: int) -> Iterator[Unit]:
    """The statements of one block."""
    first = header = -1
    kind, name, depth, checked, decorated = "", "", 0, start, False
    opener, count = re.compile(f"\n\f*{indent}{_OPENER}"), source.parens.count
    for found in opener.finditer("\n" + source.masked[start:end]):
        at = start + found.start()
        depth += count("(", checked, at) - count(")", checked, at)
        checked = at
        if depth or found["clause"]:
            continue
        if not decorated:
            if first >= 0:
                yield Unit(kind, name, first, header, at, owner)
            first = at
        header, decorated = at, bool(found["decorator"])
        kind, name = found["kind"] or "other", found["name"] or ""
    if depth + source.depth(checked, end):
        raise SourceError("brackets do not balance", source.row(max(header, start)))
    if first >= 0:
        yield Unit(kind, name, first, header, end, owner)
    elif source.masked[start:end].strip():
        raise SourceError("unexpected indent", source.row(start))


def _members(source: Source, unit: Unit, index: int) -> Iterator[Unit]:
    for found in _BODY_INDENT.finditer(source.masked, unit.header, unit.end):
        if not source.depth(unit.header, found.start()):
            return _split(source, found.start(1), unit.end, found[1], index)
    return iter(())
