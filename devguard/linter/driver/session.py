"""Answers an editor about its open buffers, from what is kept in memory between edits."""

import os
from bisect import insort
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from devguard.linter.driver.baseline import Baseline
from devguard.linter.driver.cells import Cells
from devguard.linter.driver.memory import collect
from devguard.linter.driver.project import Project
from devguard.linter.driver.records import Checked, Hints
from devguard.linter.driver.run import Run
from devguard.linter.driver.workspace import Group, Workspace
from devguard.linter.errors import DevguardError, SourceError
from devguard.linter.findings import Edit, Finding, Listed, Problem
from devguard.linter.semantic.files import Record
from devguard.linter.syntax.outline import outline
from devguard.linter.syntax.source import Source, encoding_of
from devguard.linter.syntax.units import check_syntax

# Both count source, which takes about ten times its size in memory.
_GARBAGE_BYTES, _PROJECT_BYTES = 8_000_000, 200_000
Pause = Callable[[], object]
Index = dict[str, dict[str, list[str]]]  # see `Package.indexes`


class Report(NamedTuple):
    """On one buffer. Only a thorough look finds `calls`."""

    text: str
    findings: list[Finding]
    launches: list[Listed]
    problems: list[Problem]
    calls: dict[int, list[Finding]] | None = None  # by row, the launches that it leaves unguarded


@dataclass
class _Kept:
    """One package."""

    settings: object
    project: Project
    index: Index = field(default_factory=dict)
    hinting: dict[str, list[str]] = field(default_factory=dict)  # see `Run.files_that_hint`
    is_saved: bool = False


