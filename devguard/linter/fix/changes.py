"""Turns the fixable findings of each file into its new bytes. Nothing here writes."""

import io
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from devguard.linter.errors import SourceError
from devguard.linter.findings import Block, Finding, Place, Problem, Tensor
from devguard.linter.fix.callers import Callers
from devguard.linter.fix.edits import UnitEditor, Wrap
from devguard.linter.fix.guard_choice import Guard, GuardChoice
from devguard.linter.fix.imports import ImportEditor
from devguard.linter.fix.style import Style
from devguard.linter.fix.verify import normalised
from devguard.linter.semantic.modules import Module
from devguard.linter.syntax.outline import outline
from devguard.linter.syntax.source import Source, encoding_of
from devguard.linter.syntax.terms import Import, bare
from devguard.linter.syntax.units import check_syntax


class Change(NamedTuple):
    path: str
    before: bytes
    after: bytes
    fixed: int


class Planned(NamedTuple):
    change: Change | None
    declined: list[Problem]
    saving: int = 0  # the changed lines that `@guarded` would have spared


Share = Callable[[Sequence[str], Callable[[str], Planned]], Iterable[tuple[str, Planned]]]


def plan_changes(
    choice: GuardChoice, style: Style, findings: list[Finding], share: Share
) -> list[Planned]:
    by_path: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_path[finding.path].append(finding)

    def plan(path: str) -> Planned:
        editor = FileEditor(choice.analysis.package.module(path), choice, style)
        try:
            return Planned(editor.change(by_path[path]), editor.declined, editor.saving)
        except SourceError as error:
            return Planned(None, [Problem(path, error.cause, error.row, is_fatal=False)])

    return [planned for _, planned in share(list(by_path), plan)]


