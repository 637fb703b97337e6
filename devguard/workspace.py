"""Loads the packages of the named files, from the cache where it can."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from devguard.analysis.module import Module
from devguard.analysis.package import Package
from devguard.analysis.syntax.seeds import Seeder
from devguard.cache import Cache, Knowledge, Record, stamp
from devguard.config import Config, Configs
from devguard.files import Files
from devguard.packs import Packs
from devguard.parallel import share
from devguard.project import Project

_MANY_FILES = 24


@dataclass
class Group:
    """The named files of one package."""

    top: str
    is_package: bool
    config: Config
    named: set[str] = field(default_factory=set)


@dataclass
class Workspace:
    configs: Configs
    cache_folder: Path | None
    progress: Callable[[int, int], None]
    thorough: bool = False  # find every way to each launch, not just one
    unsaved: dict[str, bytes] = field(default_factory=dict)  # text from stdin, by path

    def __post_init__(self) -> None:
        self.files = Files(self.configs)
        self._packs: dict[Config, tuple[Packs, Seeder]] = {}

    def read_stdin(self, path: str) -> None:
        self.unsaved[path] = sys.stdin.buffer.read()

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
            folder = path.rpartition(os.sep)[0] or os.sep
            if folder not in by_folder:
                top, is_package = self.files.package(folder)
                group = Group(top, is_package, self.configs.of(top))
                by_folder[folder] = by_top.setdefault(top, group)
            by_folder[folder].named.add(path)
        return list(by_top.values())

    def open(self, group: Group, old: Knowledge | None = None) -> Project:
        """Analyses the package, starting from `old` or else from the cache."""
        config, files = group.config, self.files
        if config not in self._packs:
            packs = Packs(config.all_guards, config.launchers)
            self._packs[config] = packs, Seeder(packs)
        packs, seeder = self._packs[config]
        roots = files.roots(group.top, group.is_package)
        settings = config.guards, config.launchers, config.fix_guard, roots
        cache = Cache(self.cache_folder, group.top, settings) if self.cache_folder else None
        old = old or (cache.load() if cache else None)
        members = files.walk(group.top) if group.is_package else files.listing(group.top)[0]
        modules = self._load(sorted({*members, *group.named}), old.records if old else {}, seeder)
        package = Package(group.top, roots, modules, packs)
        project = Project(package, config.fix_guard, old, self.progress, self.thorough)
        if cache and not self.unsaved and (knowledge := project.knowledge()) != old:
            cache.save(knowledge)
        return project

    def _load(self, paths: list[str], old: dict[str, Record], seeder: Seeder) -> dict[str, Module]:
        found, stale = dict[str, Module](), []
        for path in paths:
            record = old.get(path)
            if record and record.stamp and record.stamp == stamp(path) and path not in self.unsaved:
                found[path] = Module(path, seeder, record)
            else:
                stale.append(path)

        def scan(path: str) -> Record:
            return Module.scan(path, seeder, old.get(path), self.unsaved.get(path)).record

        def first() -> None:
            if len(stale) > _MANY_FILES and not old:  # sure to be needed, and a worker is busy
                import_module("devguard.summarise")

        for done, (path, record) in enumerate(share(stale, scan, first), 1):
            found[path] = Module(path, seeder, record, self.unsaved.get(path))
            self.progress(done, len(stale))
        return {path: found[path] for path in paths}
