"""The files whose facts count together, and how imports and words lead from one to another."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from hashlib import sha256
from weakref import WeakValueDictionary

from devguard.linter.errors import DevguardError
from devguard.linter.frameworks import Frameworks
from devguard.linter.semantic.files import Record, fingerprint, read_bytes
from devguard.linter.semantic.memo import touch, touch_all, with_inputs
from devguard.linter.semantic.modules import Module

Location = str  # a module's file, or the folder of a namespace package
_INIT = os.sep + "__init__.py"


class Package:
    def __init__(
        self,
        top: str,
        roots: list[str],
        records: dict[str, Record],
        frameworks: Frameworks,
        unsaved: dict[str, bytes],
    ) -> None:
        self.top = top
        self.parent = roots[0]  # the folder that it is imported from
        self.records = records
        self.frameworks = frameworks
        self.outside: dict[str, bytes] = {}  # a fingerprint of each other path that was looked at
        self._roots = roots
        self._unsaved = unsaved
        self._modules: dict[str, Module] = {}
        self._let_go = WeakValueDictionary[str, Module]()  # one that is still in use stays the same
        self.bytes_held = 0
        self.indexes: dict[str, dict[str, list[str]]] = {}
        self._found: dict[tuple[str, str], tuple[Location | None, tuple[str, ...]]] = {}

    def module(self, path: str) -> Module:
        """One of the package's files, or one of a neighbour's that it imports."""
        touch(path)
        if path not in self._modules:
            new = Module(path, partial(self._read, path), self.frameworks)
            self._modules[path] = self._let_go.get(path, new)
        return self._modules[path]

    def let_go(self) -> None:
        """Files are read again when they are next needed."""
        self._let_go.update(self._modules)
        self._modules, self.bytes_held = {}, 0

    def _read(self, path: str) -> bytes:
        data = read_bytes(path, self._unsaved.get(path))
        self.bytes_held += len(data)
        if path in self.records and sha256(data).digest() != self.records[path].digest:
            raise DevguardError(f"{path}: it changed while it was being checked; run again")
        return data

    def module_at(self, location: Location | None) -> Module | None:
        is_file = location in self.records or (location or "").endswith(".py")
        return self.module(location) if location and is_file else None

    def dotted(self, location: Location) -> str:
        """The name by which a module of the package is imported."""
        root = next((r for r in self._roots if location.startswith(r + os.sep)), "")
        relative = location[len(root) + 1 :].removesuffix(_INIT).removesuffix(".py")
        return relative.replace(os.sep, ".")

    @cached_property
    def _folders(self) -> set[str]:
        found = {self.top}
        for folder in {path.rpartition(os.sep)[0] for path in self.records}:
            while folder not in found and folder.startswith(self.top):
                found.add(folder)
                folder = os.path.dirname(folder)
        return found

    def _exists(self, path: str) -> bool:
        if path in self.records or path in self._folders:
            return True
        if self.top + _INIT in self.records and path.startswith(self.top + os.sep):
            return False
        if path not in self.outside:
            self.outside[path] = fingerprint(path)
        return bool(self.outside[path])

    def child(self, location: Location, name: str) -> Location | None:
        """The submodule of a package."""
        path = location.removesuffix(_INIT) + os.sep + name
        touch(f"exists {name}")
        return next(filter(self._exists, (path + _INIT, path + ".py", path)), None)

    def find(self, importer: Module, dotted: str) -> Location | None:
        """Where an import leads, or None for another library."""
        root = dotted.partition(".")[0]
        is_known = root in self.frameworks.packages or root in sys.stdlib_module_names
        if is_known and root != os.path.basename(self.top):
            return None
        # Where it starts from makes no difference to the package's own name.
        is_own = root == os.path.basename(self.top) and self.parent != self.top
        key = self.top if is_own else importer.folder, dotted
        if key not in self._found:
            self._found[key] = with_inputs(lambda: self._find(*key))
        location, inputs = self._found[key]
        touch_all(inputs)
        return location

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
            if inner != os.path.join(folder, name + ".py") or folder + _INIT not in self.records:
                found.append(inner)
            folder = os.path.dirname(folder)
        places = [each for each in found if each]
        return min(places, key=lambda each: not each.startswith(self.top), default=None)

    def paths_with(self, kind: str, word: str) -> list[str]:
        """The files that have this word in that field of their `Record`."""
        touch(f"{kind} {word}")
        if kind not in self.indexes:
            index = self.indexes[kind] = defaultdict(list)
            for path, record in self.records.items():
                for each in getattr(record, kind).split():
                    index[each].append(path)
        return self.indexes[kind].get(word, [])

    def paths_naming(self, word: str) -> set[str]:
        return {*self.paths_with("imported", word), *self.paths_with("attributes", word)}

    def with_word(self, kind: str, word: str) -> Iterator[Module]:
        return map(self.module, self.paths_with(kind, word))
