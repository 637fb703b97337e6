"""Finds the terms, anywhere in the package, that read one global."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from devguard.linter.semantic import names
from devguard.linter.semantic.evaluator import Evaluator
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.package import Package
from devguard.linter.semantic.values import Namespace, Written, open_frame
from devguard.linter.syntax import search
from devguard.linter.syntax.terms import Attr, Import


class Outlet(NamedTuple):
    """A place where the package hands the global to code that cannot be read."""

    path: str
    row: int
    why: str


UNREADABLE = "is named by code that cannot be parsed"


class References:
    """With `within`, only those files are searched."""

    def __init__(self, evaluator: Evaluator, within: frozenset[str] | None = None) -> None:
        self._evaluator, self._package, self._within = evaluator, evaluator.package, within

    def modules(self, paths: Iterable[str]) -> Iterator[Module]:
        for path in sorted(paths):
            if self._within is None or path in self._within:
                yield self._package.module(path)

    def of(self, module: Module, name: str, after: int) -> Iterator[Written | Outlet]:
        """`after` is the unit that binds the name, or -1 if a function does."""
        later = [unit for unit in module.candidates(name) if unit > after >= 0]
        rebound = next((unit for unit in later if _is_rebound(module, unit, name)), None)
        if rebound is not None:  # as in `f = wrap(f)`
            for unit in module.mentions(name):
                if after < unit <= rebound:
                    top = open_frame(module.definitions(unit)[0])
                    yield from (each for each in names.reads(name, top) if each.frame is top)
            return
        if name in (module.exports or ()):
            yield Outlet(module.path, 0, "is in `__all__`")
        # An export needs no callers to be read, so it is looked for first.
        importers = self._package.paths_with("imported", name)
        inits = [path for path in importers if path.endswith("__init__.py")]
        yield from self._imports(module, name, inits)
        yield from self._in_module(module, name, after)
        yield from self._imports(module, name, {*importers} - {*inits})
        yield from self._star_imports(module) if names.is_star_exported(module, name) else ()
        yield from self._attributes(module, name)

    def _in_module(self, module: Module, name: str, after: int) -> Iterator[Written | Outlet]:
        source = module.source
        # The top level is quick to read, and is where functions are registered.
        by_unit = sorted(module.mentions(name).items(), key=lambda u: bool(module.units[u[0]].name))
        for unit, offsets in by_unit:
            is_read = any(search.before(source, at) not in (".", "def", "class") for at in offsets)
            if is_read and not module.is_kernel(unit):
                top = open_frame(module.definitions(unit)[0])
                found = names.reads(name, top)
                yield from (each for each in found if each.frame is not top or unit > after)
                yield from unreadable(module, unit)

    def _imports(
        self, module: Module, name: str, paths: Iterable[str]
    ) -> Iterator[Written | Outlet]:
        for user in self.modules(paths):
            yield from () if user.units else unreadable(user, -1)
            for unit, offsets in user.mentions(name).items():
                if any(map(user.source.is_imported, offsets)):
                    yield from self._from(module, terms_named(user, unit, name))

    def _star_imports(self, module: Module) -> Iterator[Written]:
        for user in self.modules(self._package.paths_with("imported", "*")):
            for unit in user.candidates("*"):
                yield from self._from(module, terms_named(user, unit, "*"))

    def _from(self, module: Module, found: list[Written]) -> Iterator[Written]:
        for term, frame in found:
            importer = frame.definition.module
            if type(term) is Import and self._package.find(importer, term.module) == module.path:
                yield Written(term, frame)

    def _attributes(self, module: Module, name: str) -> Iterator[Written]:
        for user, unit, _ in self.dotted(module, name):
            for term, frame in terms_named(user, unit, name):
                bases = self._evaluator.values(term.base, frame) if type(term) is Attr else ()
                if Namespace(module.path) in bases:
                    yield Written(term, frame)

    def as_a_value(self, module: Module, name: str) -> Iterator[Written]:
        """Where the module itself is passed on or kept, if any file reads such an attribute."""
        if not self._package.paths_with("attributes", name):
            return
        known = _words_for(self._package, module)
        paths = {path for word in known for path in self._package.paths_with("imported", word)}
        for user in self.modules(paths):
            for word in known:
                for unit, offsets in user.mentions(word).items():
                    if any(search.is_bare(user.source, at, word) for at in offsets):
                        for each in _reads(user, unit, word):
                            if Namespace(module.path) in self._evaluator.values(*each):
                                yield each

    def dotted(self, module: Module, name: str) -> Iterator[tuple[Module, int, list[int]]]:
        """Each unit whose text has `alias.name`, where `alias` may be a word for the module."""
        paths, known = _with_attribute(self._package, module, name)
        for user in self.modules(paths):
            words = user.with_aliases(known)
            for unit, offsets in user.mentions(name).items():
                if found := [at for at in offsets if search.receiver(user.source, at) in words]:
                    yield user, unit, found


def paths_using(package: Package, module: Module, name: str) -> set[str]:
    """The files whose words allow that they use this global."""
    return {*package.paths_with("imported", name), *_with_attribute(package, module, name)[0]}


def _with_attribute(package: Package, module: Module, name: str) -> tuple[set[str], list[str]]:
    """The files that have the attribute and a word for the module, and those words."""
    paths = set(package.paths_with("attributes", name))
    known = _words_for(package, module) if paths else []
    return paths & {path for word in known for path in package.paths_naming(word)}, known


def _words_for(package: Package, module: Module) -> list[str]:
    """The module's name, and the aliases under which it is imported."""
    path = module.folder if module.is_init else module.path.removesuffix(".py")
    words = [os.path.basename(path)]
    for word in words:
        paths = {*package.paths_with("imported", word)} & {*package.paths_with("imported", "as")}
        for user in map(package.module, sorted(paths)):
            words += sorted(user.aliases(word) - {*words})
    return words


def _is_rebound(module: Module, unit: int, name: str) -> bool:
    """Whether the unit binds the name on every path through it."""
    scope = module.definitions(unit)[0].scope
    return scope.final.get(name) in scope.bindings.get(name, ())


def _reads(module: Module, unit: int, word: str) -> list[Written]:
    """Those of a global, and of a function's own import."""
    found = terms_named(module, unit, word)
    return [each for each in found if type(each.term) is not Import or each.frame.closure]


def terms_named(module: Module, unit: int, word: str) -> list[Written]:
    if module.is_kernel(unit):
        return []
    frames = map(open_frame, module.definitions(unit))
    return [Written(term, frame) for frame in frames for term in frame.scope.named.get(word, ())]


def unreadable(module: Module, unit: int) -> Iterator[Outlet]:
    if error := module.errors.get(unit):
        yield Outlet(module.path, error.row, UNREADABLE)
