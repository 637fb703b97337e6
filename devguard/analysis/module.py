"""One source file. All that it tells is worked out on demand, and remembered for the next run."""

import os
from collections.abc import Callable
from functools import cached_property, wraps
from hashlib import sha256
from importlib.util import decode_source
from typing import Any, TypeVar, cast

from devguard.analysis.syntax import limits
from devguard.analysis.syntax.facts import Scope
from devguard.analysis.syntax.offsets import Marked
from devguard.analysis.syntax.outline import NO_CLASS, Import, Outline, outline
from devguard.analysis.syntax.references import Reference, references
from devguard.analysis.syntax.seeds import Seeder, Seeds, index_words
from devguard.analysis.syntax.sketch import Chain, Mention, Sketch, handed_on, mentions, sketch
from devguard.analysis.syntax.source import Source, Span
from devguard.analysis.syntax.validity import blank_kernels, check_syntax
from devguard.cache import Record, dump_facts, load_facts, stamp
from devguard.errors import SourceError

Method = TypeVar("Method", bound=Callable[..., Any])


def remembered(method: Method) -> Method:
    """For methods whose answer depends on the file's text alone."""

    @wraps(method)
    def recall(module: "Module", *args: Any) -> Any:
        key = (method.__name__, *args)
        if key not in module.memo:
            module.memo[key] = method(module, *args)
            module.changed = True
        return module.memo[key]

    return cast(Method, recall)


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limits.MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SourceError(f"cannot read: {error.strerror}") from None
    if len(data) > limits.MAX_FILE_BYTES:
        raise SourceError(f"the file is larger than {limits.MAX_FILE_BYTES:,} bytes")
    return data


def decode(data: bytes) -> str:
    if b"\0" in data:
        raise SourceError("cannot decode: it has null bytes, as UTF-16 does; save it as UTF-8")
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise SourceError(f"cannot decode: {error}") from None


class Module:
    def __init__(
        self, path: str, seeder: Seeder, record: Record, data: bytes | None = None
    ) -> None:
        self.path = path
        self.folder = path.rpartition(os.sep)[0]
        self.record = record
        self.changed = False
        self.definitions: dict[tuple[int, int], Any] = {}  # belongs to `values.Definition`
        self._seeder = seeder
        self._data = data

    @classmethod
    def scan(cls, path: str, seeder: Seeder, old: Record | None, data: bytes | None) -> "Module":
        """Reads the file, and every unit of it that could hold a finding."""
        module = cls(path, seeder, Record(stamp(path) if data is None else None), data)
        try:
            module._data = data = read_bytes(path) if data is None else data
            module.record = module.record._replace(digest=sha256(data).digest())
            if old and old.digest == module.record.digest:
                module.record = old._replace(stamp=module.record.stamp)
            else:
                module._read_seeds(data)
        except SourceError as error:
            module._fail(error)
        return module

    def _read_seeds(self, data: bytes) -> None:
        try:
            text = self._text
        except SourceError:
            if self._seeder.may_launch(data.replace(b"\0", b"").decode("latin-1")):
                raise
            return
        self.record = self.record._replace(words=index_words(text))
        if not self._seeder.may_matter(text):
            return
        try:
            self.memo[("_outline",)] = outline(self.source)
        except SourceError:
            if self._seeder.may_launch(text):
                raise
            return
        self.changed = True
        seeds = self._seeder.seeds(self.source, self.outline, self.is_kernel)
        self.record = self.record._replace(seeds=seeds if seeds != Seeds() else None)
        if seeds.launches or seeds.carriers:
            check_syntax(self.source, self.outline)
        for index in seeds.units:
            if not self.is_kernel(index):
                self.scopes(index)

    def _fail(self, error: SourceError) -> None:
        self.record = self.record._replace(error=self.record.error or (error.cause, error.row))
        self.changed = True

    def save(self) -> Record:
        if self.changed:
            self.record = self.record._replace(facts=dump_facts(self.memo))
            self.changed = False
        return self.record

    @property
    def is_init(self) -> bool:
        return self.path.endswith(os.sep + "__init__.py")

    @cached_property
    def memo(self) -> dict[tuple[Any, ...], Any]:
        return load_facts(self.record.facts) if self.record.facts else {}

    @cached_property
    def data(self) -> bytes:
        data = read_bytes(self.path) if self._data is None else self._data
        if sha256(data).digest() != self.record.digest:
            raise SourceError("it changed while it was being checked")
        return data

    @cached_property
    def _text(self) -> str:
        return decode(self.data if self._data is None else self._data)

    @cached_property
    def source(self) -> Source:
        return Source(self._text)

    @cached_property
    def outline(self) -> Outline:
        return self._outline()

    @cached_property
    def imports_by_name(self) -> dict[str, list[Import]]:
        found: dict[str, list[Import]] = {}
        for entries in self.outline.imports.values():
            for entry in entries:
                found.setdefault(entry.name, []).append(entry)
        return found

    @remembered
    def _outline(self) -> Outline:
        try:
            return outline(self.source)
        except SourceError:
            return Outline()  # `scan` has reported it, if it may hold a launch

    @remembered
    def scopes(self, index: int) -> list[Scope]:
        from devguard.analysis.syntax.statements import read_unit

        unit = self.outline.units[index]
        try:
            text, masked = blank_kernels(self.source, unit, self._seeder.device_code)
            limits.check_unit(masked)
            return read_unit(Marked(text, masked, unit.start), unit.owner != NO_CLASS)
        except SourceError as error:
            self._fail(
                SourceError(error.cause, self.source.row(unit.start) + max(error.row - 2, 0))
            )
            return [Scope("top"), Scope("def", unit.name)]

    @remembered
    def sketch(self, index: int) -> Sketch:
        return sketch(self.source, self.outline.units[index], self._seeder.state_words)

    @remembered
    def handed_on(self, index: int) -> tuple[Chain, ...]:
        return handed_on(self.source, self.outline.units[index])

    @remembered
    def mentions(self, name: str) -> list[Mention]:
        return mentions(self.source, self.outline, name) if self.outline.units else []

    @remembered
    def references(self, index: int, word: str) -> list[Reference]:
        return references(self.scopes(index), word, self._seeder.wrappers)

    @remembered
    def contains(self, index: int, *words: str) -> bool:
        """Whether the unit, or with -1 the file, holds any of these pieces of text."""
        unit = self.outline.units[index]
        start, end = (unit.start, unit.end) if index >= 0 else (0, None)
        return any(self._text.find(word, start, end) >= 0 for word in words)

    def is_kernel(self, index: int) -> bool:
        """Whether the unit is device code, such as the body of a Triton kernel."""
        unit = self.outline.units[index]
        if unit.start == unit.header:
            return False
        return any(d.parts[-1] in self._seeder.device_code for d in self.sketch(index).decorators)

    @remembered
    def call_span(self, paren: int) -> Span:
        return self.source.span(self.source.call_start(paren), self.source.closing(paren))

    @remembered
    def statement_span(self, equals: int) -> Span:
        return self.source.span(self.source.statement_start(equals), equals + 1)

    @remembered
    def decorator_span(self, paren: int, name: str) -> Span:
        """The decorator of that name above the `def` whose parameters open at `paren`."""
        masked = self.source.masked
        word = masked.rfind(name, 0, masked.rfind("def", 0, masked.rfind(" ", 0, paren)))
        return self.source.span(masked.rfind("@", 0, word), word + len(name))

    @remembered
    def comments(self, word: str) -> list[tuple[Span, str]]:
        found = [(start, text) for start, text in self.source.comments() if word in text]
        return [(self.source.span(start, start + len(text)), text) for start, text in found]
