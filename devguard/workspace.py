"""Loads the packages of the named files, from the cache where it can."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from devguard.analysis.module import Module
from devguard.analysis.package import Package
from devguard.analysis.syntax.seeds import Seeder
from devguard.cache import Cache, Record, stamp
from devguard.config import Config, Configs
from devguard.files import Files
from devguard.packs import Packs
from devguard.parallel import share


@dataclass
class Group:
    """The named files of one package."""

    top: str
    is_package: bool
    config: Config
    named: set[str] = field(default_factory=set)
    records: dict[str, Record] | None = None


@dataclass
class Workspace:
    configs: Configs
    cache_folder: Path | None
    progress: Callable[[int, int], None]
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

    @contextmanager
    def open(self, group: Group) -> Iterator[Package]:
        """The package. On leaving, what was learnt about its files goes into the cache."""
        config, files = group.config, self.files
        if config not in self._packs:
            packs = Packs(config.all_guards, config.launchers)
            self._packs[config] = packs, Seeder(packs)
        packs, seeder = self._packs[config]
        cache = self.cache_folder and Cache(self.cache_folder, group.top, config.launchers)
        old = group.records or (cache.load() if cache else {})
        members = files.walk(group.top) if group.is_package else files.listing(group.top)[0]
        paths = sorted({*members, *group.named})

        def load(path: str) -> Module:
            return self._cached(path, old, seeder) or self._scan(path, old, seeder)

        modules = self._load_all(paths, old, seeder)
        package = Package(group.top, files.roots(group.top, group.is_package), modules, packs, load)
        yield package
        loaded = (*modules.values(), *package.neighbours.values())
        if cache or group.records is not None:
            records = {module.path: module.save() for module in loaded}
            changed = any(record is not old.get(path) for path, record in records.items())
            if cache and changed and not self.unsaved:
                cache.save(records)
            group.records = None if group.records is None else records

    def _cached(self, path: str, old: dict[str, Record], seeder: Seeder) -> Module | None:
        record = old.get(path)
        if record and record.stamp and record.stamp == stamp(path) and path not in self.unsaved:
            return Module(path, seeder, record)
        return None

    def _scan(self, path: str, old: dict[str, Record], seeder: Seeder) -> Module:
        return Module.scan(path, seeder, old.get(path), self.unsaved.get(path))

    def _load_all(
        self, paths: list[str], old: dict[str, Record], seeder: Seeder
    ) -> dict[str, Module]:
        found = {path: self._cached(path, old, seeder) for path in paths}
        stale = [path for path, module in found.items() if module is None]

        def here(path: str) -> tuple[str, Module | Record]:
            return path, self._scan(path, old, seeder)

        def there(path: str) -> tuple[str, Module | Record]:
            return path, self._scan(path, old, seeder).save()

        for done, (path, made) in enumerate(share(stale, here, there), 1):
            is_here = isinstance(made, Module)
            found[path] = made if is_here else Module(path, seeder, made, self.unsaved.get(path))
            self.progress(done, len(stale))
        return {path: module for path, module in found.items() if module}
