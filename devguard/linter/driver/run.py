"""Takes one package's verdicts, and keeps the findings that the user asked for."""

import os
from collections.abc import Iterator
from functools import cache, cached_property
from hashlib import sha256

from devguard.linter.devices.model import Edge
from devguard.linter.devices.ways import Point, closure
from devguard.linter.driver.config import Config, Configs
from devguard.linter.driver.fixing import changes_of, context_of, style_settings
from devguard.linter.driver.project import Project
from devguard.linter.driver.records import Checked, Pending
from devguard.linter.driver.suppressions import Suppressions
from devguard.linter.findings import Finding, FunctionId, Listed, Problem, Step
from devguard.linter.fix.context import FixContext
lazy from devguard.linter.driver.baseline import Baseline
lazy from devguard.linter.driver.through import Through
lazy from devguard.linter.fix.changes import Change

# A function with this many ways in stands for all that is above it, which may be the whole package.
_MANY_WAYS = 16
_OTHER_BACKEND = "it serves another backend, so it needs `devguard vendor` or `fix-guard`"


class Run:
    def __init__(
        self,
        project: Project,
        top: str,
        named: set[str],
        configs: Configs,
        baseline: Baseline | None,
        checked: Checked | None = None,  # a part of the package, in place of the whole
    ) -> None:
        self.project = project
        self.named = named
        self.top, self._configs, self._baseline = top, configs, baseline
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

    def to_fix(self) -> list[Finding]:
        """The new findings in the named files."""
        return self.new(self._settled([f for f in self._every if f.path in self.named]))

    def new(self, findings: list[Finding]) -> list[Finding]:
        return self._baseline.match(findings).new if self._baseline else findings

    @cached_property
    def _every(self) -> list[Finding]:
        """Those of the named files, and the launches of the others, in order."""
        found: list[Finding] = []
        for verdicts in self._verdicts.values():
            found += [row.finding for row in verdicts.launches if row.finding]
            found += [each for each in verdicts.findings if each.path in self.named]
        once = {finding.order: finding for finding in reversed(found)}
        kept = [each for each in once.values() if not self._silenced(each)]
        for path, comments in self._comments.items():
            is_whole = path in self.named and not self._verdicts[path].errors
            if is_whole and "DG008" in self._enabled(path):
                kept += comments.unused(self._enabled(path))
        return sorted(kept, key=lambda each: each.order)

    def shown(self) -> list[Finding]:
        """Those with their launch, or a call or would-be guard on a way to it, in a named file."""
        found = [each for each in self._every if each.path in self.named]
        far = [f for f in self._every if f.path not in self.named and f.way]
        far = [each for each in far if not self._config(each.path).excludes(each.path)]
        # The search is slow, and where the baseline has every launch it is not needed.
        changed = {each.function for each in self.new(self._every)} if far else ()
        unsure = []
        for each in far:
            way = each.way
            if way and self.named & {*way.files, *(step.path for step in way.unguarded)}:
                found.append(each)
            elif each.function in changed and self._through.is_below(each.function):
                unsure.append(each)

        def is_reached(finding: Finding) -> bool:
            return self._through.is_on_a_way(self._pending(finding))

        self.project.on_all_cores(unsure, is_reached)
        return [*found, *filter(is_reached, unsure)]

    def _pending(self, finding: Finding) -> Pending:
        path = finding.path
        every: list[Pending] = self.project.ask("summary", path, self._checked.hints[path]).pending
        return next(
            p for p in every if p.finding.span == finding.span and p.finding.code == "DG001"
        )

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

        @cache
        def step(point: Point) -> tuple[bool, list[Point]]:
            """Whether the point is an entry, and those that its need is passed up to."""
            if len(self.project.ask("edges", point[0], _MANY_WAYS)) == _MANY_WAYS:
                return ways.to(*point) is not None, []
            steps = list(ways.steps(point))
            return any(not e.caller for e, _ in steps), [
                (e.caller, n) for e, n in steps if e.caller
            ]

        def above(finding: Finding) -> tuple[FunctionId, ...]:
            launch = self._pending(finding)
            starts = [(launch.function, need) for need in launch.needs or ()]
            points = closure(starts, lambda point: step(point)[1])
            return (*{point[0]: None for point in points if step(point)[0]},)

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

    def edited(self) -> list[Finding]:
        """The fixable ones, each with its own edits or with why it has none."""

        def work() -> list[Finding]:
            return [f for each in self.changes(findings, True) for f in each.fixed + each.declined]

        if not (findings := [each for each in self.to_fix() if each.fix]):
            return []
        settings = self.fix_context.lists_devguard, repr(style_settings(self.top)), self._strict
        return self.project.remember(("edited", _places(findings), *settings), work)

    @cached_property
    def fix_context(self) -> FixContext:
        guard = self._configs.of(self.top).fix_guard
        return context_of(self.project, self.top, guard, self._checked)


def _places(findings: list[Finding]) -> bytes:
    return sha256(ascii(sorted(each.order for each in findings)).encode()).digest()