class FileEditor:
    def __init__(self, module: Module, choice: GuardChoice, style: Style) -> None:
        self.declined: list[Problem] = []
        self.saving = 0
        self._module, self._choice, self._style = module, choice, style
        self._callers = Callers(choice.analysis)
        self._fixed = 0

    def change(self, findings: list[Finding]) -> Change | None:
        before = self._module.read()
        encoding = encoding_of(before)
        text = before.decode(encoding)
        if text.encode(encoding) != before:
            raise SourceError(f"not fixed: writing it as {encoding} would change other bytes")
        try:
            after = self._edited(_lines(text), findings).encode(encoding)
        except UnicodeError:
            raise SourceError(f"not fixed: {encoding} cannot spell the guard's name") from None
        return Change(self._module.path, before, after, self._fixed) if self._fixed else None

    def _edited(self, lines: list[str], findings: list[Finding]) -> str:
        """A unit that cannot be fixed is left as it is, and the others go ahead."""
        module, source = self._module, self._module.source
        newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
        starts = [source.row(unit.start) - 1 for unit in module.units] + [len(lines)]
        by_unit: dict[int, list[Finding]] = defaultdict(list)
        for finding in findings:
            by_unit[bisect_right(starts, finding.span.row - 1) - 1].append(finding)
        imports = set[str]()
        for unit, its in by_unit.items():
            rows, needed = slice(starts[unit], starts[unit + 1]), set[str]()
            try:
                editor = UnitEditor(
                    lines[rows], rows.start + 1, _step(source), newline, self._style
                )
                lines[rows] = self._edited_unit(editor, unit, its, needed)
            except SourceError as error:
                self.declined.append(Problem(module.path, error.cause, its[0].span.row, False))
                continue
            imports |= needed
        if imports:
            definitions = (u for u, each in enumerate(module.units) if each.kind != "other")
            head = starts[min(next(definitions, len(lines)), *by_unit)]
            lines[:head] = self._with_imports(lines[:head], newline, sorted(imports))
        text = "".join(lines)
        edited = Source(normalised(text))
        check_syntax(edited, outline(edited))  # each part is verified, and they still fit together
        return text

    def _with_imports(self, lines: list[str], newline: str, imports: list[str]) -> list[str]:
        package = self._choice.analysis.package
        origins = {line.split()[1].partition(".")[0] for line in imports}
        own = {
            os.path.basename(package.top),
            *(o for o in origins if package.find(self._module, o)),
        }
        for line in imports:
            editor = ImportEditor(lines, newline, self._style, own)
            editor.add(line)
            lines = _lines("".join(editor.lines))
        return lines

    def _edited_unit(
        self, editor: UnitEditor, unit: int, findings: list[Finding], imports: set[str]
    ) -> list[str]:
        wraps, decorators, fixed = list[Wrap](), dict[Place, str](), 0
        chosen = [(f, f.fix, self._choice.best(self._module, f.fix)) for f in findings if f.fix]
        for finding, fix, guard in chosen:
            if guard and not guard.form and fix.function:
                decorators[fix.function] = self._name(guard, editor, unit, fix.function, imports)
            elif guard and all(tensors := [self._tensors(block) for block in fix.blocks]):
                for block, its in zip(fix.blocks, tensors, strict=True):
                    name = self._name(guard, editor, unit, block.first, imports)
                    form = guard.form.replace('"', self._style.quote)
                    contexts = [(form.format(name=name, tensor=t.name), t.bound_at) for t in its]
                    ends = editor.statement(block.first), editor.statement(block.last)
                    wraps.append(Wrap(*ends, contexts))
                    rows = (ends[1].node.end_lineno or 0) - ends[0].node.lineno + 1
                    self.saving += 2 * (rows - 1) * bool(fix.function)
            else:
                cause = (
                    "not fixed: a caller passes None, a host tensor or a wrapper for each tensor"
                )
                self.declined.append(Problem(finding.path, cause, finding.span.row, False))
                continue
            fixed += 1
        lines = editor.apply(wraps, decorators)
        self._fixed += fixed
        return lines

    def _tensors(self, block: Block) -> list[Tensor]:
        """Only now are the callers read for every tensor, since a check needs just one."""
        return [each for each in block.tensors if not self._callers.doubts(each)]

    def _name(
        self, guard: Guard, editor: UnitEditor, unit: int, at: Place, imports: set[str]
    ) -> str:
        """What to call the guard at that statement. An import of it goes into `imports`."""
        plain = guard.member or guard.origin
        if not guard.member and editor.meaning(plain, at) == "imported":
            return plain
        is_in_sight = guard.bound_as and editor.meaning(guard.bound_as, at) == "global"
        if is_in_sight and self._is_bound_in_time(guard, unit):
            return guard.bound_as
        if not guard.origin:
            raise SourceError("not fixed: the guard's name is taken, or is defined too late")
        name = next(each for each in _aliases(plain) if self._is_free(each, guard, editor, at))
        line = f"from {guard.origin} import {plain}" if guard.member else f"import {plain}"
        imports.add(line if name == plain else f"{line} as {name}")
        return name

    def _is_free(self, name: str, guard: Guard, editor: UnitEditor, at: Place) -> bool:
        """A module that the file imports too late, or only for its types, can be imported again."""
        module = self._module
        tops = [module.definitions(unit)[0].scope for unit in module.candidates(name)]
        bound = [bare(term) for top in tops for term in top.bindings.get(name, ())]
        is_same = all(isinstance(t, Import) and t.module == guard.origin for t in bound)
        return is_same and editor.meaning(name, at) == "global"

    def _is_bound_in_time(self, guard: Guard, user: int) -> bool:
        """False if something that runs on import could reach the unit before the name exists."""
        module = self._module
        bound_at = min(module.candidates(guard.bound_as), default=0)
        return bound_at <= user or (
            bool(guard.form)
            and not any(
                module.units[each].kind == "other" and module.holds(each, "(")
                for each in range(user, bound_at)
            )
        )


def _aliases(name: str) -> Iterator[str]:
    yield from (name, f"_{name}")
    yield from (f"_{name}{number}" for number in count(2))


def _lines(text: str) -> list[str]:
    """`splitlines` would split on more than Python does."""
    return io.StringIO(text, newline="").readlines()


def _step(source: Source) -> str:
    """The file's own indent."""
    lines = [line for line in source.masked.split("\n") if line.strip()]
    pairs = pairwise(lines)
    body = next((b for a, b in pairs if a.rstrip()[-1] == ":" and b[0] in " \t"), "    x")
    return body[: len(body) - len(body.lstrip())]
