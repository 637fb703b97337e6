"""What a file imports when it is loaded, and how it could import another."""

import os
from functools import cache

from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.package import Package
from devguard.linter.syntax.outline import NO_CLASS
from devguard.linter.syntax.terms import RAISED, Choice, Import, Op, bare, last_name, walk


@cache
def imports_of(module: Module) -> list[tuple[str, Import, bool]]:
    """Each name with its import, and whether functions can count on that binding."""
    found = []
    for unit in module.mentions("import"):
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


def defers_torch(module: Module) -> bool:
    """Whether it is written to load without torch, which the import of a guard would undo."""
    units = module.mentions("import").keys() & module.mentions("torch")
    at_top = [unit for unit in units if module.units[unit].kind == "other"]
    if any(entry.module.partition(".")[0] == "torch" for _, entry, _ in imports_of(module)):
        return all(unit in module.mentions("lazy") for unit in at_top)
    scopes = (each.scope for unit in units - {*at_top} for each in module.definitions(unit))
    return any(isinstance(t, Import) and t.module == "torch" for each in scopes for t in each.users)


class Importing:
    def __init__(self, package: Package) -> None:
        self._package = package
        self._imported_by = cache(self._imported)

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
        found, stack = set[Module](), [home]
        while stack and user not in found:
            module = stack.pop()
            if module not in found:
                found.add(module)
                stack += self._imported_by(module)
                # The packages that `user` is in have started loading before it does.
                parent = os.path.dirname(module.folder) if module.is_init else module.folder
                init = os.path.join(parent, "__init__.py")
                if init in self._package.records and not user.path.startswith(parent + os.sep):
                    stack.append(self._package.module(init))
        return user in found

    def _imported(self, module: Module) -> set[Module]:
        package, places = self._package, list[str | None]()
        for _, entry, _ in imports_of(module):
            place = package.find(module, entry.loads or entry.module)
            places.append((place and entry.name and package.child(place, entry.name)) or place)
        return {package.module(each) for each in places if each and each in package.records}
