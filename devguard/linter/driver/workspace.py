"""Loads the packages of the named files, from the cache where it can."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from devguard.linter.driver.cache import Cache, Knowledge
from devguard.linter.driver.config import Config, Configs
from devguard.linter.driver.discovery import Files
from devguard.linter.driver.parallel import share
from devguard.linter.driver.project import Project
from devguard.linter.semantic.files import Record, read_bytes, read_file, stamp
lazy from devguard.linter.driver.scan import scan
lazy from devguard.linter.frameworks import Frameworks
lazy from devguard.linter.semantic.modules import Module
lazy from devguard.linter.semantic.package import Package

_MANY_FILES = 24


@dataclass
class Group:
    """The named files of one package."""

    top: str
    is_package: bool
    config: Config
    named: set[str] = field(default_factory=set)
    cached: Knowledge | None = None


@dataclass
class Workspace:
    configs: Configs
    cache_folder: Path | None
    progress: Callable[[int, int], None]
    is_reference: bool = False  # parse every unit, whatever its text
    unsaved: dict[str, bytes] = field(default_factory=dict)  # text from stdin, by path

    def __post_init__(self) -> None:
        self.files = Files(self.configs)
        self._frameworks: dict[Config, Frameworks] = {}

    def read_stdin(self, path: str) -> None:
        self.unsaved[path] = sys.stdin.buffer.read()

    def read(self, path: str) -> bytes:
        return self.unsaved[path] if path in self.unsaved else read_file(path)

    def module(self, path: str) -> Module:
        """The file as it is now, apart from any package."""
        frameworks = self.frameworks(self.configs.default)
        return Module(path, lambda: read_bytes(path, self.unsaved.get(path)), frameworks)

    def named(self, paths: list[str]) -> list[str]:
        """The files to report on."""
        if not self.unsaved:
            return self.files.named(paths)
        config = self.configs.of(os.path.dirname(path := next(iter(self.unsaved))))
        return [] if config.force_exclude and config.excludes(path) else [path]

    def groups(self, paths: list[str]) -> list[Group]:
        by_folder: dict[str, Group] = {}
        by_top: dict[str, Group] = {}
        for path in paths:
            folder = os.path.dirname(path)
            if folder not in by_folder:
                top, is_package = self.files.package(folder)
                group = Group(top, is_package, self.configs.of(top))
                by_folder[folder] = by_top.setdefault(top, group)
            by_folder[folder].named.add(path)
        return list(by_top.values())

    def frameworks(self, config: Config) -> Frameworks:
        if config not in self._frameworks:
            self._frameworks[config] = Frameworks(config.all_guards, config.launchers)
        return self._frameworks[config]

    def settings(self, group: Group) -> object:
        """What the answers about a package depend on, beside its files."""
        config, roots = group.config, self.files.roots(group.top, group.is_package)
        return config.guards, config.launchers, config.fix_guard, roots

    def cache(self, group: Group) -> Cache | None:
        if not self.cache_folder or self.is_reference:
            return None
        return Cache(self.cache_folder, group.top, self.settings(group))

    def open(self, group: Group, old: Knowledge | None = None) -> Project:
        """Starts from `old`, or else from the cache."""
        files, cache = self.files, self.cache(group)
        group.cached = old = old or (cache.load() if cache else None)
        members = files.walk(group.top) if group.is_package else files.listing(group.top)[0]
        return self.project(group, self.records(sorted({*members, *group.named}), old, group), old)

    def project(self, group: Group, records: dict[str, Record], old: Knowledge | None) -> Project:
        def package() -> Package:
            roots = self.files.roots(group.top, group.is_package)
            return Package(group.top, roots, records, self.frameworks(group.config), self.unsaved)

        return Project(records, package, old, self.progress, self.is_reference)

    def save(self, group: Group, project: Project) -> None:
        cache = self.cache(group)
        if cache and not self.unsaved and (knowledge := project.knowledge()) != group.cached:
            cache.save(knowledge)

    def records(self, paths: list[str], old: Knowledge | None, group: Group) -> dict[str, Record]:
        known = old.records if old else {}
        found = {
            path: record
            for path in paths
            if (record := known.get(path)) and record.stamp and record.stamp == stamp(path)
        }
        stale = [path for path in paths if path not in found or path in self.unsaved]
        if stale:
            import_module("devguard.linter.driver.scan")  # once, before forking
            frameworks, unsaved = self.frameworks(group.config), self.unsaved

            def read(path: str) -> Record:
                return scan(path, frameworks, known.get(path), unsaved.get(path), self.is_reference)

            def first() -> None:
                if len(stale) > _MANY_FILES and not old:  # sure to be needed, and a worker is busy
                    import_module("devguard.linter.syntax.statements")

            for done, (path, record) in enumerate(share(stale, read, first), 1):
                found[path] = record
                self.progress(done, len(stale))
        return {path: found[path] for path in paths}
