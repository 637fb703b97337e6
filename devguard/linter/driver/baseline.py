"""The findings that a project has accepted. Entries hold no line numbers, so edits keep them."""

import json
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from devguard.linter.driver.config import relative
from devguard.linter.errors import DevguardError, SourceError
from devguard.linter.findings import Finding
lazy from devguard.linter.fix.write import replace_file
lazy from devguard.linter.semantic.modules import Module
lazy from devguard.linter.syntax.source import WORD

VERSION = 1
DEFAULT_NAME = "devguard-baseline.json"


class Entry(NamedTuple):
    path: str  # relative to the baseline's folder
    function: str
    rule: str
    kernel: str
    shape: str = ""  # a checksum of the reported code, without the names above


class Match(NamedTuple):
    known: list[Finding]
    new: list[Finding]
    left: Counter[Entry]  # the entries that no finding took


# What an entry and a finding may have in common, best first, and whether the entry has a shape.
_LIKENESSES = (
    (attrgetter("rule", "path", "function", "kernel", "shape"), (True,)),
    (attrgetter("rule", "path", "function", "kernel"), (True, False)),  # edited
    (attrgetter("rule", "function", "kernel"), (True, False)),  # moved
    (attrgetter("rule", "path", "shape"), (True,)),  # renamed
    (attrgetter("rule", "shape"), (True,)),  # moved and renamed
    (attrgetter("rule", "path", "kernel"), (False,)),
    (attrgetter("rule", "path", "function"), (False,)),
)


class Baseline:
    def __init__(self, file: str, must_exist: bool, module: Callable[[str], Module]) -> None:
        self.file = os.path.abspath(file)
        self._folder = os.path.dirname(self.file)
        self._module = module
        self._entries = self._read() if must_exist or os.path.exists(file) else Counter[Entry]()

    def _read(self) -> Counter[Entry]:
        entries = Counter[Entry]()
        try:
            with open(self.file, "rb") as file:
                data = json.loads(file.read())
            if (version := _field(data, "version", int)) > VERSION:
                raise DevguardError(
                    f"{self.file}: baseline version {version} needs a newer devguard"
                )
            if version < VERSION:
                raise ValueError(f"there is no version {version}")
            for each in _field(data, "entries", list):
                names = [_field(each, name, str) for name in Entry._fields[:4]]
                entry = Entry._make([*names, _field({"shape": ""} | each, "shape", str)])
                entries[entry] += _field(each, "count", int)
        except OSError as error:
            raise DevguardError(
                f"{self.file}: cannot read the baseline: {error.strerror}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise DevguardError(f"{self.file}: not a devguard baseline: {error}") from None
        return +entries

    def _key(self, finding: Finding) -> Entry:
        path = relative(finding.path, self._folder)
        return Entry(path, finding.function.name, finding.code, finding.subject)

    def _path(self, entry: Entry) -> str:
        return os.path.normpath(os.path.join(self._folder, entry.path))

    def _shaped(self, findings: Iterable[Finding]) -> Iterable[Entry]:
        """Only words count, so a formatter changes no shape."""
        lines = cache(lambda path: self._module(path).source.masked.split("\n"))
        for each in findings:
            code = " ".join(lines(each.path)[each.span.row - 1 : each.span.end_row])
            names = WORD.findall(f"{each.subject} {each.function.name}")
            words = [
                word for word in WORD.findall(code[each.span.column - 1 :]) if word not in names
            ]
            yield self._key(each)._replace(shape=f"{zlib.crc32(' '.join(words).encode()):08x}")

    def match(self, findings: list[Finding]) -> Match:
        keys, counts = [self._key(each) for each in findings], Counter[Entry]()
        for entry, count in self._entries.items():
            counts[entry._replace(shape="")] += count
        # Most often a key has as many findings as entries, and no file need be read.
        same = {key for key, count in Counter(keys).items() if count == counts[key]}
        left = Counter({e: n for e, n in self._entries.items() if Entry(*e[:4]) not in same})
        unsure = [number for number, key in enumerate(keys) if key not in same]
        shaped = self._shaped(findings[number] for number in unsure)
        now = dict(zip(unsure, shaped, strict=True)) if left else {}
        for likeness, shapes in _LIKENESSES if now else ():
            alike = defaultdict[object, list[Entry]](list)
            for entry in left:
                alike[likeness(entry)] += [entry] * (bool(entry.shape) in shapes)
            for number, found in list(now.items()):
                old = (e for e in alike[likeness(found)] if left[e] and self._became(e, found))
                if taken := next(old, None):
                    left[taken] -= 1
                    del now[number]
        new = {*now} if left else {*unsure}
        known = [each for number, each in enumerate(findings) if number not in new]
        return Match(known, [findings[number] for number in sorted(new)], +left)

    def _became(self, old: Entry, new: Entry) -> bool:
        """Whether the old names are gone. If they are not, the finding is a second one."""
        before, after = (self._module(self._path(each)) for each in (old, new))
        if old[:2] != new[:2] and _defines(before, old.function):
            return False
        words = WORD.findall(old.kernel)
        is_named = any(all(map(each.mentions, words)) for each in (before, after))
        return old.kernel == new.kernel or not is_named

    def stale(self, match: Match, was_checked: Callable[[str, str], bool]) -> list[Entry]:
        return sorted(each for each in match.left if was_checked(self._path(each), each.rule))

    def write(self, match: Match, stale: list[Entry], accepts_new: bool) -> bool:
        """Drops the stale entries, and brings the others up to date. True if the file changed."""
        findings = match.known + match.new * accepts_new
        has_shapes = accepts_new or any(each.shape for each in self._entries)
        entries = Counter(self._shaped(findings) if has_shapes else map(self._key, findings))
        entries.update({each: match.left[each] for each in match.left.keys() - stale})
        if entries == self._entries and os.path.exists(self.file):
            return False
        rows = (each._asdict() | {"count": entries[each]} for each in sorted(entries))
        lines = [json.dumps({k: v for k, v in row.items() if v or k != "shape"}) for row in rows]
        body = ",\n".join(f"    {line}" for line in lines)
        text = f'{{\n  "version": {VERSION},\n  "entries": [\n{body}\n  ]\n}}\n'
        try:
            replace_file(self.file, text.encode())
        except SourceError as error:
            raise DevguardError(f"{self.file}: {error.cause}") from None
        return True


def _field(table: object, name: str, kind: type) -> Any:
    value: Any = table.get(name) if isinstance(table, dict) else None
    is_bad = (isinstance(value, int) and value < 0) or (isinstance(value, str) and "\0" in value)
    if is_bad or type(value) is not kind:
        wanted = {int: "a whole number", str: "a string", list: "a list"}[kind]
        raise ValueError(f"`{name}` must be {wanted}")
    if isinstance(value, str):
        os.fsencode(value)  # no file can be named with half a surrogate pair
    return value


def _defines(module: Module, function: str) -> bool:
    """A file that cannot be read may, and every file has a top level."""
    if not os.path.exists(module.path):
        return False
    units = module.mentions(function.rpartition(".")[2])
    names = {each.id.name for unit in units for each in module.definitions(unit)}
    return bool(module.errors) or function in {"", "<module>", *names}
