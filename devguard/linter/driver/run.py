"""Takes one package's verdicts, and keeps the findings that the user asked for."""

import os
from collections.abc import Iterator
from functools import cached_property
from hashlib import sha256

from devguard.linter.devices.model import Edge
from devguard.linter.driver.config import Config, Configs
from devguard.linter.driver.fixing import changes_of, context_of, style_settings
from devguard.linter.driver.project import Project
from devguard.linter.driver.records import Checked, Pending
from devguard.linter.driver.suppressions import Suppressions
from devguard.linter.findings import Finding, FunctionId, Listed, Problem, Step
from devguard.linter.fix.context import FixContext
lazy from devguard.linter.driver.through import Through
lazy from devguard.linter.fix.changes import Change

_OTHER_BACKEND = "it serves another backend, so it needs `devguard vendor` or `fix-guard`"


class Run:
    def __init__(
        self,
        project: Project,
        top: str,
        named: set[str],
        configs: Configs,
        checked: Checked | None = None,  # a part of the package, in place of the whole
    ) -> None:
        self.project = project
        self.named = named
        self.top, self._configs = top, configs
        self._codes: dict[str, set[str]] = {}
        self._checked: Checked = checked or project.ask("checked", self._strict)
        self._verdicts = self._checked.verdicts
        self._comments = {
            p: Suppressions(p, v.comments) for p, v in self._verdicts.items() if v.comments
        }

    @cached_property
    def _strict(self) -> frozenset[str]:
        folders = {self.project.folder_of(path) for path in self.project.records}
        return frozenset(each for each in folders if self._configs.of(each).strict)

    def _config(self, path: str) -> Config:
        return self._configs.of(os.path.dirname(path))

    def findings(self, with_entry_points: bool = False) -> list[Finding]:
        found = self._settled(self.shown())
        return self._with_entry_points(found) if with_entry_points else found

    def own_findings(self) -> list[Finding]:
        """Those in the named files alone, which takes no search for ways through them."""
        return self._settled(self.shown(is_own_only=True))

    def shown(self, is_own_only: bool = False) -> list[Finding]:
        """The findings, before it is known which fixes the project has a guard for."""
        found: list[Finding] = []
        for verdicts in (
            v for p, v in self._verdicts.items() if p in self.named or not is_own_only
        ):
            found += [
                r.finding for r in verdicts.launches if r.finding and self._is_shown(r.finding)
            ]
            found += [each for each in verdicts.findings if each.path in self.named]
        once = {finding.order: finding for finding in reversed(found)}
        kept = [each for each in once.values() if not self._silenced(each)]
        for path, comments in self._comments.items():
            is_whole = path in self.named and not self._verdicts[path].errors
            if is_whole and "DG008" in self._enabled(path):
                kept += comments.unused(self._enabled(path))
        return kept

    def _pending(self, finding: Finding) -> Pending:
        path = finding.path
        every: list[Pending] = self.project.ask("summary", path, self._checked.hints[path]).pending
        return next(
            p for p in every if p.finding.span == finding.span and p.finding.code == "DG001"
        )

    def _is_shown(self, finding: Finding) -> bool:
        """Whether the launch, or a call or would-be guard on a way to it, is in a named file."""
        if finding.path in self.named:
            return True
        if not finding.way or self._config(finding.path).excludes(finding.path):
            return False
        if self.named & {*finding.way.files, *(step.path for step in finding.way.unguarded)}:
            return True
        through = self._through
        return through.is_below(finding.function) and through.is_on_a_way(self._pending(finding))

    def rows_above(self, finding: Finding) -> set[int]:
        """The calls in the named files that are on an open way to a launch."""
        steps = (*finding.way.calls, *finding.way.unguarded) if finding.way else ()
        edges = self._through.open_edges(self._pending(finding)) if finding.way else ()
        calls: list[Step | Edge] = [*steps, *(edge for edge in edges if edge.caller)]
        return {each.row for each in calls if each.path in self.named}

    def files_that_hint(self, path: str) -> list[str]:
        """The other files that make kernels which this one launches."""
        others = (each for each in self._checked.hints if self.project.knows("kernels", each))
        return [p for p in others if p != path and path in self.project.ask("kernels", p)]

    @cached_property
    def _through(self) -> Through:
        return Through(self.project, self.named)

    def _with_entry_points(self, findings: list[Finding]) -> list[Finding]:
        ways, launches = self.project.ways(), [each for each in findings if each.way]

        def above(finding: Finding) -> tuple[FunctionId, ...]:
            launch = self._pending(finding)
            return (*ways.entry_points(launch.function, launch.needs or ()),)

        def work() -> dict[object, tuple[FunctionId, ...]]:
            self.project.on_all_cores(launches, above)
            return {each.order: above(each) for each in launches}

        found = self.project.remember(("entry points", _places(launches)), work)
        return [each._replace(entry_points=found.get(each.order, ())) for each in findings]

    def _enabled(self, path: str) -> set[str]:
        if path not in self._codes:
            self._codes[path] = self._config(path).codes_for(path)
        return self._codes[path]

    def _silenced(self, finding: Finding) -> str:
        """What keeps the finding from being reported, if anything."""
        path, config = finding.path, self._config(finding.path)
        if path in self._comments and self._comments[path].silences(finding.code, finding.span):
            return "a comment"
        if finding.needs_two_gpus and config.matches(path, config.device_set_by_caller):
            return "`device-set-by-caller`"
        return "" if finding.code in self._enabled(path) else "the rule selection"

    def listed(self) -> Iterator[Listed]:
        for path in self.named & self._verdicts.keys():
            for row in self._verdicts[path].launches:
                by = row.finding and self._silenced(row.finding)
                yield row._replace(verdict="suppressed", reason=f"by {by}") if by else row

    def problems(self) -> Iterator[Problem]:
        errors = [(path, *e) for path in self.named if (e := self.project.records[path].error)]
        errors += [each for verdicts in self._verdicts.values() for each in verdicts.errors]
        first = {each[0]: each for each in reversed(errors) if each[0] in self.named}
        return (Problem(*each) for each in first.values())

    def _settled(self, findings: list[Finding]) -> list[Finding]:
        """Without the fixes that need a guard which the project does not have."""
        if not (fixes := [(each, each.fix) for each in findings if each.fix]):
            return findings
        context = self.fix_context
        stuck = self.project.remember(
            ("stuck", _places(findings), context.lists_devguard),
            lambda: {each.order for each, fix in fixes if not context.can_apply(each.path, fix)},
        )
        return [
            each._replace(fix=None, obstacle=each.obstacle or _OTHER_BACKEND, wants_guard=True)
            if each.order in stuck
            else each
            for each in findings
        ]

    def changes(self, findings: list[Finding], with_each: bool = False) -> list[Change]:
        return changes_of(self.fix_context, self.top, findings, with_each)

    def edited(self, findings: list[Finding]) -> list[Finding]:
        """The fixable ones, each with its own edits or with why it has none."""

        def work() -> list[Finding]:
            return [f for each in self.changes(findings, True) for f in each.fixed + each.declined]

        if not (findings := [each for each in findings if each.fix]):
            return []
        settings = self.fix_context.lists_devguard, repr(style_settings(self.top)), self._strict
        return self.project.remember(("edited", _places(findings), *settings), work)

    @cached_property
    def fix_context(self) -> FixContext:
        guard = self._configs.of(self.top).fix_guard
        return context_of(self.project, self.top, guard, self._checked)


def _places(findings: list[Finding]) -> bytes:
    return sha256(ascii(sorted(each.order for each in findings)).encode()).digest()
