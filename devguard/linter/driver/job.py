"""One invocation: checks, lists or fixes the named files, a package at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from devguard.linter.driver.cache import Knowledge
from devguard.linter.driver.cells import Cells
from devguard.linter.driver.parallel import apart
from devguard.linter.driver.run import Run
from devguard.linter.driver.workspace import Group, Workspace
from devguard.linter.errors import DevguardError, SourceError
from devguard.linter.findings import Finding, Listed, Problem
from devguard.linter.semantic.files import is_notebook
lazy from devguard.linter.driver.baseline import Baseline
lazy from devguard.linter.fix.changes import Change
lazy from devguard.linter.fix.write import replace_file
lazy from devguard.linter.syntax.notebook import Notebook

_LARGE_PACKAGE = 300  # named files


@dataclass
class Tally:
    fixed: int = 0
    # What devguard's guard would have added, where the project does not have it:
    more_fixes: int = 0
    has_smaller_fix: bool = False
    unread: Counter[str] = field(default_factory=Counter)  # named files, by framework


class Job:
    def __init__(self, workspace: Workspace, paths: list[str], on_done: Callable[[], None]) -> None:
        self.workspace = workspace
        self.paths = paths
        self.tally = Tally()
        self.baseline: Baseline | None = None  # what is in it is not fixed, nor searched for
        self._on_done = on_done
        named, asked = workspace.named(paths), [os.path.abspath(path) for path in paths]
        self.files = set(named)
        self.cells = Cells(workspace.read)  # use it only once the fixes are written
        self._groups = workspace.groups(named)
        self._folders = tuple(os.path.join(path, "") for path in asked if os.path.isdir(path))
        found = workspace.files.problems
        self.problems = [p for p in found if p.path in asked or p.path.startswith(self._folders)]

    def _run(self, group: Group, old: Knowledge | None = None) -> Run:
        # Kept, since freeing the last one takes time.
        project = self.workspace.open(group, old)
        self._latest = Run(project, group.top, group.named, self.workspace.configs, self.baseline)
        return self._latest

    def _each[Row](self, work: Callable[[Group, Run], Iterable[Row]]) -> list[Row]:
        def one(group: Group) -> tuple[list[Row], list[Problem], Tally]:
            found: list[Row] = []
            try:
                run = self._run(group)
                self.problems += run.problems()
                records = run.project.records
                self.tally.unread.update(e for path in group.named for e in records[path].unread)
                found += work(group, run)
                self.workspace.save(group, self._latest.project)
            except DevguardError, OSError:
                raise
            except Exception as error:  # a bug of ours: the other packages are still checked
                if os.environ.get("DEVGUARD_TRACEBACK"):
                    raise
                cause = f"not checked, because of an error in devguard: {error!r}"
                self.problems.append(Problem(group.top, cause))
            return found, self.problems, self.tally

        rows: list[Row] = []
        try:
            for group in self._groups:
                is_apart = len(group.named) > _LARGE_PACKAGE and group is not self._groups[-1]
                more, self.problems, self.tally = (
                    apart(partial(one, group)) if is_apart else one(group)
                )
                rows += more
        finally:
            self._on_done()
        return rows

    def check(self, with_entry_points: bool = False) -> list[Finding]:
        return _in_order(self._each(lambda _, run: run.findings(with_entry_points)))

    def launches(self) -> list[Listed]:
        return [*map(self.cells.listed, sorted(self._each(lambda _, run: run.listed())))]

    def _changes(self, run: Run) -> list[Change]:
        named = run.to_fix()
        changes = [*map(self._as_stored, run.changes(named))]
        self.tally.more_fixes += sum(each.wants_guard for each in named)
        self.tally.has_smaller_fix |= any(each.has_smaller_fix for each in changes)
        self.problems += [
            Problem(each.path, f"not fixed: {each.obstacle}", each.span.row, is_fatal=False)
            for change in changes
            for each in change.declined
        ]
        return changes

    def _as_stored(self, change: Change) -> Change:
        if not (change.fixed and is_notebook(change.path)):
            return change
        try:
            before = self.workspace.read(change.path)
            if (notebook := Notebook(before)).python != change.before:
                raise SourceError("it changed while it was being checked")
            return change._replace(before=before, after=notebook.edited(change.after))
        except SourceError as error:
            declined = [each._replace(fix=None, obstacle=error.cause) for each in change.fixed]
            return change._replace(fixed=[], declined=change.declined + declined)

    def preview(self) -> list[Change]:
        changes = self._each(lambda _, run: self._changes(run))
        return sorted(each for each in changes if each.fixed)

    def edits(self) -> list[Finding]:
        """What `check` finds, each with the edits of its fix, or with why that was declined."""

        def work(_: Group, run: Run) -> Iterator[Finding]:
            known = {each.order: each for each in run.edited()}
            return (known.get(each.order, each) for each in run.findings())

        return _in_order(self._each(work))

    def fix(self, with_entry_points: bool) -> list[Finding]:
        """Applies the fixes, and returns what a second look still finds."""

        def work(group: Group, run: Run) -> Iterator[Finding]:
            changes = self._changes(run)
            if sum(self._write(each) for each in changes if each.fixed):
                run = self._run(group, run.project.knowledge())
            declined = {_key(f): f.obstacle for each in changes for f in each.declined}
            failed = {problem.path for problem in self.problems if problem.is_fatal}
            for each in run.findings(with_entry_points):
                if each.fix and (_key(each) in declined or each.path in failed):
                    each = each._replace(fix=None, obstacle=declined.get(_key(each), ""))
                yield each

        return _in_order(self._each(work))

    def _write(self, change: Change) -> bool:
        try:
            if change.path in self.workspace.unsaved:
                self.workspace.unsaved[change.path] = change.after
            else:
                replace_file(change.path, change.after, change.before)
        except SourceError as error:
            self.problems.append(Problem(change.path, error.cause))
            return False
        self.tally.fixed += len(change.fixed)
        return True

    @property
    def has_failed(self) -> bool:
        return any(problem.is_fatal for problem in self.problems)

    def was_checked(self, path: str, code: str) -> bool:
        """Whether this run would have reported the rule in that file, had it been broken there."""
        failed = (problem.path for problem in self.problems if problem.is_fatal)
        if any(path == each or path.startswith(each + os.sep) for each in failed):
            return False
        if path in self.files:
            return code in self.workspace.configs.of(os.path.dirname(path)).codes_for(path)
        return path.startswith(self._folders) and not os.path.exists(path)


def _key(finding: Finding) -> tuple[str, ...]:
    """What stays the same when other findings are fixed."""
    return finding.path, finding.function.name, finding.code, finding.subject


def _in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.order)
