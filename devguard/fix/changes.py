"""Turns the fixable findings of each file into its new bytes. Nothing here writes."""

import re
import sys
import tokenize
from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from devguard.analysis.module import Module
from devguard.analysis.syntax.outline import NO_CLASS, outline
from devguard.analysis.syntax.source import Source
from devguard.analysis.syntax.validity import check_syntax
from devguard.errors import SourceError
from devguard.findings import Finding, Problem
from devguard.fix.edits import UnitEditor
from devguard.fix.guard_choice import Guard, GuardChoice
from devguard.fix.verify import normalised
from devguard.parallel import share
from devguard.project import Project

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # `splitlines` would split on more


class Change(NamedTuple):
    path: str
    before: bytes
    after: bytes
    fixed: int


def plan_changes(project: Project, findings: list[Finding]) -> tuple[list[Change], list[Problem]]:
    by_path: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_path[finding.path].append(finding)
    choice = GuardChoice(project)

    def plan(path: str) -> Change | Problem:
        try:
            return _change(project.package.modules[path], by_path[path], choice)
        except SourceError as error:
            return Problem(path, error.cause, error.row)

    made = [result for _, result in share(list(by_path), plan)]
    return [m for m in made if isinstance(m, Change)], [m for m in made if isinstance(m, Problem)]


def _change(module: Module, findings: list[Finding], choice: GuardChoice) -> Change:
    source, units, before = module.source, module.outline.units, module.read()
    # Its reader must know CR line ends too, or the coding line is looked for in the whole file.
    encoding = tokenize.detect_encoding(iter([*before.splitlines(True)[:2], b""]).__next__)[0]
    lines = _LINE.findall(before.decode(encoding))
    if "".join(lines).encode(encoding) != before:
        raise SourceError(f"not fixed: writing it as {encoding} would change other bytes")
    newline = next((line[len(line.rstrip("\r\n")) :] for line in lines), "") or "\n"
    step = (re.findall(r":[ \t]*\n+([ \t]+)\S", source.masked) or ["    "])[0]

    first_rows = [source.row(unit.start) for unit in units] + [len(lines) + 1]
    by_unit: dict[int, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_unit[bisect_right(first_rows, finding.span.row) - 1].append(finding)
    rows = {index: slice(first_rows[index] - 1, first_rows[index + 1] - 1) for index in by_unit}
    editors = {i: UnitEditor(lines[rows[i]], first_rows[i], step, newline) for i in by_unit}

    guarded = [
        i for i, each in by_unit.items() if any(f.fix and f.fix.action == "guard" for f in each)
    ]
    guard = _usable_guard(module, choice, {i: editors[i] for i in guarded}) if guarded else None
    for index, editor in editors.items():
        lines[rows[index]] = editor.apply(by_unit[index], guard)
    if guard and guard.import_line:
        row, gap = _import_row(module, guard, min(guarded))
        lines.insert(row, guard.import_line + newline * (1 + gap))
    text = "".join(lines)
    _check_whole(module, text, added=int(bool(guard and guard.import_line)))
    try:
        return Change(module.path, before, text.encode(encoding), len(findings))
    except UnicodeError:
        raise SourceError(f"not fixed: {encoding} cannot spell the guard's name") from None


def _usable_guard(module: Module, choice: GuardChoice, editors: dict[int, UnitEditor]) -> Guard:
    units = module.outline.units
    on_import = min((i for i in editors if units[i].kind != "def"), default=len(units))
    for guard in choice.for_file(module):
        bound_at = min(module.outline.binders.get((NO_CLASS, guard.name), [0]))
        in_time = guard.import_line or bound_at <= on_import
        if in_time and not any(editor.binds(guard.name) for editor in editors.values()):
            return guard
    raise SourceError("not fixed: the guard's name is taken, or importing it would make a cycle")


def _import_row(module: Module, guard: Guard, first_use: int) -> tuple[int, int]:
    """How many lines go above the new import, and how many blank ones below it."""
    source, outline_ = module.source, module.outline
    units = outline_.units[:first_use]
    opening: list[int] = []  # the first run of imports
    for index, unit in enumerate(units):
        if unit.kind == "import" and unit.owner == NO_CLASS:
            opening.append(index)
        elif opening and source.masked.find("__future__", units[opening[-1]].start, unit.start) < 0:
            break
    if not opening:
        has_docstring = bool(units) and re.match(r'\w{0,2}"', source.masked[units[0].start :])
        anchor = outline_.units[0]
        end = anchor.start + len(source.masked[anchor.start : anchor.end].rstrip())
        return (source.row(end) if has_docstring else source.row(anchor.start) - 1), 1

    def sorts_before(index: int) -> bool:
        """Keeps to isort's order, as far as the file does."""
        words, new = (
            source.masked[units[index].start : units[index].end].split(),
            guard.import_line.split(),
        )
        root = words[1].partition(".")[0]
        if root in sys.stdlib_module_names:
            return True
        if root == new[1].partition(".")[0]:
            return words[1] <= new[1]
        return (
            new[0] == "from"
            and bool(root)
            and _is_foreign(module, root)
            or (new[0] == words[0] == "import" and words[1] < new[1])
        )

    earlier = [index for index in opening if sorts_before(index)]
    after = earlier[-1] if earlier else -1
    if after != opening[-1] and (not earlier or not guard.import_line.startswith("from")):
        following = opening[opening.index(after) + 1] if earlier else opening[0]
        if (
            units[following].start == 0
            or source.text[: units[following].start].rstrip("\n").rpartition("\n")[2][:1] != "#"
            or not earlier
        ):
            return source.row(units[following].start) - 1, 0
    unit = units[after]
    return source.row(unit.start + len(source.masked[unit.start : unit.end].rstrip())), 0


def _is_foreign(module: Module, root: str) -> bool:
    return root not in module.folder.split("/")


def _check_whole(module: Module, text: str, added: int) -> None:
    """Each edited unit is verified; this shows that they still fit together."""
    source = Source(normalised(text))
    after = outline(source)
    check_syntax(source, after)
    if len(after.units) != len(module.outline.units) + added:
        raise SourceError("not fixed: the edit would have changed more than it should")
