"""What a file imports when it is loaded, and how it could import another."""

import os
from collections.abc import Iterator
from functools import cache

from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.package import Package
from devguard.linter.syntax.outline import NO_CLASS
from devguard.linter.syntax.terms import RAISED, Choice, Import, Op, bare, last_name, walk


@cache
def imports_of(module: Module, with_lazy: bool = True) -> list[tuple[str, Import, bool]]:
    """Each name with its import, and whether functions can count on that binding."""
    found = []
    for unit in module.mentions("import"):
        if not with_lazy and unit in module.mentions("lazy"):
            continue
        if module.units[unit].kind == "other" and module.units[unit].owner == NO_CLASS:
            scope = module.definitions(unit)[0].scope
            for name, bound in scope.bindings.items():
                final = bare(scope.final.get(name, bound[-1]))
                arms = final.arms if isinstance(final, Choice) else []
                tests = [test.term for path, _ in arms for test in path]
                if not any(last_name(each) == "TYPE_CHECKING" for each in walk(*tests)):
                    # What `try:` imports is missing only where no kernel can run.
                    is_sure = not arms or any(isinstance(t, Op) and t.name == RAISED for t in tests)
                    entries = [each for each in map(bare, bound) if isinstance(each, Import)]
                    found += [(name, each, is_sure) for each in entries]
    return found


class Importing:
    def __init__(self, package: Package) -> None:
        self._package = package
        self._imported = cache(self._imported_by)

    def spelled(self, home: Module, user: Module) -> str:
        """Relative where the file's own imports are and it is near, or where it must be."""
        dotted = self._package.dotted(home.path)
        origins = [entry.module for _, entry, _ in imports_of(user)]
        target = home.folder if home.is_init else home.path.removesuffix(".py")
        parts = [part for part in os.path.relpath(target, user.folder).split(os.sep) if part != "."]
        relative = "." * (parts.count("..") + 1) + ".".join(part for part in parts if part != "..")
        is_usual = any(origin.startswith(".") for origin in origins) and parts.count("..") < 2
        is_usual &= not any(origin.startswith(dotted.partition(".")[0] + ".") for origin in origins)
        return relative if is_usual or self._package.find(user, dotted) != home.path else dotted

    def makes_cycle(self, home: Module, user: Module) -> bool:
        """Whether `user` would set itself loading again by importing `home`."""
        return user in self._loaded(home, user.path, with_lazy=True)

    def defers_torch(self, module: Module) -> bool:
        """Whether it is written to load without torch, which the import of a guard would undo."""
        if not module.mentions("import").keys() & module.mentions("torch"):
            return False
        loaded = self._loaded(module, "", with_lazy=False)
        entries = (entry for each in loaded for _, entry, _ in imports_of(each, with_lazy=False))
        return not any(each.module.partition(".")[0] == "torch" for each in entries)

    def _loaded(self, home: Module, user: str, with_lazy: bool) -> Iterator[Module]:
        """What importing it loads. The packages round the path `user` are loading already."""
        found, stack = set[Module](), [home]
        while stack:
            if (module := stack.pop()) not in found:
                yield module
                found.add(module)
                stack += self._imported(module, with_lazy)
                parent = os.path.dirname(module.folder) if module.is_init else module.folder
                init = os.path.join(parent, "__init__.py")
                if init in self._package.records and not user.startswith(parent + os.sep):
                    stack.append(self._package.module(init))

    def _imported_by(self, module: Module, with_lazy: bool) -> list[Module]:
        package, places = self._package, list[str | None]()
        for _, entry, _ in imports_of(module, with_lazy):
            place = package.find(module, entry.loads or entry.module)
            places.append((place and entry.name and package.child(place, entry.name)) or place)
        return [package.module(each) for each in places if each and each in package.records]
