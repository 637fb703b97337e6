"""Turns the fixable findings of each file into its new bytes. Nothing here writes."""

import re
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
from devguard.fix.imports import import_position
from devguard.fix.verify import normalised
from devguard.parallel import share
from devguard.project import Project

_FIRST_INDENT = re.compile(r":[ \t]*\n+([ \t]+)\S")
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
            return Problem(path, error.cause, error.row, is_fatal=False)

    made = [result for _, result in share(list(by_path), plan)]
    return [m for m in made if isinstance(m, Change)], [m for m in made if isinstance(m, Problem)]


def _change(module: Module, findings: list[Finding], choice: GuardChoice) -> Change:
    before = module.read()
    # `splitlines` on bytes knows CR line ends, and no others that Python does not.
    encoding, _ = tokenize.detect_encoding(iter([*before.splitlines(True)[:2], b""]).__next__)
    text = before.decode(encoding)
    if text.encode(encoding) != before:
        raise SourceError(f"not fixed: writing it as {encoding} would change other bytes")
    try:
        after = _edited(module, _LINE.findall(text), findings, choice).encode(encoding)
    except UnicodeError:
        raise SourceError(f"not fixed: {encoding} cannot spell the guard's name") from None
    return Change(module.path, before, after, len(findings))


def _edited(module: Module, lines: list[str], findings: list[Finding], choice: GuardChoice) -> str:
    source = module.source
    newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
    first_indent = _FIRST_INDENT.search(source.masked)
    step = first_indent[1] if first_indent else "    "
    starts = [source.row(unit.start) - 1 for unit in module.outline.units] + [len(lines)]
    by_unit: dict[int, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_unit[bisect_right(starts, finding.span.row - 1) - 1].append(finding)
    editors = {
        i: UnitEditor(lines[starts[i] : starts[i + 1]], starts[i] + 1, step, newline)
        for i in by_unit
    }
    guarded = {
        i: (editors[i], each)
        for i, each in by_unit.items()
        if any(f.fix and f.fix.action == "guard" for f in each)
    }
    guard = _usable_guard(module, choice, guarded) if guarded else None
    for index, editor in editors.items():
        lines[starts[index] : starts[index + 1]] = editor.apply(by_unit[index], guard)
    if guard and guard.import_line:
        row, gap = import_position(module, guard.import_line, min(guarded))
        lines.insert(row, guard.import_line + newline * (1 + gap))
    text = "".join(lines)
    _check_whole(module, text, added=int(bool(guard and guard.import_line)))
    return text


def _usable_guard(
    module: Module, choice: GuardChoice, work: dict[int, tuple[UnitEditor, list[Finding]]]
) -> Guard:
    units = module.outline.units
    on_import = min((index for index in work if units[index].kind != "def"), default=len(units))
    for guard in choice.for_file(module):
        meanings = {
            each for editor, found in work.values() for each in editor.meanings(guard.name, found)
        }
        bound_at = min(module.outline.binders.get((NO_CLASS, guard.name), [0]))
        if meanings == {"imported"}:
            return guard._replace(import_line="")
        if "hidden" not in meanings and (guard.import_line or bound_at <= on_import):
            return guard
    raise SourceError("not fixed: the guard's name is taken, or importing it would make a cycle")


def _check_whole(module: Module, text: str, added: int) -> None:
    """Each edited unit is verified; this shows that they still fit together."""
    source = Source(normalised(text))
    after = outline(source)
    check_syntax(source, after)
    if len(after.units) != len(module.outline.units) + added:
        raise SourceError("not fixed: the edit would have changed more than it should")
