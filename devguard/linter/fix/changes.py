"""Turns a file's findings into edits, and those into its new bytes. Nothing here writes."""

import io
import os
from collections import defaultdict
from functools import partial
from itertools import pairwise, takewhile
from typing import NamedTuple

from devguard.linter.devices.analysis import Analysis, Launch
from devguard.linter.errors import SourceError
from devguard.linter.findings import Edit, Finding, Fix
from devguard.linter.fix.callers import Callers
from devguard.linter.fix.context import FixContext
from devguard.linter.fix.edits import Place, UnitEditor, Wrap
from devguard.linter.fix.guard_choice import Guard
from devguard.linter.fix.imports import ImportEditor
from devguard.linter.fix.naming import name_for
from devguard.linter.fix.plan import Block, Planner
from devguard.linter.fix.style import Style
from devguard.linter.fix.verify import normalised
from devguard.linter.syntax.outline import outline
from devguard.linter.syntax.source import Source, encoding_of
from devguard.linter.syntax.units import check_syntax


class Change(NamedTuple):
    """One file with all its fixes."""

    path: str
    before: bytes
    after: bytes
    edits: tuple[Edit, ...]  # in order and apart, all counted in the old text
    fixed: list[Finding]
    declined: list[Finding]  # a check found them fixable; each now has an `obstacle`
    has_smaller_fix: bool = False  # with `@guarded`, which the project does not have


class _Plan(NamedTuple):
    guard: Guard
    launch: Launch
    blocks: list[Block]  # none for a decorator
    wants_decorator: bool = False


