"""Turns the fixable findings of each file into its new bytes. Nothing here writes."""

import re
from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from devguard.analysis.module import Module, encoding_of
from devguard.analysis.syntax.outline import NO_CLASS, outline
from devguard.analysis.syntax.validity import check_syntax
from devguard.linter.driver.parallel import share
from devguard.linter.driver.project import Project
from devguard.linter.errors import SourceError
from devguard.linter.findings import Finding, Problem
from devguard.linter.fix.edits import UnitEditor
from devguard.linter.fix.guard_choice import Guard, GuardChoice
from devguard.linter.fix.imports import import_position
from devguard.linter.fix.verify import normalised
from devguard.linter.syntax.source import Source

_FIRST_INDENT = re.compile(r":[ \t]*\n+([ \t]+)\S")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # `splitlines` would split on more


class Change(NamedTuple):
    path: str
    before: bytes
    after: bytes
    fixed: int


def plan_changes(project: Project, findings: list[Finding]) -> tuple[list[Change], list[Problem]]:
    """The changes, and the fixes that had to be declined."""
    by_path: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_path[finding.path].append(finding)
    choice = GuardChoice(project)

    def plan(path: str) -> tuple[Change | None, list[Problem]]:
        editor = FileEditor(project.package.modules[path], choice)
        try:
            return editor.change(by_path[path]), editor.declined
        except SourceError as error:
            return None, [Problem(path, error.cause, error.row, is_fatal=False)]

    made = [result for _, result in share(list(by_path), plan)]
    return [c for c, _ in made if c], [problem for _, declined in made for problem in declined]


class FileEditor:
    def __init__(self, module: Module, choice: GuardChoice) -> None:
        self.declined: list[Problem] = []
        self._module = module
        self._choice = choice
        self._fixed = 0

    def change(self, findings: list[Finding]) -> Change | None:
        before = self._module.read()
        encoding = encoding_of(before)
        text = before.decode(encoding)
        if text.encode(encoding) != before:
            raise SourceError(f"not fixed: writing it as {encoding} would change other bytes")
        try:
            after = self._edited(_LINE.findall(text), findings).encode(encoding)
        except UnicodeError:
            raise SourceError(f"not fixed: {encoding} cannot spell the guard's name") from None
        return Change(self._module.path, before, after, self._fixed) if self._fixed else None

    def _edited(self, lines: list[str], findings: list[Finding]) -> str:
        """A unit that cannot be fixed is left as it is, and the others go ahead."""
        module, source = self._module, self._module.source
        newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
        step = found[1] if (found := _FIRST_INDENT.search(source.masked)) else "    "
        starts = [source.row(unit.start) - 1 for unit in module.outline.units] + [len(lines)]
        by_unit: dict[int, list[Finding]] = defaultdict(list)
        for finding in findings:
            by_unit[bisect_right(starts, finding.span.row - 1) - 1].append(finding)
        guards, imports = list(self._choice.for_file(module)), dict[str, int]()
        for index, its in by_unit.items():
            rows = slice(starts[index], starts[index + 1])
            try:
                editor = UnitEditor(lines[rows], rows.start + 1, step, newline)
                guard = _usable_guard(module, index, guards, editor, its)
                lines[rows] = editor.apply(its, guard)
            except SourceError as error:
                self.declined.append(Problem(module.path, error.cause, its[0].span.row, False))
                continue
            self._fixed += len(its)
            if guard and guard.import_line:
                imports.setdefault(guard.import_line, index)
        placed = [(import_position(module, line, index), line) for line, index in imports.items()]
        for (row, gap), line in sorted(placed, reverse=True):
            lines.insert(row, line + newline * (1 + gap))
        text = "".join(lines)
        _check_whole(module, text, added=len(imports))
        return text


def _usable_guard(
    module: Module, unit: int, guards: list[Guard], editor: UnitEditor, findings: list[Finding]
) -> Guard | None:
    wrapped = [each for each in findings if each.fix and each.fix.action == "guard"]
    for guard in guards if wrapped else ():
        meanings = editor.meanings(guard.name, wrapped)
        if meanings == {"imported"}:
            return guard._replace(import_line="")
        if "hidden" not in meanings and (
            guard.import_line or _is_bound_in_time(module, guard.name, unit)
        ):
            return guard
    if wrapped:
        raise SourceError("not fixed: the guard's name is taken, or importing it makes a cycle")
    return None


def _is_bound_in_time(module: Module, name: str, user: int) -> bool:
    """False if a statement that runs on import could reach the unit before the name exists."""
    units, bound_at = module.outline.units, min(module.outline.binders.get((NO_CLASS, name), [0]))
    return not any(
        units[i].kind == "other" and module.contains(i, "(") for i in range(user, bound_at)
    )


def _check_whole(module: Module, text: str, added: int) -> None:
    """Each edited unit is verified; this shows that they still fit together."""
    source = Source(normalised(text))
    after = outline(source)
    check_syntax(source, after)
    if len(after.units) != len(module.outline.units) + added:
        raise SourceError("not fixed: the edit would have changed more than it should")
