"""Cuts a file into units without parsing it, so that libcst reads only those that matter.

A unit is a top-level statement or a member of a top-level class. The tests hold this against `ast`.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from devguard.analysis.syntax.source import Source, line_end
from devguard.errors import SourceError

NO_CLASS = -1
_OPENER = (
    r"(?:(?:async[ \t]+)?(?P<kind>def|class)[ \t]+(?P<name>[^\s(:\[]+)"
    r"|(?P<decorator>@)|(?P<clause>else|elif|except|finally)\b|[^\s)\]}])"
)
_IMPORT = re.compile(r"import\b(?<!\wimport)[ \t]*(\([^)]*\)|[^\n;]*)")
_FROM = re.compile(r"\bfrom\b([\w. \t]+)$")
_BODY_INDENT = re.compile(r":[ \t]*\n(?:[ \t\f]*\n)*([ \t]+)")
_TARGETS = re.compile(
    r"(?:^|[\n;:])[ \t]*(?=[\w(*])((?:[\w \t,()*]+=(?!=))+|\w+(?=[ \t]*:[^=\n]+=))"
    r"|\b(?:def|class|as)[ \t]+(\w+)|\bfor[ \t]([\w \t,()]+?)\bin\b"
)
_ONE_TARGET = re.compile(r'\s*(?:"|(?!try\b)(\w+)(?::| = (?![\w ,]+=[^=])))')
_GLOBAL = re.compile(r"global[ \t]([\w \t,]+)")
WORD = re.compile(r"\w+")


class Unit(NamedTuple):
    kind: str  # "def", "class", "import" or "other"
    name: str
    start: int  # the start of its first line, decorators included
    header: int  # the start of the `def` or `class` line
    end: int
    owner: int  # the class unit that it is a member of


class Import(NamedTuple):
    """`from module import name as alias`. `import a.b` has no name, and binds `a` to module `a`."""

    unit: int
    alias: str
    module: str
    name: str
    loads: str = ""  # `a.b`, for `import a.b`


@dataclass
class Outline:
    units: list[Unit] = field(default_factory=list)
    imports: dict[str, list[Import]] = field(default_factory=dict)  # by alias
    # The units that may bind a name, in the module or in a class. Keyed (owner, name).
    binders: dict[tuple[int, str], list[int]] = field(default_factory=dict)
    global_binders: dict[str, list[int]] = field(default_factory=dict)
    exports: set[str] = field(default_factory=set)
    error: tuple[str, int] | None = None  # why there are no units, and the row

    def all_imports(self) -> list[Import]:
        return [entry for entries in self.imports.values() for entry in entries]

    def unit_at(self, offset: int) -> int:
        return bisect_right(self.units, offset, key=lambda unit: unit.start) - 1


def outline(source: Source) -> Outline:
    result = Outline()
    for unit in _split(source, 0, len(source.masked), "", NO_CLASS):
        result.units.append(unit)
        if unit.kind == "class":
            result.units += _members(source, unit, len(result.units) - 1)
    for index, unit in enumerate(result.units):
        for name in _bound_names(source, unit):
            result.binders.setdefault((unit.owner, name), []).append(index)
        if unit.kind == "other" and source.masked.find("__all__", unit.start, unit.end) >= 0:
            result.exports.update(re.findall(r"""["'](\w+)["']""", _code(source, unit)))
    _add_imports(source, result)
    for found in _GLOBAL.finditer(source.masked):
        for name in WORD.findall(found[1]):
            result.global_binders.setdefault(name, []).append(result.unit_at(found.start()))
    return result


def _split(source: Source, start: int, end: int, indent: str, owner: int) -> Iterator[Unit]:
    """The statements of one block."""
    first = header = checked = -1
    kind, name, depth, decorated = "", "", 0, False
    opener = re.compile(f"\n\f*{indent}{_OPENER}")
    for found in opener.finditer("\n" + source.masked[start:end]):
        at = start + found.start()
        depth += source.depth(max(checked, start), at)
        checked = at
        if depth or found["clause"]:
            continue
        if not decorated:
            if first >= 0:
                yield Unit(kind, name, first, header, at, owner)
            first = at
        header, decorated, name = at, bool(found["decorator"]), found["name"] or ""
        kind = found["kind"] or ("import" if _is_import(source, at) else "other")
    if depth + source.depth(max(checked, start), end):
        raise SourceError("brackets do not balance", source.row(max(header, start)))
    if first >= 0:
        yield Unit(kind, name, first, header, end, owner)
    elif source.masked[start:end].strip():
        raise SourceError("unexpected indent", source.row(start))


def _is_import(source: Source, at: int) -> bool:
    masked = source.masked
    return (
        masked.startswith(("import ", "from "), at) and ";" not in masked[at : line_end(masked, at)]
    )


def _members(source: Source, unit: Unit, index: int) -> Iterator[Unit]:
    for found in _BODY_INDENT.finditer(source.masked, unit.header, unit.end):
        if not source.depth(unit.header, found.start()):
            return _split(source, found.start(1), unit.end, found[1], index)
    return iter(())


def _bound_names(source: Source, unit: Unit) -> list[str]:
    if unit.kind != "other":
        return [unit.name] if unit.name else []
    masked = source.masked
    simple = _ONE_TARGET.match(masked, unit.start, unit.end)
    if simple and masked.find(";", unit.start, unit.end) < 0:
        return [simple[1]] if simple[1] else []
    found = _TARGETS.findall(masked[unit.start : unit.end])
    return list(dict.fromkeys(WORD.findall(" ".join(map("".join, found)))))


def _code(source: Source, unit: Unit) -> str:
    return re.sub(r"#.*", "", source.text[unit.start : unit.end])


def _add_imports(source: Source, result: Outline) -> None:
    masked = source.masked
    for found in _IMPORT.finditer(masked):
        index = result.unit_at(found.start())
        unit = result.units[index]
        origin = _FROM.search(masked, masked.rfind("\n", 0, found.start()) + 1, found.start())
        module = "".join(origin[1].split()) if origin else ""
        for words in map(str.split, found[1].strip("()").split(",")):
            if not words:
                continue
            if origin:
                entry = Import(index, words[-1], module, words[0])
            else:
                alias = words[-1].partition(".")[0]
                entry = Import(index, alias, words[0] if len(words) > 1 else alias, "", words[0])
            result.imports.setdefault(entry.alias, []).append(entry)
            if unit.kind != "def":
                binders = result.binders.setdefault((unit.owner, entry.alias), [])
                if index not in binders:
                    binders.append(index)
                    binders.sort()
