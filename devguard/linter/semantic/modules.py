"""One source file and its scopes. Each unit is parsed when it is first needed."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property

from devguard.linter.errors import SourceError
from devguard.linter.findings import FunctionId, Span
from devguard.linter.frameworks import Frameworks
from devguard.linter.semantic.memo import touch
from devguard.linter.syntax import search, units
from devguard.linter.syntax.outline import NO_CLASS, Unit, outline
from devguard.linter.syntax.source import WORD, Source, decode
from devguard.linter.syntax.terms import Call, Const, Scope, Store, With, last_name


class Module:
    """Reach one through its `Package`, which notes that the file is an input."""

    def __init__(self, path: str, read: Callable[[], bytes], frameworks: Frameworks) -> None:
        self.path = path
        self.folder = os.path.dirname(path)
        self.is_init = os.path.basename(path) == "__init__.py"
        self.read = read
        self.errors: dict[int, SourceError] = {}  # by unit, with -1 for the whole file
        self._frameworks = frameworks
        self._definitions: dict[int, list[Definition]] = {}
        self._aliases: dict[str, frozenset[str]] = {}
        self._decorated: dict[int, frozenset[str]] = {}
        self._binders: dict[tuple[int, str], list[int]] = {}
        self._mentions: dict[str, dict[int, list[int]]] = {}

    @cached_property
    def source(self) -> Source:
        try:
            return Source(decode(self.read()))
        except SourceError as error:
            self.errors[-1] = error
            return Source("")

    @cached_property
    def units(self) -> list[Unit]:
        try:
            return outline(self.source)
        except SourceError as error:
            self.errors[-1] = error
            return []

    @cached_property
    def _starts(self) -> list[int]:
        return [unit.start for unit in self.units]

    def units_at(self, offsets: Iterable[int]) -> list[int]:
        found = {bisect_right(self._starts, at) - 1 for at in offsets if self.source.is_code(at)}
        return sorted(found - {-1})

    def mentions(self, word: str) -> dict[int, list[int]]:
        """The offsets of the word in each unit that holds it."""
        if word not in self._mentions:
            found = self._mentions[word] = {}
            for at in self._offsets(word) if self.units else ():
                found.setdefault(bisect_right(self._starts, at) - 1, []).append(at)
        return self._mentions[word]

    def _offsets(self, word: str) -> Iterable[int]:
        # Indexing every word costs about as much as two hundred searches.
        is_few = len(self._mentions) < 200
        return self.source.occurrences(word) if is_few else self._index.get(word, ())

    @cached_property
    def _index(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for word in WORD.finditer(self.source.text):
            if self.source.is_code(word.start()):
                found.setdefault(word[0], []).append(word.start())
        return found

    def aliases(self, word: str) -> frozenset[str]:
        """The other names that its text may give to the word."""
        if word not in self._aliases:
            self._aliases[word] = frozenset(search.aliases(self.source, word))
        return self._aliases[word]

    def with_aliases(self, words: Iterable[str]) -> set[str]:
        return {name for word in words for name in (word, *self.aliases(word))}

    def holds(self, unit: int, *pieces: str) -> bool:
        """Whether the unit has any of these pieces of text, in code or not."""
        start, end = self.units[unit].start, self.units[unit].end
        return any(self.source.text.find(piece, start, end) >= 0 for piece in pieces)

    def decorator_roles(self, unit: int) -> frozenset[str]:
        """What the packs say of the unit's decorators, as they are spelled."""
        if unit not in self._decorated:
            heads = units.decorators(self.source, self.units[unit])
            self._decorated[unit] = frozenset().union(*map(self._frameworks.roles, heads))
        return self._decorated[unit]

    def is_kernel(self, unit: int) -> bool:
        """Whether the text alone shows that the unit runs on the GPU. Else its tree still may."""
        return "device-code" in self.decorator_roles(unit)

    @cached_property
    def _named(self) -> dict[tuple[int, str], list[int]]:
        """Each `def` and `class` by its name, and each other statement by all its words."""
        found: dict[tuple[int, str], list[int]] = {}
        for index, unit in enumerate(self.units):
            words = [unit.name] if unit.name else WORD.findall(self._mask(index))
            for word in {*words, *"*" * (not unit.name and self._has_star(index))}:
                found.setdefault((unit.owner, word), []).append(index)
        return found

    def _mask(self, unit: int) -> str:
        return self.source.masked[self.units[unit].start : self.units[unit].end]

    def _has_star(self, unit: int) -> bool:
        mask = self._mask(unit)
        return "*" in mask and "import*" in "".join(mask.split())

    def candidates(self, name: str, owner: int = NO_CLASS) -> list[int]:
        """The units that may bind the name, in the module or in a class."""
        if (owner, name) not in self._binders:
            found = self._named.get((owner, name), ())
            self._binders[owner, name] = [unit for unit in found if self._may_bind(unit, name)]
        return self._binders[owner, name]

    def _may_bind(self, index: int, name: str) -> bool:
        unit = self.units[index]
        if unit.name or name == "*":
            return True
        offsets = self.source.occurrences(name, unit.start, unit.end)
        return any(search.may_bind(self.source, at) for at in offsets)

    def definitions(self, unit: int) -> list[Definition]:
        """One for each scope of the unit, its own first."""
        touch(self.path)
        if unit not in self._definitions:
            try:
                is_device_code = self._frameworks.is_device_code
                scopes = units.read_unit(self.source, self.units[unit], is_device_code)
            except SourceError as error:
                self.errors[unit], scopes = error, [Scope("top", "", None, 0)]
            self._definitions[unit] = [Definition(self, unit, scope) for scope in scopes]
        return self._definitions[unit]

    @cached_property
    def exports(self) -> frozenset[str] | None:
        """The strings in the statements that build `__all__`."""
        tops = [self.definitions(u)[0] for u in self._named.get((NO_CLASS, "__all__"), ())]
        terms = [term for top in tops for term in top.scope.users if isinstance(term, Const)]
        return frozenset(t.value for t in terms if isinstance(t.value, str)) if tops else None


