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
        # An export needs no callers to be read, so it is looked for first.
        for path in sorted(paths, key=lambda path: not path.endswith("__init__.py")):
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
        yield from self._in_module(module, name, after)
        yield from self._imports(module, name)
        yield from self._attributes(module, name)

    def _in_module(self, module: Module, name: str, after: int) -> Iterator[Written | Outlet]:
        source = module.source
        for unit, offsets in module.mentions(name).items():
            is_read = any(search.before(source, at) not in (".", "def", "class") for at in offsets)
            if is_read and not module.is_kernel(unit):
                top = open_frame(module.definitions(unit)[0])
                found = names.reads(name, top)
                yield from (each for each in found if each.frame is not top or unit > after)
                yield from unreadable(module, unit)

    def _imports(self, module: Module, name: str) -> Iterator[Written | Outlet]:
        package = self._package
        for user in self.modules(package.paths_with("imported", name)):
            if not user.units:
                yield from unreadable(user, -1, name)
            for unit in user.mentions(name):
                for written in terms_named(user, unit, name) if user.holds(unit, "import") else ():
                    term = written.term
                    if isinstance(term, Import) and package.find(user, term.module) == module.path:
                        yield written
        if names.is_star_exported(module, name):
            for user in self.modules(package.paths_with("imported", "*")):
                for unit in user.candidates("*"):
                    top = open_frame(user.definitions(unit)[0])
                    for term in top.scope.named.get("*", ()):
                        if (
                            isinstance(term, Import)
                            and package.find(user, term.module) == module.path
                        ):
                            yield Written(term, top)

    def _attributes(self, module: Module, name: str) -> Iterator[Written]:
        """`alias.name`, in the files that have a word for the module."""
        package = self._package
        paths = set(package.paths_with("attributes", name))
        known = _words_for(package, module) if paths else []
        paths &= {path for word in known for path in package.paths_naming(word)}
        for user in self.modules(sorted(paths)):
            for unit, offsets in user.mentions(name).items():
                if any(search.before(user.source, at) == "." for at in offsets):
                    for term, frame in terms_named(user, unit, name):
                        bases = (
                            self._evaluator.values(term.base, frame) if type(term) is Attr else ()
                        )
                        if Namespace(module.path) in bases:
                            yield Written(term, frame)


def _words_for(package: Package, module: Module) -> list[str]:
    """The module's name, and the aliases under which it is imported."""
    path = module.folder if module.is_init else module.path.removesuffix(".py")
    words = [os.path.basename(path)]
    for word in words:
        paths = {*package.paths_with("imported", word)} & {*package.paths_with("imported", "as")}
        for user in map(package.module, sorted(paths)):
            words += sorted({*search.aliases(user.source, word)} - {*words})
    return words


def _is_rebound(module: Module, unit: int, name: str) -> bool:
    """Whether the unit binds the name on every path through it."""
    scope = module.definitions(unit)[0].scope
    return scope.final.get(name) in scope.bindings.get(name, ())


def terms_named(module: Module, unit: int, word: str) -> list[Written]:
    if module.is_kernel(unit):
        return []
    frames = map(open_frame, module.definitions(unit))
    return [Written(term, frame) for frame in frames for term in frame.scope.named.get(word, ())]


def unreadable(module: Module, unit: int, word: str = "") -> Iterator[Outlet]:
    if error := module.errors.get(unit):
        yield Outlet(module.path, error.row, UNREADABLE)
