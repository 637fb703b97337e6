"""The files whose facts count together, and how imports and names lead from one to another."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

from devguard.analysis.module import Module
from devguard.analysis.syntax.outline import NO_CLASS, Import
from devguard.packs import Packs

# A module's file, or the folder of a namespace package.
Location = str


class Package:
    def __init__(
        self,
        top: str,
        roots: list[str],
        modules: dict[str, Module],
        packs: Packs,
        load: Callable[[str], Module],
    ) -> None:
        self.top = top
        self.parent = roots[0]  # the folder that it is imported from
        self.modules = modules
        self.neighbours: dict[str, Module] = {}  # imported from outside the package
        self.packs = packs
        self._roots = roots
        self._load = load
        self._found: dict[tuple[str, str], Location | None] = {}
        self._children: dict[tuple[str, str], Location | None] = {}

    def module_at(self, location: Location) -> Module | None:
        if location in self.modules or not location.endswith(".py"):
            return self.modules.get(location)
        if location not in self.neighbours:
            self.neighbours[location] = self._load(location)
        return self.neighbours[location]

    def dotted(self, location: Location) -> str:
        """The name by which a module of the package is imported."""
        root = next((r for r in self._roots if location.startswith(r + os.sep)), "")
        relative = location[len(root) + 1 :].removesuffix(".py").removesuffix(os.sep + "__init__")
        return relative.replace(os.sep, ".")

    def child(self, location: Location, name: str) -> Location | None:
        """The submodule of a package."""
        key = location, name
        if key not in self._children:
            path = os.path.join(location.removesuffix(os.sep + "__init__.py"), name)
            files = (os.path.join(path, "__init__.py"), path + ".py")
            found = next((f for f in files if f in self.modules), None)
            found = found or next(filter(os.path.isfile, files), None)
            self._children[key] = found or (path if os.path.isdir(path) else None)
        return self._children[key]

    def find(self, importer: Module, dotted: str) -> Location | None:
        """Where an import leads, or None for another library."""
        key = importer.folder, dotted
        if key not in self._found:
            self._found[key] = self._find(importer.folder, dotted)
        return self._found[key]

    def _find(self, folder: str, dotted: str) -> Location | None:
        parent, dot, name = dotted.rpartition(".")
        if not dotted.strip("."):
            for _ in dotted[1:]:
                folder = os.path.dirname(folder)
            return self.child(*os.path.split(folder))
        if dot:
            owner = self._find(folder, parent if parent.strip(".") else parent + dot)
            return owner and self.child(owner, name)
        if name != os.path.basename(self.top) and (
            name in self.packs.packages or name in sys.stdlib_module_names
        ):
            return None
        found = [self.child(root, name) for root in self._roots]
        # Vendored packages and script folders put a folder inside the package on the path.
        while folder.startswith(self.top):
            inner = self.child(folder, name)
            if inner != os.path.join(folder, name + ".py") or not self._is_regular(folder):
                found.append(inner)
            folder = os.path.dirname(folder)
        places = [each for each in found if each]
        return min(places, key=lambda each: not each.startswith(self.top), default=None)

    def _is_regular(self, folder: str) -> bool:
        return os.path.join(folder, "__init__.py") in self.modules

    @cached_property
    def _index(self) -> dict[str, list[Module]]:
        index = defaultdict(list)
        for module in self.modules.values():
            for word in module.record.words.split():
                index[word].append(module)
        return index

    def using(self, word: str) -> list[Module]:
        """The files that import this word or use it as an attribute."""
        return self._index.get(word, [])

    def imports_of(self, module: Module, name: str) -> Iterator[tuple[Module, Import]]:
        """The imports, in any file, that bind this module's `name`."""
        for user in self.using(name):
            for entry in user.imports_by_name.get(name, ()):
                if self.find(user, entry.module) == module.path:
                    yield user, entry
        if star_exports(module, name):
            for user, entry in self._star_imports.get(module.path, ()):
                yield user, entry._replace(alias=name, name=name)

    @cached_property
    def _star_imports(self) -> dict[Location | None, list[tuple[Module, Import]]]:
        found = defaultdict(list)
        for user in self.using("*"):
            for entry in user.outline.imports.get("*", ()):
                found[self.find(user, entry.module)].append((user, entry))
        return found

    def binder(self, module: Module, name: str) -> tuple[Module, str]:
        """The file that defines what `name` means in `module`, and its name there."""
        for _ in range(8):
            imports = module.outline.imports.get(name)
            if not imports or (NO_CLASS, name) not in module.outline.binders:
                break
            origin = self.module_at(self.find(module, imports[-1].module) or "")
            if origin is None:
                break
            module, name = origin, imports[-1].name
        return module, name


def star_exports(module: Module, name: str) -> bool:
    """Whether `from module import *` brings this name."""
    return name in module.outline.exports or not name.startswith("_")
