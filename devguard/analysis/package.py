"""The files whose facts count together, and how imports and names lead from one to another."""

import os
import sys
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256

from devguard.analysis.module import Module, read_bytes
from devguard.analysis.syntax.outline import NO_CLASS, Import
from devguard.analysis.syntax.seeds import Seeder, Words
from devguard.analysis.tracking import bit, touch, tracked
from devguard.cache import Knowledge, Record
from devguard.errors import SourceError
from devguard.packs import Packs

# A module's file, or the folder of a namespace package.
Location = str
_INIT = os.sep + "__init__.py"
_EVERYTHING = -1  # a mask of inputs


class Package:
    def __init__(
        self, top: str, roots: list[str], modules: dict[str, Module], packs: Packs
    ) -> None:
        self.top = top
        self.parent = roots[0]  # the folder that it is imported from
        self.modules = modules
        self.packs = packs
        self.outside: dict[str, bytes] = {}  # a fingerprint of each other path that was looked at
        self._roots = roots
        self._neighbours: dict[str, Module] = {}
        self._indexes: dict[str, dict[str, list[Module]]] = {}

    def changes_since(self, old: Knowledge) -> int:
        """The mask of the inputs that are not as they were."""
        if any(_fingerprint(path) != before for path, before in old.outside.items()):
            return _EVERYTHING
        self.outside, mask, blank = dict(old.outside), 0, Record(None)
        for path in self.modules.keys() | old.records.keys():
            before = old.records.get(path, blank)
            now = self.modules[path].record if path in self.modules else blank
            if before is now or (before.digest == now.digest and blank not in (before, now)):
                continue
            if blank in (before, now) and not self._has_company(path, old):
                return _EVERYTHING  # a package came or went
            if _setters(before) != _setters(now):
                return _EVERYTHING
            mask |= bit(path)
            for kind, then, words in zip(Words._fields, before.words, now.words, strict=True):
                for word in {*then.split()} ^ {*words.split()}:
                    mask |= bit(f"{kind} {word}")
        return mask

    def _has_company(self, path: str, old: Knowledge) -> bool:
        init = os.path.dirname(path) + _INIT
        return path != init and init in self.modules and init in old.records

    @cached_property
    def setters(self) -> frozenset[str]:
        """The names of the project's functions that may call `set_device` for their caller."""
        return frozenset(name for m in self.modules.values() for name in _setters(m.record))

    def module_at(self, location: Location | None) -> Module | None:
        is_file = location in self.modules or (location or "").endswith(".py")
        return self.file(location) if location and is_file else None

    def file(self, path: str) -> Module:
        """One of the package's files, or one of a neighbour's that it imports."""
        if path in self.modules:
            return self.modules[path]
        if path not in self._neighbours:
            seeder: Seeder = next(iter(self.modules.values())).seeder
            self._neighbours[path] = Module.scan(path, seeder, None, None)
        return self._neighbours[path]

    def dotted(self, location: Location) -> str:
        """The name by which a module of the package is imported."""
        root = next((r for r in self._roots if location.startswith(r + os.sep)), "")
        relative = location[len(root) + 1 :].removesuffix(_INIT).removesuffix(".py")
        return relative.replace(os.sep, ".")

    @cached_property
    def _folders(self) -> set[str]:
        found = {self.top}
        for folder in {module.folder for module in self.modules.values()}:
            while folder not in found and folder.startswith(self.top):
                found.add(folder)
                folder = os.path.dirname(folder)
        return found

    def _exists(self, path: str) -> bool:
        if path in self.modules or path in self._folders:
            return True
        if self.top + _INIT in self.modules and path.startswith(self.top + os.sep):
            return False
        if path not in self.outside:
            self.outside[path] = _fingerprint(path)
        return bool(self.outside[path])

    @tracked(None)
    def child(self, location: Location, name: str) -> Location | None:
        """The submodule of a package."""
        path = os.path.join(location.removesuffix(_INIT), name)
        touch(bit(path + ".py"))
        return next(filter(self._exists, (path + _INIT, path + ".py", path)), None)

    def find(self, importer: Module, dotted: str) -> Location | None:
        """Where an import leads, or None for another library."""
        root = dotted.partition(".")[0]
        is_known = root in self.packs.packages or root in sys.stdlib_module_names
        if is_known and root != os.path.basename(self.top):
            return None
        # Where it starts from makes no difference to the package's own name.
        is_own = root == os.path.basename(self.top) and self.parent != self.top
        return self._find(self.top if is_own else importer.folder, dotted)

    @tracked(None)
    def _find(self, folder: str, dotted: str) -> Location | None:
        parent, dot, name = dotted.rpartition(".")
        if not dotted.strip("."):
            for _ in dotted[1:]:
                folder = os.path.dirname(folder)
            return self.child(*os.path.split(folder))
        if dot:
            owner = self._find(folder, parent if parent.strip(".") else parent + dot)
            return owner and self.child(owner, name)
        found = [self.child(root, name) for root in self._roots]
        # Vendored packages and script folders put a folder inside the package on the path.
        while folder in self._folders:
            inner = self.child(folder, name)
            if inner != os.path.join(folder, name + ".py") or folder + _INIT not in self.modules:
                found.append(inner)
            folder = os.path.dirname(folder)
        places = [each for each in found if each]
        return min(places, key=lambda each: not each.startswith(self.top), default=None)

    def with_word(self, kind: str, word: str) -> list[Module]:
        """The files that have this word in that field of their `Words`."""
        touch(bit(f"{kind} {word}"))
        if kind not in self._indexes:
            index = self._indexes[kind] = defaultdict(list)
            for module in self.modules.values():
                for each in getattr(module.record.words, kind).split():
                    index[each].append(module)
        return self._indexes[kind].get(word, [])

    def imports_of(
        self, module: Module, name: str, among: Container[Module] | None = None
    ) -> Iterator[tuple[Module, Import]]:
        """The imports that bind this module's `name`, in any file or in these and exporters."""
        if among is None:
            yield from self._imports_named(name).get(module.path, ())
        else:
            for user in self.with_word("imported", name):
                if user in among or user.is_init or user in self._with_all():
                    for entry in user.imports_named(name):
                        if self.binder(user, entry.alias) == self.binder(module, name):
                            yield user, entry
        for user, entry in self._imports_named("*").get(module.path, ()):
            if star_exports(module, name):
                yield user, entry._replace(alias=name, name=name)

    @tracked(set())
    def _with_all(self) -> set[Module]:
        return set(self.with_word("imported", "__all__"))

    @tracked({})
    def _imports_named(self, name: str) -> dict[Location | None, list[tuple[Module, Import]]]:
        """By where they lead."""
        found = defaultdict(list)
        for user in self.with_word("imported", name):
            for entry in user.imports_named(name):
                found[self.find(user, entry.module)].append((user, entry))
        return found

    def binder(self, module: Module, name: str) -> tuple[Module, str]:
        """The file that defines what `name` means in `module`, and its name there."""
        for _ in range(8):
            outline = module.outline
            imports, binders = outline.imports.get(name), outline.binders.get((NO_CLASS, name), ())
            if not imports or not imports[-1].name or any(outline.units[u].name for u in binders):
                break
            origin = self.module_at(self.find(module, imports[-1].module))
            if origin is None:
                break
            module, name = origin, imports[-1].name
        return module, name


def star_exports(module: Module, name: str) -> bool:
    """Whether `from module import *` brings this name."""
    return name in module.outline.exports or not name.startswith("_")


def _setters(record: Record) -> list[str]:
    return record.hits.setters if record.hits else []


def _fingerprint(path: str) -> bytes:
    """Empty for what cannot be imported."""
    if not path.endswith(".py"):
        return b"folder" if os.path.isdir(path) else b""
    with suppress(SourceError):
        return sha256(read_bytes(path)).digest()
    return b""