class Definition:
    """A scope in its place: a function, a class, or the top level of a unit."""

    def __init__(self, module: Module, unit: int, scope: Scope) -> None:
        self.module, self.unit, self.scope = module, unit, scope
        self.top_frame: object = None  # see `values.open_frame`

    def sibling(self, scope: Scope) -> Definition:
        return self.module.definitions(self.unit)[scope.number]

    @cached_property
    def parent(self) -> Definition | None:
        return self.sibling(self.scope.parent) if self.scope.parent else None

    @property
    def is_class_body(self) -> bool:
        is_member = self.scope.kind == "top" and self.module.units[self.unit].owner != NO_CLASS
        return is_member or self.scope.kind == "class"

    @property
    def is_module(self) -> bool:
        return self.scope.kind == "top" and not self.is_class_body

    @cached_property
    def body_of(self) -> Definition | None:
        """The class whose body this is, or is a part of."""
        if self.scope.kind == "class" or not self.is_class_body:
            return self if self.is_class_body else None
        last = self.module.definitions(self.module.units[self.unit].owner)[-1]
        return last if last.scope.kind == "class" else None

    @property
    def owner(self) -> Definition | None:
        """The class of a method."""
        return self.parent.body_of if self.parent and self.scope.kind == "def" else None

    def is_decorated(self, *names: str) -> bool:
        return any(last_name(call.func) in names for call in self.scope.decorators)

    @cached_property
    def id(self) -> FunctionId:
        names, each = list[str](), self
        while each.parent:
            names.insert(0, each.scope.name)
            each = each.parent
        if each.is_class_body:
            names.insert(0, self.module.units[self.module.units[self.unit].owner].name)
        name = ".".join(names) or "<module>"
        return FunctionId(self.module.path, self.unit, self.scope.number, name)

    def span(self, site: Call | Store | With) -> Span:
        source, base = self.module.source, self.module.units[self.unit].start
        if isinstance(site, Call) and site.is_decorator:
            return source.span(base + site.start, base + site.end)
        return source.span(source.operand_at(base + site.start), base + site.end)

    @property
    def header_span(self) -> Span:
        """`def name`."""
        source = self.module.source
        start = source.operand_at(self.module.units[self.unit].start + self.scope.start)
        return source.span(start, source.masked.index("(", start))

    def row(self, offset: int) -> int:
        source = self.module.source
        return source.row(source.operand_at(self.module.units[self.unit].start + offset))