class FileEditor:
    def __init__(self, path: str, context: FixContext, callers: Callers, style: Style) -> None:
        self._context, self._callers, self._style = context, callers, style
        package, hints = context.open_package(), sorted(context.hints.get(path, ()))
        self._analysis = Analysis(package, context.setters, {h[:2]: h[2] for h in hints})
        self._module = module = package.module(path)
        self._before, source = module.read(), module.source
        self._encoding = encoding_of(self._before)
        self._lines = _lines(self._before.decode(self._encoding))
        self._newline = self._lines[0][len(self._lines[0].rstrip("\r\n")) :] or "\n"
        self._step = _step(source)
        self._starts = [source.row(unit.start) - 1 for unit in module.units] + [len(self._lines)]

    def change(self, findings: list[Finding], with_each: bool = False) -> Change:
        """With `with_each`, every fixed finding also gets the edits that fix it alone."""
        plans, causes = dict[Finding, _Plan](), dict[Finding, str]()
        for finding in findings:
            try:
                plans |= {finding: self._plan(finding, finding.fix)} if finding.fix else {}
            except SourceError as error:
                causes[finding] = error.cause
        edits = self._edits(plans, causes)
        try:
            after = self._applied(edits)
        except SourceError as error:
            edits, after, causes = (), self._before, dict.fromkeys(plans, error.cause) | causes
        fixed = [
            each._replace(edits=self._edits({each: plan}, {})) if with_each else each
            for each, plan in plans.items()
            if each not in causes
        ]
        declined = [each._replace(fix=None, obstacle=cause) for each, cause in causes.items()]
        is_long = any(plan.wants_decorator for plan in plans.values())
        return Change(self._module.path, self._before, after, edits, fixed, declined, is_long)

    def _plan(self, finding: Finding, fix: Fix) -> _Plan:
        planner, context = Planner.of(self._analysis, finding, fix), self._context
        fits = planner.takes_decorator()
        best = partial(context.choice.best, self._module, fix.backends)
        guard = best(is_decorator=True) if fits else None
        if guard and planner.has_gpu_argument(self._callers):
            return _Plan(guard, planner.launch, [])
        blocks, obstacle = planner.blocks(self._callers)
        guard = best(is_decorator=False) if blocks else None
        if not guard:
            raise SourceError(obstacle or "no guard is at hand for its backend")
        wants_decorator = fits and not (context.fix_guard or context.has_ours(self._module.path))
        return _Plan(guard, planner.launch, blocks, wants_decorator)

    def _place(self, unit: int, start: int, end: int) -> Place:
        base = self._module.units[unit].start
        span = self._module.source.span(base + start, base + end - 1)
        return Place(span[:2], span[2:4])

    def _edits(self, plans: dict[Finding, _Plan], causes: dict[Finding, str]) -> tuple[Edit, ...]:
        """A unit that cannot be edited goes into `causes`, and the others go ahead."""
        by_unit: dict[int, list[Finding]] = defaultdict(list)
        for finding in plans:
            by_unit[finding.function.unit].append(finding)
        edits, imports, starts = list[Edit](), set[str](), self._starts
        for unit, its in sorted(by_unit.items()):
            old, needed = self._lines[starts[unit] : starts[unit + 1]], set[str]()
            try:
                editor = UnitEditor(old, starts[unit] + 1, self._step, self._newline, self._style)
                new = self._edited_unit(editor, unit, [plans[each] for each in its], needed)
            except SourceError as error:
                causes |= dict.fromkeys(its, error.cause)
                continue
            edits.append(_edit(starts[unit] + 1, old, _lines("".join(new))))
            imports |= needed
        if imports:
            units = (u for u, each in enumerate(self._module.units) if each.kind != "other")
            head = self._lines[: starts[min(next(units, len(starts)), *by_unit)]]
            try:
                edits.insert(0, _edit(1, head, self._with_imports(head, sorted(imports))))
            except SourceError as error:
                causes |= dict.fromkeys(plans, error.cause)
                return ()
        return tuple(edits)

    def _applied(self, edits: tuple[Edit, ...]) -> bytes:
        lines, encoding = [*self._lines], self._encoding
        if "".join(lines).encode(encoding) != self._before:
            raise SourceError(f"writing it as {encoding} would change other bytes")
        for edit in reversed(edits):
            lines[edit.row - 1 : edit.end_row - (edit.end_column == 1)] = [edit.content]
        edited = Source(normalised(text := "".join(lines)))
        check_syntax(edited, outline(edited))  # each part is verified, and they still fit together
        try:
            return text.encode(encoding)
        except UnicodeError:
            raise SourceError(f"{encoding} cannot spell the guard's name") from None

    def _with_imports(self, lines: list[str], imports: list[str]) -> list[str]:
        package, module = self._analysis.package, self._module
        origins = (line.split()[1].partition(".")[0] for line in imports)
        own = {os.path.basename(package.top), *(o for o in origins if package.find(module, o))}
        for line in imports:
            editor = ImportEditor([*lines], self._newline, self._style, own)
            editor.add(line)
            lines = _lines("".join(editor.lines))
        return lines

    def _edited_unit(
        self, editor: UnitEditor, unit: int, plans: list[_Plan], imports: set[str]
    ) -> list[str]:
        wraps, decorators = list[Wrap](), dict[Place, str]()
        for guard, (call, frame, _), blocks, _ in plans:
            places = [each.first for each in blocks if not each.tensor.is_cupys]
            name, line = name_for(guard, frame, places) if places or not blocks else ("", "")
            imports.update([line] if line else [])
            if not blocks:
                decorators[self._place(unit, frame.scope.start, call.end)] = name
            for block in blocks:
                ends = (self._place(unit, each.start, each.end) for each in block[:2])
                (first, last), tensor = map(editor.statement, ends), block.tensor
                form = "{tensor}.device" if tensor.is_cupys else guard.form
                context = form.replace('"', self._style.quote).format(name=name, tensor=tensor.name)
                wraps.append(Wrap(first, last, context, tensor.bound_at))
        return editor.apply(wraps, decorators)


def _edit(row: int, old: list[str], new: list[str]) -> Edit:
    """For the lines from that row on, without those at either end that stay."""
    same = sum(takewhile(bool, map(str.__eq__, old, new, strict=False)))
    old, new, row = old[same:], new[same:], row + same
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    is_cut = old and not old[-1].endswith(("\n", "\r"))  # the file has no final newline
    end = (row + len(old) - 1, len(old[-1]) + 1) if is_cut else (row + len(old), 1)
    return Edit(row, 1, *end, "".join(new))


def _lines(text: str) -> list[str]:
    """`splitlines` would split on more than Python does."""
    return io.StringIO(text, newline="").readlines()


def _step(source: Source) -> str:
    """The file's own indent."""
    lines = [line for line in source.masked.split("\n") if line.strip()]
    pairs = pairwise(lines)
    body = next((b for a, b in pairs if a.rstrip()[-1] == ":" and b[0] in " \t"), "    x")
    return body[: len(body) - len(body.lstrip())]
