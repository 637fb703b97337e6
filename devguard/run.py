"""Draws the findings from one package's summaries, and keeps those that the user asked for."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from devguard import verdicts
from devguard.analysis.syntax.limits import MAX_BYTES_PARSED_WHOLE
from devguard.analysis.syntax.validity import check_syntax
from devguard.config import Config, Configs
from devguard.errors import SourceError
from devguard.findings import Finding, FunctionId, Listed, Problem
from devguard.project import Project
from devguard.report.safe import shown_path
from devguard.summary import UNPARSED
from devguard.suppressions import Suppressions
from devguard.verdicts import Verdict


class Run:
    def __init__(self, project: Project, named: set[str], configs: Configs) -> None:
        self.project = project
        self.named = named
        self._ways = project.ways
        self._configs = configs
        self._codes: dict[str, set[str]] = {}
        self._comments = {
            p: Suppressions(p, s.comments) for p, s in project.files.items() if s.comments
        }

    def _config(self, path: str) -> Config:
        return self._configs.of(os.path.dirname(path))

    def _verdicts(self, path: str) -> Iterator[Verdict]:
        strict = self._config(path).strict
        return (
            verdicts.judge(each, self._ways, strict) for each in self.project.files[path].launches
        )

    def findings(self, with_entry_points: bool = False) -> list[Finding]:
        found: list[Finding] = []
        for path, summary in self.project.files.items():
            for verdict in self._verdicts(path):
                if verdict.is_finding and self._is_shown(verdict):
                    finding = verdicts.finding(verdict, self._ways)
                    if with_entry_points and verdict.way:
                        entries = self._entry_points[verdict.launch.function]
                        finding = finding._replace(entry_points=tuple(entries))
                    found.append(finding)
            found += [
                each for each in summary.findings if each.path in self.named and self._holds(each)
            ]
        once = {finding.order: finding for finding in reversed(found)}
        kept = [finding for finding in once.values() if not self._silenced(finding)]
        for path, comments in self._comments.items():
            is_whole = path in self.named and not self.project.files[path].error
            if is_whole and "DG008" in self._enabled(path):
                kept += comments.unused(self._enabled(path))
        return kept

    def _holds(self, finding: Finding) -> bool:
        function = finding.unless_guarded
        return not function or self._config(finding.path).strict or bool(self._ways.to(function))

    def _is_shown(self, verdict: Verdict) -> bool:
        """Whether the launch, or a call or would-be guard on its way, is in a named file."""
        launch, path = verdict.launch, verdict.launch.function.path
        if path in self.named:
            return True
        on_its_way = verdict.way is not None and launch.function in self._through_named
        is_affected = on_its_way or not self.named.isdisjoint(launch.helper_files)
        return is_affected and not self._config(path).excludes(path)

    @cached_property
    def _through_named(self) -> set[FunctionId]:
        return self._ways.through(self.named)

    @cached_property
    def _entry_points(self) -> dict[FunctionId, list[str]]:
        found = defaultdict(list)
        for entry, reached in self._ways.entry_points().items():
            for function in reached:
                found[function].append(f"{shown_path(entry.path)}: {entry.name}")
        return found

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
        for path in self.named & self.project.files.keys():
            for verdict in self._verdicts(path):
                launch, (name, reason) = verdict.launch, verdicts.reason(verdict, self._ways)
                if verdict.is_finding and (
                    by := self._silenced(verdicts.finding(verdict, self._ways))
                ):
                    name, reason = "suppressed", f"by {by}; {reason}"
                yield Listed(path, launch.span, launch.function.name, launch.kernel, name, reason)

    def problems(self) -> Iterator[Problem]:
        modules, files = [self.project.package.modules[p] for p in self.named], self.project.files
        launching = {m for m in modules if m.record.hits and m.record.hits.may_launch}
        is_small = sum(module.record.size for module in launching) <= MAX_BYTES_PARSED_WHOLE
        edges = (edge for node in self._ways.nodes.values() for edge in node.edges)
        callers = {
            e.path: ("invalid syntax, in a caller of a launch", e.row)
            for e in edges
            if e.entry == UNPARSED
        }
        for module in modules:
            path = module.path
            if (
                error := module.record.error
                or (path in files and files[path].error)
                or callers.get(path)
            ):
                yield Problem(path, *error)
            elif module in launching and (is_small or len(launching) == 1):
                try:
                    check_syntax(module.source, module.outline)
                except SourceError as invalid:
                    yield Problem(path, invalid.cause, invalid.row)
