"""One invocation: checks, lists or fixes the named files, a package at a time."""

import gc
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from devguard.baseline import Baseline
from devguard.cache import Knowledge
from devguard.errors import SourceError
from devguard.findings import Finding, Listed, Problem
from devguard.fix.write import replace_file
from devguard.run import Run
from devguard.workspace import Group, Workspace

if TYPE_CHECKING:
    from devguard.fix.changes import Change

_COLLECT_AFTER_FILES = 1_000


class Job:
    def __init__(self, workspace: Workspace, paths: list[str], on_done: Callable[[], None]) -> None:
        self.workspace = workspace
        self.paths = paths
        self.fixed = 0
        self._on_done = on_done
        self._named = workspace.named(paths)
        self._checked = set(self._named)
        self._groups = workspace.groups(self._named)
        self._folders = tuple(
            os.path.join(os.path.abspath(p), "") for p in paths if os.path.isdir(p)
        )
        self.problems = [
            each
            for each in workspace.files.problems
            if each.path in map(os.path.abspath, paths) or each.path.startswith(self._folders)
        ]

    def _runs(self) -> Iterator[tuple[Group, Run]]:
        loaded = 0
        try:
            for group in self._groups:
                if loaded > _COLLECT_AFTER_FILES:  # earlier packages are garbage by now
                    gc.collect()
                    loaded = 0
                run = self._run(group)
                loaded += len(run.project.package.modules)
                self.problems += run.problems()
                yield group, run
        finally:
            self._on_done()

    def _run(self, group: Group, old: Knowledge | None = None) -> Run:
        return Run(self.workspace.open(group, old), group.named, self.workspace.configs)

    def check(self, with_entry_points: bool = False) -> list[Finding]:
        found = [f for _, run in self._runs() for f in run.findings(with_entry_points)]
        return sorted(found, key=lambda finding: finding.order)

    def launches(self) -> list[Listed]:
        return sorted(row for _, run in self._runs() for row in run.listed())

    def _changes(
        self, run: Run, findings: list[Finding], baseline: Baseline | None
    ) -> list["Change"]:
        from devguard.fix.changes import plan_changes

        findings = sorted(findings, key=lambda finding: finding.order)
        wanted = baseline.split(findings, final=False) if baseline else findings
        changes, problems = plan_changes(
            run.project, [f for f in wanted if f.fix and f.path in run.named]
        )
        self.problems += problems
        return changes

    def preview(self, baseline: Baseline | None) -> list["Change"]:
        runs = self._runs()
        changes = [c for _, run in runs for c in self._changes(run, run.findings(), baseline)]
        return sorted(changes)

    def fix(self, baseline: Baseline | None, with_entry_points: bool) -> list[Finding]:
        """Applies the fixes, and returns what a second look still finds."""
        left: list[Finding] = []
        for group, run in self._runs():
            findings = run.findings(with_entry_points)
            written = [self._write(change) for change in self._changes(run, findings, baseline)]
            if any(written):
                findings = self._run(group, run.project.knowledge()).findings(with_entry_points)
            declined = {problem.path for problem in self.problems}
            left += [f._replace(fix=None) if f.path in declined else f for f in findings]
        return sorted(left, key=lambda finding: finding.order)

    def _write(self, change: "Change") -> bool:
        try:
            if change.path in self.workspace.unsaved:
                self.workspace.unsaved[change.path] = change.after
            else:
                replace_file(change.path, change.after, change.before)
        except SourceError as error:
            self.problems.append(Problem(change.path, error.cause))
            return False
        self.fixed += change.fixed
        return True

    def was_checked(self, path: str, code: str) -> bool:
        """Whether this run would have reported the rule in that file, had it been broken there."""
        if any(problem.path == path and problem.is_fatal for problem in self.problems):
            return False
        if path in self._checked:
            return code in self.workspace.configs.of(os.path.dirname(path)).codes_for(path)
        return path.startswith(self._folders) and not os.path.exists(path)
