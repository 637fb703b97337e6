"""Chooses which guards a fix may write in one file, and the import that each needs."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import chain, islice
from typing import NamedTuple

from devguard.linter.devices.analysis import Analysis
from devguard.linter.fix import helpers
from devguard.linter.fix.context import FIX_GUARD, INLINE, FixContext
from devguard.linter.fix.importing import Importing, imports_of
from devguard.linter.semantic.files import is_notebook
from devguard.linter.semantic.modules import Definition, Module
from devguard.linter.semantic.names import GUARD_COPY
from devguard.linter.syntax.terms import Define, Import, bare, walk

# These trace in a backward on torch 2.5, as `is_cuda` does not, and raise for no kind of tensor.
_CUDA = '{name}.cuda.device({tensor}.device if {tensor}.device.type == "cuda" else -1)'
_XPU = (
    '({name}.xpu if {tensor}.device.type == "xpu" else {name}.cuda)'
    '.device({tensor}.device if {tensor}.device.type in ("cuda", "xpu") else -1)'
)
_VENDORED = ("third_party", "3rdparty", "vendor", "vendored")
_ASIDE = ("test", "tests", "benchmark", "benchmarks", "example", "examples")


class Guard(NamedTuple):
    origin: str  # the module to import, or to import `member` from; empty for the file's own
    member: str
    form: str  # with `{name}` for what is imported and `{tensor}`; empty for a decorator
    bound_as: str = ""  # the name under which the file has it already


class GuardChoice:
    def __init__(self, context: FixContext) -> None:
        self._context, self._package = context, context.open_package()
        self.analysis = Analysis(self._package, context.setters)
        self._importing = Importing(self._package)
        self.best = cache(self._best)

    def _best(self, module: Module, backends: frozenset[str], is_decorator: bool) -> Guard | None:
        """It can be imported without a new dependency or a cycle."""
        configured = list(self._configured(module))
        found = [each for each in configured if is_decorator != bool(each.form)]
        if not (
            found or any(each.form for each in configured) or self._importing.defers_torch(module)
        ):
            own = self._own_helpers(module, backends, is_decorator)
            found = [*islice(chain(own, self._devguards(module, is_decorator)), 1)]
        if found:
            return found[0]
        if is_decorator or not backends <= INLINE:
            return None
        return _from_library(module, "torch", "", _XPU if "xpu" in backends else _CUDA)

    def _configured(self, module: Module) -> Iterator[Guard]:
        if not (found := FIX_GUARD.fullmatch(self._context.fix_guard)):
            return
        origin, _, name = found[2].rpartition(".")
        home = self._package.module_at(self._package.find(module, origin))
        function = home and self._function(home, name)
        argument = (
            found[3] if found[3] is not None or not function else helpers.argument_of(function)
        )
        if argument is None:
            argument = {"device": ".device", "device_index": ".device.index"}.get(name, "")
        is_ours = name == "guarded" and (origin == "devguard" or home in self._copies)
        is_decorator = found[1] or is_ours or (function and helpers.is_decorator(function))
        form = _form(None if is_decorator else argument)
        if home:
            yield from self._from_project(module, home, name, form)
        elif origin.partition(".")[0] == "torch":
            form = form.replace("{name}", "{name}" + found[2].removeprefix("torch"))
            yield _from_library(module, "torch", "", form)
        else:
            yield _from_library(module, origin, name, form)

    def _devguards(self, module: Module, is_decorator: bool) -> Iterator[Guard]:
        name, form = ("guarded", "") if is_decorator else ("device_context", _form(""))
        for home in sorted(self._copies, key=lambda each: -_nearness(each, module)):
            if self._realm(home) in ("", self._realm(module)):
                yield from self._from_project(module, home, name, form)
        if self._depends_on_devguard:
            yield _from_library(module, "devguard", name, form)

    @cached_property
    def _copies(self) -> list[Module]:
        return [
            m for m in map(self._package.module, self._context.copies) if m.candidates(GUARD_COPY)
        ]

    @cached_property
    def _depends_on_devguard(self) -> bool:
        return self._context.lists_devguard or any(
            entry.module == "devguard" and is_sure
            for module in map(self._package.module, self._context.importers)
            if not self._realm(module) and not os.path.basename(module.path).startswith("test")
            for _, entry, is_sure in imports_of(module)
        )

    def _own_helpers(
        self, module: Module, backends: frozenset[str], is_decorator: bool
    ) -> Iterator[Guard]:
        def distance(function: Definition) -> tuple[bool, int, int, str]:
            users = self._users[function]
            nearness = _nearness(function.module, module)
            return not users[module.path], -nearness, -users.total(), function.scope.name

        for function in sorted(self._reusable, key=distance):
            argument, served = self._reusable[function]
            fits = is_decorator == (argument is None) and (
                helpers.ANY in served or backends <= served
            )
            if fits and self._is_in_reach(function, module):
                name = function.scope.name
                yield from self._from_project(module, function.module, name, _form(argument))

    @cached_property
    def _users(self) -> dict[Definition, Counter[str]]:
        """The project's own guards, and how often each file puts a launch under them."""
        found: dict[Definition, Counter[str]] = defaultdict(Counter)
        for (path, name, _), count in Counter(self._context.helpers).items():
            function = self._function(self._package.module(path), name)
            if function and function.module.path in self._package.records:
                found[function][path] += count
        return found

    @cached_property
    def _reusable(self) -> dict[Definition, helpers.Reusable]:
        own = [each for each in self._users if each.module not in self._copies]
        found = {each: helpers.reusable(self.analysis.evaluator, each) for each in own}
        return {function: its for function, its in found.items() if its}

    def _function(self, module: Module, name: str, depth: int = 8) -> Definition | None:
        """The one `def` that the name stands for, through any imports."""
        tops = [module.definitions(unit)[0] for unit in module.candidates(name)]
        bound = [(top, top.scope.final[name]) for top in tops if name in top.scope.final]
        if len(bound) != 1 or not depth:
            return None
        top, term = bound[0]
        if isinstance(entry := bare(term), Import):
            home = self._package.module_at(self._package.find(module, entry.module))
            return self._function(home, entry.name, depth - 1) if home else None
        scopes = (each.scope for each in walk(term) if isinstance(each, Define))
        return next((top.sibling(s) for s in scopes if (s.kind, s.name) == ("def", name)), None)

    def _is_in_reach(self, function: Definition, module: Module) -> bool:
        home = function.module
        users = {home.path, *self._users[function]}
        if module.path in users:
            return True
        if self._realm(home) != self._realm(module) or is_notebook(home.path):
            return False
        # If nothing imports it yet, its file must not be a script or need more libraries.
        is_module = self._package.parent != self._package.top
        is_public = is_module and not function.scope.name.startswith("_")
        return len(users) > 1 or (is_public and self._libraries(home) <= self._libraries(module))

    def _libraries(self, module: Module) -> set[str]:
        origins = {entry.module for _, entry, _ in imports_of(module)}
        found = {each.partition(".")[0] for each in origins if not self._package.find(module, each)}
        return found - sys.stdlib_module_names - {"torch"}

    def _realm(self, module: Module) -> str:
        """The vendored, test or example folder that it is in. The rest must not depend on that."""
        parts = module.folder.removeprefix(self._package.top).split(os.sep)
        ends = [
            position + 1 + (part not in _ASIDE)
            for position, part in enumerate(parts)
            if part in _ASIDE or part.lstrip("_") in _VENDORED
        ]
        return os.sep.join(parts[: max(ends, default=0)])

    def _from_project(self, module: Module, home: Module, name: str, form: str) -> Iterator[Guard]:
        if module is home:
            yield Guard("", name, form, bound_as=name)
            return
        function = self._function(home, name)
        for alias, entry, is_sure in imports_of(module):
            is_same = entry.name == name and function and self._function(module, alias) is function
            if is_same and is_sure:
                yield Guard(entry.module, name, form, bound_as=alias)
                return
        if not self._importing.makes_cycle(home, module):
            yield Guard(self._importing.spelled(home, module), name, form)


def _from_library(module: Module, origin: str, name: str, form: str) -> Guard:
    sure = ((alias, entry) for alias, entry, is_sure in imports_of(module) if is_sure)
    aliases = (alias for alias, entry in sure if (entry.module, entry.name) == (origin, name))
    return Guard(origin, name, form, next(aliases, ""))


def _form(argument: str | None) -> str:
    return "" if argument is None else f"{{name}}({{tensor}}{argument})"


def _nearness(one: Module, other: Module) -> int:
    return len(os.path.commonpath([one.path, other.path]))
