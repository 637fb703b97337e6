"""Runs the checks on one package, and keeps the findings that the user asked for."""

import os
from collections.abc import Iterator

from devguard.analysis.module import Module
from devguard.analysis.verdicts import Analysis, Verdict
from devguard.checks import CHECKS, unguarded_launch
from devguard.checks.suppressions import Suppressions
from devguard.config import Configs
from devguard.findings import Finding, Listed, Problem
from devguard.report.safe import shown_path


class Run:
    def __init__(self, analysis: Analysis, named: set[str], configs: Configs) -> None:
        self.analysis = analysis
        self.named = named
        self._configs = configs
        self._modules = analysis.package.modules
        self._suppressions: dict[str, Suppressions] = {}
        self._codes: dict[str, set[str]] = {}

    def findings(self, with_entry_points: bool = False) -> list[Finding]:
        by_verdict = {v: unguarded_launch.finding(self.analysis, v) for v in self._shown()}
        if with_entry_points:
            self._add_entry_points(by_verdict)
        others = [
            f for check in CHECKS.values() for f in check(self.analysis) if f.path in self.named
        ]
        once = {finding.order: finding for finding in reversed([*by_verdict.values(), *others])}
        kept = [finding for finding in once.values() if not self._silenced(finding)]
        for path in self.named:
            module = self._modules[path]
            if (
                module.record.seeds
                and module.record.seeds.has_suppressions
                and not module.record.error
            ):
                codes = self._enabled(path)
                kept += self._comments(path).unused(codes) if "DG008" in codes else ()
        return kept

    def _shown(self) -> Iterator[Verdict]:
        """The bad launches in a named file, or with a call or would-be guard in one."""
        bad = [verdict for verdict in self.analysis.verdicts if verdict.is_finding]
        touched = None
        for verdict in bad:
            function = verdict.launch.function
            if self._is_named(function.module):
                yield verdict
            elif not self._configs.of(function.module.folder).excludes(function.module.path):
                if touched is None:
                    touched = self.analysis.ways.through(self._is_named)
                helpers = self.analysis.guards.helper_files(function)
                if (verdict.way and function in touched) or any(map(self._is_named, helpers)):
                    yield verdict

    def _is_named(self, module: Module) -> bool:
        return module.path in self.named

    def _add_entry_points(self, by_verdict: dict[Verdict, Finding]) -> None:
        entries: dict[object, list[str]] = {}
        for entry, reached in self.analysis.ways.entry_points().items():
            for function in reached:
                label = f"{shown_path(entry.module.path)}: {entry.qualified_name}"
                entries.setdefault(function, []).append(label)
        for verdict, finding in by_verdict.items():
            finding.entry_points = entries.get(verdict.launch.function, []) if verdict.way else []

    def _enabled(self, path: str) -> set[str]:
        if path not in self._codes:
            self._codes[path] = self._configs.of(os.path.dirname(path)).codes_for(path)
        return self._codes[path]

    def _comments(self, path: str) -> Suppressions:
        if path not in self._suppressions:
            self._suppressions[path] = Suppressions(self._modules[path])
        return self._suppressions[path]

    def _silenced(self, finding: Finding) -> str:
        """What keeps the finding from being reported, if anything."""
        path = finding.path
        config = self._configs.of(os.path.dirname(path))
        if self._comments(path).silences(finding.code, finding.span):
            return "a comment"
        if finding.needs_two_gpus and config.matches(path, config.device_set_by_caller):
            return "`device-set-by-caller`"
        return "" if finding.code in self._enabled(path) else "the rule selection"

    def listed(self) -> Iterator[Listed]:
        for verdict in self.analysis.verdicts:
            launch, module = verdict.launch, verdict.launch.function.module
            if self._is_named(module):
                name, reason = unguarded_launch.reason(self.analysis, verdict)
                if verdict.is_finding and (
                    by := self._silenced(unguarded_launch.finding(self.analysis, verdict))
                ):
                    name, reason = "suppressed", f"by {by}; {reason}"
                span = module.call_span(launch.call.at)
                yield Listed(
                    module.path, span, launch.function.qualified_name, launch.kernel, name, reason
                )

    def problems(self) -> list[Problem]:
        """Call this last: a unit that cannot be parsed only shows when it is needed."""
        errors = ((path, self._modules[path].record.error) for path in self.named)
        return [Problem(path, *error) for path, error in errors if error]
