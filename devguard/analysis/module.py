"""One source file. What it tells is worked out on demand, and parsed only a unit at a time."""

import os
from collections.abc import Callable
from functools import cached_property, wraps
from hashlib import sha256
from io import BytesIO
from tokenize import detect_encoding
from typing import Any, TypeVar, cast

from devguard.analysis.syntax import limits
from devguard.analysis.syntax.outline import Import, Outline, outline
from devguard.analysis.syntax.seeds import Seeder, Seeds, seeds
from devguard.analysis.syntax.sketch import (
    Chain,
    Mention,
    Sketch,
    decorators,
    handed_on,
    mentions,
    sketch,
)
from devguard.analysis.syntax.source import Source
from devguard.analysis.tracking import bit, touch
from devguard.cache import Record, stamp
from devguard.errors import DevguardError, SourceError

Method = TypeVar("Method", bound=Callable[..., Any])


def remembered(method: Method) -> Method:
    """For methods whose answer depends on this file alone."""

    @wraps(method)
    def recall(module: "Module", *args: Any) -> Any:
        touch(module.bit)
        key = method, args
        if key not in module.memo:
            module.memo[key] = method(module, *args)
        return module.memo[key]

    return cast(Method, recall)


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limits.MAX_FILE_BYTES:
                raise SourceError(f"the file is larger than {limits.MAX_FILE_BYTES:,} bytes")
            return file.readall()
    except OSError as error:
        raise SourceError(f"cannot read: {error.strerror}") from None


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def encoding_of(data: bytes) -> str:
    return detect_encoding(BytesIO(_with_lf(data)).readline)[0]


def decode(data: bytes) -> str:
    if b"\0" in data:
        raise SourceError("cannot decode: it has null bytes, as UTF-16 does; save it as UTF-8")
    try:
        return _with_lf(data).decode(encoding_of(data))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise SourceError(f"cannot decode: {error}") from None


class Module:
    def __init__(self, path: str, seeder: Seeder, record: Record, unsaved: bytes | None = None):
        self.path = path
        self.folder = path.rpartition(os.sep)[0]
        self.record = record
        self.seeder = seeder
        self.memo: dict[Any, Any] = {}
        self._unsaved = unsaved

    @classmethod
    def scan(cls, path: str, seeder: Seeder, old: Record | None, unsaved: bytes | None) -> "Module":
        """Reads the file, and searches its text."""
        module = cls(path, seeder, Record(stamp(path) if unsaved is None else None), unsaved)
        try:
            data = read_bytes(path) if unsaved is None else unsaved
            module.record = Record(module.record.stamp, sha256(data).digest(), len(data))
            if old and old.digest == module.record.digest:
                module.record = old._replace(stamp=module.record.stamp)
            else:
                module._search(data)
        except SourceError as error:
            module.record = module.record._replace(error=(error.cause, error.row))
        return module

    def _search(self, data: bytes) -> None:
        try:
            words, hits = self.seeder.search(decode(data))
        except SourceError:
            _, hits = self.seeder.search(_with_lf(data.replace(b"\0", b"")).decode("latin-1"))
            if hits.may_launch:
                raise
            return
        self.record = self.record._replace(words=words, hits=hits if any(hits) else None)

    @property
    def seeds(self) -> Seeds:
        return self._seeds() if self.record.hits and self.outline.units else Seeds()

    @remembered
    def _seeds(self) -> Seeds:
        assert self.record.hits is not None
        return seeds(self.record.hits, self.source, self.outline, self.is_kernel)

    @cached_property
    def bit(self) -> int:
        return bit(self.path)

    @property
    def is_init(self) -> bool:
        return self.path.endswith(os.sep + "__init__.py")

    def read(self) -> bytes:
        """The bytes that were scanned."""
        data = read_bytes(self.path) if self._unsaved is None else self._unsaved
        if sha256(data).digest() != self.record.digest:
            raise DevguardError(f"{self.path}: it changed while it was being checked; run again")
        return data

    @cached_property
    def source(self) -> Source:
        return Source(decode(self.read()))

    @property
    def outline(self) -> Outline:
        touch(self.bit)
        return self._outline

    @cached_property
    def _outline(self) -> Outline:
        try:
            return outline(self.source)
        except SourceError as error:
            return Outline(error=(error.cause, error.row))

    @remembered
    def imports_named(self, name: str) -> list[Import]:
        """The imports that take this name from some module, under any alias."""
        return [entry for entry in self.outline.all_imports() if entry.name == name]

    @remembered
    def sketch(self, index: int) -> Sketch:
        return sketch(self.source, self.outline.units[index], self.seeder.state_words)

    @remembered
    def decorators(self, index: int) -> tuple[Chain, ...]:
        return decorators(self.source, self.outline.units[index])

    @remembered
    def handed_on(self, index: int) -> tuple[Chain, ...]:
        return handed_on(self.source, self.outline.units[index])

    @remembered
    def mentions(self, name: str) -> list[Mention]:
        return mentions(self.source, self.outline, name) if self.outline.units else []

    def units_mentioning(self, name: str) -> list[int]:
        return list(dict.fromkeys(mention.unit for mention in self.mentions(name)))

    @remembered
    def contains(self, index: int, *words: str) -> bool:
        """Whether the unit, or with -1 the file, holds any of these pieces of text."""
        unit = self.outline.units[index]
        start, end = (unit.start, unit.end) if index >= 0 else (0, None)
        return any(self.source.text.find(word, start, end) >= 0 for word in words)

    def is_kernel(self, index: int) -> bool:
        """Whether the unit is device code, such as the body of a Triton kernel."""
        unit = self.outline.units[index]
        if unit.start == unit.header:
            return False
        if any(d.parts[-1] in self.seeder.device_code for d in self.decorators(index)):
            return True
        return "jit" in self.source.masked[unit.start : unit.header] and self.contains(
            index, "T.Kernel("
        )
