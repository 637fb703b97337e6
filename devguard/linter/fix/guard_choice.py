"""Chooses which guard a fix writes in one file, and the import that it needs."""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from devguard.analysis.conventions import expected_by
from devguard.analysis.module import Module
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.linter.driver.config import FIX_GUARD, read_toml
from devguard.linter.driver.discovery import project_file
from devguard.linter.driver.project import Project
from devguard.linter.syntax.source import find_word
from devguard.summary import Helper

_TORCH_GUARD = ".cuda.device({0}.device if {0}.is_cuda else -1)"
_APART = re.compile(
    r".*/(?:_?(?:third_party|3rdparty|vendor(?:ed)?)/[^/]+|tests?|benchmarks?|examples?)/"
)
_OURS = re.compile(r"triton[-_.]devguard\b", re.IGNORECASE)


class Guard(NamedTuple):
    name: str  # the one global name that it needs
    rest: str  # what follows the name, with `{0}` for the tensor
    import_line: str  # empty if the file has the name already

    def on(self, tensor: str) -> str:
        return self.name + self.rest.format(tensor)


class GuardChoice:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._package = project.package
        self._loaded: dict[Module, set[Module]] = {}

    def for_file(self, module: Module) -> Iterator[Guard]:
        """Best first. Each can be imported without a new dependency or a cycle."""
        if configured := FIX_GUARD.fullmatch(self._project.fix_guard):
            yield from self._configured(module, configured[1], configured[2])
            return
        for helper in sorted(self._helpers, key=lambda each: self._distance(each, module)):
            if self._is_in_reach(helper, module):
                yield from self._from_project(module, helper)
        if self._depends_on_devguard:
            yield from self._from_library(module, "devguard", "device_context", "({0})")
        yield from self._from_library(module, "torch", "", _TORCH_GUARD)

    def _is_in_reach(self, helper: Helper, module: Module) -> bool:
        users, home = {helper.path, *self._helpers[helper]}, self._package.modules[helper.path]
        if module.path in users:
            return True
        if _realm(home, self._package.top) != _realm(module, self._package.top):
            return False
        # If nothing imports it yet, its file must not be a script or need more libraries.
        is_module = self._package.parent != self._package.top and not helper.name.startswith("_")
        return len(users) > 1 or (is_module and self._libraries(home) <= self._libraries(module))

    def _libraries(self, module: Module) -> set[str]:
        entries = module.outline.all_imports()
        found = {
            e.module.partition(".")[0] for e in entries if not self._package.find(module, e.module)
        }
        return found - sys.stdlib_module_names - {"torch"}

    def _distance(self, helper: Helper, module: Module) -> tuple[bool, int, int, Helper]:
        users = self._helpers[helper]
        shared = len(os.path.commonpath([helper.path, module.path]))
        return not users[module.path], -shared, -users.total(), helper

    @cached_property
    def _helpers(self) -> dict[Helper, Counter[str]]:
        """The project's own guards, and how often each file puts a launch under them."""
        files, nodes = self._project.files, self._project.ways.nodes
        uses = [(path, each.effect) for path, summary in files.items() for each in summary.launches]
        uses += [(edge.path, edge.effect) for node in nodes.values() for edge in node.edges]
        uses += [(function.path, node.decorators) for function, node in nodes.items()]
        found: dict[Helper, Counter[str]] = defaultdict(Counter)
        for path, effect in uses:
            if effect.helper and effect.helper.path in self._package.modules:
                found[effect.helper][path] += 1
        return found

    def _configured(self, module: Module, dotted: str, argument: str | None) -> Iterator[Guard]:
        origin, _, name = dotted.rpartition(".")
        home = self._package.module_at(self._package.find(module, origin))
        if argument is None and home:
            argument = expected_by(*self._package.binder(home, name))
        if argument is None:
            argument = {"device": ".device", "device_index": ".device.index"}.get(name, "")
        if home:
            yield from self._from_project(module, Helper(home.path, name, argument))
        elif dotted.startswith("torch."):
            rest = f"{dotted.removeprefix('torch')}({{0}}{argument})"
            yield from self._from_library(module, "torch", "", rest)
        else:
            yield from self._from_library(module, origin, name, f"({{0}}{argument})")

    def _from_project(self, module: Module, helper: Helper) -> Iterator[Guard]:
        home, name = self._package.module_at(helper.path) or module, helper.name
        rest = f"({{0}}{helper.argument})"
        if module is home:
            yield Guard(name, rest, "")
        for entry in module.imports_named(name):
            same = self._package.binder(module, entry.alias) == self._package.binder(home, name)
            if same and is_bound_on_import(module, entry.unit):
                yield Guard(entry.alias, rest, "")
        if _is_free(module, name) and module not in self._loads(home, module):
            yield Guard(name, rest, f"from {self._spelled(home, module)} import {name}")

    def _from_library(self, module: Module, origin: str, name: str, rest: str) -> Iterator[Guard]:
        entries = [e for e in module.imports_named(name) if e.module == origin]
        for entry in entries:
            if is_bound_on_import(module, entry.unit):
                yield Guard(entry.alias, rest, "")
        line = f"from {origin} import {name}" if name else f"import {origin}"
        alias = name or origin
        binders = module.outline.binders.get((NO_CLASS, alias), [])
        if set(binders) <= {entry.unit for entry in entries}:
            yield Guard(alias, rest, line)

    def _spelled(self, home: Module, user: Module) -> str:
        """Relative where the file's own imports are and it is near, or where it must be."""
        dotted = self._package.dotted(home.path)
        origins = [each.module for each in user.outline.all_imports()]
        target = home.folder if home.is_init else home.path.removesuffix(".py")
        parts = [part for part in os.path.relpath(target, user.folder).split(os.sep) if part != "."]
        relative = "." * (parts.count("..") + 1) + ".".join(part for part in parts if part != "..")
        is_usual = any(origin.startswith(".") for origin in origins) and parts.count("..") < 2
        is_usual &= not any(origin.startswith(dotted.partition(".")[0] + ".") for origin in origins)
        return relative if is_usual or self._package.find(user, dotted) != home.path else dotted

    def _loads(self, home: Module, user: Module) -> set[Module]:
        """The files that `user` would set loading by importing `home`."""
        found: set[Module] = set()
        stack = [home]
        while stack:
            module = stack.pop()
            if module not in found:
                found.add(module)
                stack += self._imported_by(module)
                # The packages that `user` is in have started loading before it does.
                parent = os.path.dirname(module.folder) if module.is_init else module.folder
                init = self._package.modules.get(os.path.join(parent, "__init__.py"))
                stack += [init] if init and not user.path.startswith(parent + os.sep) else []
        return found

    def _imported_by(self, module: Module) -> set[Module]:
        if module not in self._loaded:
            package, places = self._package, list[str | None]()
            for entry in module.outline.all_imports():
                if is_bound_on_import(module, entry.unit, certainly=False):
                    place = package.find(module, entry.loads or entry.module)
                    places.append(
                        (place and entry.name and package.child(place, entry.name)) or place
                    )
            self._loaded[module] = {
                package.modules[p] for p in places if p and p in package.modules
            }
        return self._loaded[module]

    @cached_property
    def _depends_on_devguard(self) -> bool:
        path = project_file(self._package.top)
        needs = read_toml(path).get("project", {}).get("dependencies", []) if path else []
        users = [
            m
            for word in ("devguard", "device_context", "guarded", "_fp8_triton_device_context")
            for m in self._package.with_word("imported", word)
        ]
        return any(_OURS.match(str(each)) for each in needs) or any(
            entry.module == "devguard" and module.outline.units[entry.unit].kind == "import"
            for module in users
            if "test" not in module.path.removeprefix(self._package.parent)
            for entry in module.outline.all_imports()
        )


def is_bound_on_import(module: Module, unit: int, certainly: bool = True) -> bool:
    """Whether an import in this unit runs when the file is loaded."""
    outlined = module.outline.units[unit]
    if outlined.kind != "other" or outlined.owner != NO_CLASS:
        return outlined.kind == "import" and outlined.owner == NO_CLASS
    is_try = module.source.masked.startswith(("try", "import", "from"), outlined.start)
    return (is_try or not certainly) and not module.contains(unit, "TYPE_CHECKING")


def _is_free(module: Module, name: str) -> bool:
    masked = module.source.masked
    return all(masked[at - 1] == "." for at in find_word(masked, name))


def _realm(module: Module, top: str) -> str:
    """The vendored, test or example folder that the file is in. The rest must not depend on it."""
    found = _APART.match(module.path.removeprefix(top).replace(os.sep, "/"))
    return found[0] if found else ""
