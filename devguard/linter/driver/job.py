"""One invocation: checks, lists or fixes the named files, a package at a time."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from devguard.linter.driver.baseline import Baseline
from devguard.linter.driver.cache import Knowledge
from devguard.linter.driver.config import read_toml
from devguard.linter.driver.discovery import ancestors, project_file
from devguard.linter.driver.parallel import apart, share
from devguard.linter.driver.run import Run
from devguard.linter.driver.workspace import Group, Workspace
from devguard.linter.errors import DevguardError, SourceError
from devguard.linter.findings import Finding, Listed, Problem
from devguard.linter.fix.write import replace_file

if TYPE_CHECKING:
    from devguard.linter.fix.changes import Change

Row = TypeVar("Row")
_LARGE_PACKAGE = 300  # named files


@dataclass
class Tally:
    fixed: int = 0
    # What devguard's guard would have added, where the project does not have it:
    more_fixes: int = 0
    fewer_lines: int = 0


class Job:
    def __init__(self, workspace: Workspace, paths: list[str], on_done: Callable[[], None]) -> None:
        self.workspace = workspace
        self.paths = paths
        self.tally = Tally()
        self._on_done = on_done
        named, asked = workspace.named(paths), [os.path.abspath(path) for path in paths]
        self._checked = set(named)
        self._groups = workspace.groups(named)
        self._folders = tuple(os.path.join(path, "") for path in asked if os.path.isdir(path))
        found = workspace.files.problems
        self.problems = [p for p in found if p.path in asked or p.path.startswith(self._folders)]

    def _run(self, group: Group, old: Knowledge | None = None) -> Run:
        # Kept, since freeing the last one takes time.
        project = self.workspace.open(group, old)
        self._latest = Run(project, group.top, group.named, self.workspace.configs)
        return self._latest

    def _each(self, work: Callable[[Group, Run], Iterable[Row]]) -> list[Row]:
        def one(group: Group) -> tuple[list[Row], list[Problem], Tally]:
            found: list[Row] = []
            try:
                run = self._run(group)
                self.problems += run.problems()
                found += work(group, run)
                self.workspace.save(group, self._latest.project)
            except (DevguardError, OSError):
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
        return sorted(self._each(lambda _, run: run.listed()))

    def _changes(
        self, group: Group, run: Run, findings: list[Finding], baseline: Baseline | None
    ) -> list["Change"]:
        from devguard.linter.fix.changes import plan_changes
        from devguard.linter.fix.style import style_of

        findings = _in_order(findings)
        wanted = baseline.split(findings, final=False) if baseline else findings
        named = [each for each in wanted if each.path in run.named]
        self.tally.more_fixes += sum(each.wants_guard for each in named)
        if not (fixable := [each for each in named if each.fix]):
            return []
        style = style_of(*_style_settings(group.top))
        plans = plan_changes(run.fix_context.choice, style, fixable, share)
        self.problems += [problem for each in plans for problem in each.declined]
        self.tally.fewer_lines += sum(each.saving for each in plans)
        return [each.change for each in plans if each.change]

    def preview(self, baseline: Baseline | None) -> list["Change"]:
        return sorted(self._each(lambda g, run: self._changes(g, run, run.findings(), baseline)))

    def fix(self, baseline: Baseline | None, with_entry_points: bool) -> list[Finding]:
        """Applies the fixes, and returns what a second look still finds."""

        def work(group: Group, run: Run) -> list[Finding]:
            findings = run.findings(with_entry_points)
            written = [*map(self._write, self._changes(group, run, findings, baseline))]
            if any(written):
                findings = self._run(group, run.project.knowledge()).findings(with_entry_points)
            declined = {problem.path for problem in self.problems}
            return [f._replace(fix=None) if f.path in declined else f for f in findings]

        return _in_order(self._each(work))

    def _write(self, change: "Change") -> bool:
        try:
            if change.path in self.workspace.unsaved:
                self.workspace.unsaved[change.path] = change.after
            else:
                replace_file(change.path, change.after, change.before)
        except SourceError as error:
            self.problems.append(Problem(change.path, error.cause))
            return False
        self.tally.fixed += change.fixed
        return True

    def was_checked(self, path: str, code: str) -> bool:
        """Whether this run would have reported the rule in that file, had it been broken there."""
        failed = (problem.path for problem in self.problems if problem.is_fatal)
        if any(path == each or path.startswith(each + os.sep) for each in failed):
            return False
        if path in self._checked:
            return code in self.workspace.configs.of(os.path.dirname(path)).codes_for(path)
        return path.startswith(self._folders) and not os.path.exists(path)


def _style_settings(folder: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `tool` table of the nearest pyproject.toml, and ruff's nearest settings."""
    file = project_file(folder)
    tools = read_toml(file).get("tool", {}) if file else {}
    for each in ancestors(folder):
        for path in (os.path.join(each, name) for name in (".ruff.toml", "ruff.toml")):
            if os.path.isfile(path):
                return tools, read_toml(path)
        if file and each == os.path.dirname(file) and "ruff" in tools:
            return tools, tools["ruff"]
    return tools, {}


def _in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.order)