class Session:
    """For one thread. A `pause` is called often during slow work, and may raise to stop it."""

    def __init__(self, new_workspace: Callable[[], Workspace]) -> None:
        self._new_workspace = new_workspace
        self._fresh: set[str] = set()  # the packages that are as on disk and in the buffers
        self._workspace: Workspace | None = None
        self._baselines: dict[str, Baseline] = {}
        self._kept: dict[str, _Kept] = {}
        self._texts: dict[str, str] = {}  # the last text of each buffer that was whole
        self._unsaved: dict[str, bytes] = {}
        self._broken: dict[str, str] = {}
        self._garbage = 0  # the bytes of source that earlier projects read

    def update(self, buffers: dict[str, str]) -> None:
        """While a buffer is half typed, its last whole text stands for it."""
        for path in self._texts.keys() - buffers.keys():
            del self._texts[path], self._unsaved[path]
            self._fresh.clear()
        self._broken = {p: text for p, text in self._broken.items() if buffers.get(p) == text}
        for path, text in buffers.items():
            if text in (self._texts.get(path), self._broken.get(path)):
                continue
            if path in self._texts and not _is_whole(text):
                self._broken[path] = text
            else:
                self._texts[path], self._unsaved[path] = text, _encoded(text)
                self._fresh.clear()

    def reread(self) -> None:
        """Forgets the config, the baseline and the lists of files."""
        self._workspace, self._baselines, self._fresh = None, {}, set()

    @property
    def workspace(self) -> Workspace:
        if not self._workspace:
            self._workspace = self._new_workspace()
            self._workspace.unsaved = self._unsaved
        return self._workspace

    def _open(self, path: str, reads_disk: bool, pause: Pause = int) -> tuple[Group, _Kept]:
        workspace = self.workspace
        groups = workspace.groups([*self._unsaved])
        self._kept = {g.top: self._kept[g.top] for g in groups if g.top in self._kept}
        group = next(each for each in groups if path in each.named)
        kept, settings = self._kept.get(group.top), workspace.settings(group)
        if not kept or kept.settings != settings:
            kept = self._kept[group.top] = _Kept(settings, workspace.open(group))
        elif group.top not in self._fresh:
            old = kept.project.knowledge()
            if reads_disk or not group.named <= old.records.keys():
                project = workspace.open(group, old)
            else:
                records = old.records | workspace.records([*group.named], old, group)
                project = workspace.project(group, records, old)
            _patch(kept.index, old.records, project.records)
            self._garbage += kept.project.package.bytes_held + _PROJECT_BYTES
            kept.project = project
        self._fresh.update([group.top] * reads_disk)
        kept.project.package.indexes, kept.project.pause = kept.index, pause
        return group, kept

    def quick(self, path: str) -> Report:
        """The buffer's own findings. It reads only what they depend on, and trusts the rest."""
        if self._is_skipped(path):
            return Report(self._texts[path], [], [], [], {})
        with suppress(DevguardError):  # a file has changed on disk
            return self._own(path, *self._open(path, reads_disk=False))
        self.reread()
        return self._own(path, *self._open(path, reads_disk=True))

    def _own(self, path: str, group: Group, kept: _Kept) -> Report:
        project, configs = kept.project, self.workspace.configs
        hints: Hints = project.ask("kernels", path).get(path, frozenset())
        sites = project.ask("summary", path, hints).sites
        for other in project.records.keys() & kept.hinting.get(path, ()):
            hints |= {h for h in project.ask("kernels", other).get(path, ()) if h[:2] not in sites}
        verdicts = project.ask("verdicts", path, hints, configs.of(os.path.dirname(path)).strict)
        run = self._run(path, group, project, Checked({path: hints}, {path: verdicts}))
        # Until all its launches are known, a comment cannot be called unused.
        findings = [f for f in run.shown() if f.code != "DG008" or path in kept.hinting]
        return self._report(path, run, findings)

    def thorough(self, path: str, pause: Pause) -> Report:
        """What `devguard check` says of the buffer, with the files as they now are on disk."""
        if self._is_skipped(path):
            return Report(self._texts[path], [], [], [], {})
        group, kept = self._open(path, True, pause)
        run = self._run(path, group, kept.project)
        kept.hinting[path] = run.files_that_hint(path)
        findings, calls = run.shown(), defaultdict(list)
        for finding in run.new(findings):
            for row in run.rows_above(finding) if finding.path != path else ():
                calls[row].append(finding)
        if not kept.is_saved and (cache := self.workspace.cache(group)):
            cache.save(kept.project.knowledge())
        kept.is_saved = True
        return self._report(path, run, findings)._replace(calls=dict(calls))

    def fixes(self, path: str, pause: Pause) -> tuple[list[Finding], tuple[Edit, ...]]:
        """The buffer's fixable findings, each with its edits, and the edits that fix them all."""
        if self._is_skipped(path):
            return [], ()
        group, kept = self._open(path, True, pause)
        run = self._run(path, group, kept.project)
        for change in run.changes(run.to_fix(), with_each=True):
            return change.fixed, change.edits
        return [], ()

    def _is_skipped(self, path: str) -> bool:
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
        return is_installed or self.workspace.configs.of(os.path.dirname(path)).excludes(path)

    def _run(self, path: str, group: Group, project: Project, part: Checked | None = None) -> Run:
        configs = self.workspace.configs
        file = configs.of(os.path.dirname(path)).baseline
        if file and file not in self._baselines:
            self._baselines[file] = Baseline(file, True, self.workspace.module)
        return Run(project, group.top, {path}, configs, self._baselines.get(file), part)

    def _report(self, path: str, run: Run, findings: list[Finding]) -> Report:
        cells, own = Cells(self.workspace.read), [f for f in findings if f.path == path]
        new, launches = map(cells.finding, run.new(own)), map(cells.listed, run.listed())
        return Report(self._texts[path], [*new], [*launches], [*run.problems()])

    def tidy(self, is_idle: bool) -> None:
        """Frees what earlier edits left behind. That takes a while, so a little may wait."""
        for project in (each.project for each in self._kept.values() if is_idle):
            self._garbage += project.package.bytes_held
            project.let_go()
        if self._garbage > _GARBAGE_BYTES:
            self._garbage = 0
            collect(keeps_parses=True)


def _patch(index: Index, old: dict[str, Record], new: dict[str, Record]) -> None:
    """Building the index anew would take longer than all the rest of an edit."""
    changed = [path for path in old.keys() | new.keys() if old.get(path) is not new.get(path)]
    for kind, paths_by_word in index.items():
        for path in changed:
            before, now = ({*getattr(each.get(path), kind, "").split()} for each in (old, new))
            for word in before - now:
                paths_by_word[word].remove(path)
            for word in now - before:
                insort(paths_by_word.setdefault(word, []), path)


def _encoded(text: str) -> bytes:
    """As the editor would save it."""
    data = text.encode(errors="replace")
    with suppress(SyntaxError, LookupError):
        return text.removeprefix("\ufeff").encode(encoding_of(data), "replace")
    return data


def _is_whole(text: str) -> bool:
    with suppress(SourceError):
        source = Source(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
        check_syntax(source, outline(source))
        return True
    return False
