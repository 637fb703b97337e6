"""Says which units of a file could hold a finding, and indexes the words that lead to it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from devguard.analysis.syntax import hits as searches
from devguard.analysis.syntax.outline import WORD, Outline
from devguard.analysis.syntax.source import Source, find_word
from devguard.packs import Packs

SUPPRESSION = "devguard:"

_ATTRIBUTE = re.compile(r"\.(\w+)")
_IMPORTED = re.compile(r"import[ \t(](?:(?<=\()|[ \t]*\()(?:[^)#]|#.*\n)*|import[ \t](?:.*\\\n)*.*")
_BASES = re.compile(r"class \w+(?:\[.*\])?\(([^)]*)")
_ALIAS = re.compile(r"(\w+) as (\w+)")
_DEFINED = re.compile(r"def (\w+)")

_RANK = re.compile(r"\w+\([\w.]*rank\)")


class Words(NamedTuple):
    """The names by which a file could refer to another file's code, each joined by spaces."""

    imported: str = ""  # with "*" for a star import, and "__all__" if it has one
    attributes: str = ""
    defined: str = ""
    bases: str = ""  # what its classes inherit from


class Hits(NamedTuple):
    """What the text searches found. The offsets may be in strings or comments."""

    launches: list[int]
    bound: list[int]
    keepers: list[int]
    carrier_words: list[str]
    switch_words: list[str]
    setters: list[str]  # the top-level functions that may set the device for their caller
    has_suppressions: bool

    @property
    def may_carry(self) -> bool:
        return bool(self.bound or self.carrier_words)

    @property
    def may_launch(self) -> bool:
        return bool(self.launches) or self.may_carry


class Seeds(NamedTuple):
    launches: tuple[int, ...] = ()  # `a[b](...)` or `.run(...)`
    carriers: tuple[int, ...] = ()  # may call, make or hand on something whose call is a launch
    switches: tuple[int, ...] = ()  # may set the device or the stream
    keepers: tuple[int, ...] = ()  # may keep a stream, or something bound to a device

    @property
    def units(self) -> list[int]:
        return sorted({*self.launches, *self.carriers, *self.switches, *self.keepers})


class Seeder:
    """Holds the words from the packs that the searches need."""

    def __init__(self, packs: Packs) -> None:
        self.device_code = packs.words("device-code")
        self.wrappers = packs.words("wrappers")
        self._switches = packs.words("set-device", "set-stream")
        state = (
            self._switches
            | packs.words("current-device", "device-count")
            | {"enter_context", "__enter__"}
        )
        self.state_words = [word for word in state if not any(w in word for w in state - {word})]
        self._streams = packs.words("current-stream")
        self._caches = packs.words("caches")
        self._loaders = packs.words("loaders", "compiled-kernels")
        self._configured = {name.rpartition(".")[2] for name in packs.configured}
        # A common word such as `compile` counts only in a file that also names its package.
        self._carriers: set[tuple[str, str]] = set()
        for role in ("launchers", "callable-kernels", "kernel-builders", "kernel-modules"):
            for name in packs.names[role]:
                package, word = name.partition(".")[0], name.rpartition(".")[2]
                self._carriers.add((word, package if package in packs.packages else word))
        self._watched = {word for word, _ in self._carriers} | self._switches | self._streams
        self._watched |= self._caches | self._loaders

    def search(self, text: str) -> tuple[Words, Hits]:
        clauses = " ".join(_IMPORTED.findall(text))
        imported, attributes = {*WORD.findall(clauses)}, {*_ATTRIBUTE.findall(text)}
        imported.update(
            mark for mark, where in (("*", clauses), ("__all__", text)) if mark in where
        )
        bases = {*WORD.findall(" ".join(_BASES.findall(text)))}
        if bases and " as " in clauses:
            bases.update([name for name, alias in _ALIAS.findall(clauses) if alias in bases])
        words = Words(*map(" ".join, (imported, attributes, {*_DEFINED.findall(text)}, bases)))
        used = (imported & self._watched) | (attributes & self._watched)
        used.update(
            w for w in (self._watched if "*" in imported else self._configured) if w in text
        )
        launches = [
            *searches.subscript_calls(text),
            *searches.picked_and_called(text),
            *(searches.run_calls(text) if "run" in attributes else ()),
        ]
        carriers = sorted({word for word, gate in self._carriers if word in used and gate in text})
        switches = sorted(self._switches & used)
        return words, Hits(
            launches,
            list(searches.bound_grids(text)),
            list(self._keepers(text, imported, used, bool(launches or carriers))),
            carriers,
            switches,
            sorted({name for word in switches for name in searches.top_level_users(text, word)}),
            SUPPRESSION in text,
        )

    def _keepers(
        self, text: str, imported: set[str], used: set[str], may_launch: bool
    ) -> Iterator[int]:
        words = [word + "(" for word in (self._loaders | self._streams) & used]
        words = [word if word != "compile(" else "triton.compile(" for word in words]
        if (
            words
            or may_launch
            or "device" in text
            or "cuda" in text
            or "_like(" in text
            or ".new_" in text
        ):
            yield from searches.filled_caches(text, imported, words)
            for decorator in self._caches & used:
                yield from searches.cached_functions(text, decorator, words)
        for word in self._streams & used:
            yield from searches.kept_streams(text, word, may_launch)


def _ends_there(source: Source, opener: int) -> bool:
    end = source.closing(opener)
    return source.masked[end : end + 80].lstrip(" ")[:1] in ("\n", ",", ")", "")


def seeds(hits: Hits, source: Source, outline: Outline, is_kernel: Callable[[int], bool]) -> Seeds:
    """The units that the hits are in, less those in strings, comments and device code."""
    masked = source.masked

    def units(offsets: Iterable[int]) -> list[int]:
        found = {outline.unit_at(at) for at in offsets if masked[at] not in ' "'}
        return [index for index in sorted(found) if outline.units[index].kind in ("def", "other")]

    def hosts(offsets: Iterable[int]) -> tuple[int, ...]:
        return tuple(index for index in units(offsets) if not is_kernel(index))

    def uses(words: list[str]) -> list[int]:
        aliases = [e.alias for e in outline.all_imports() if e.name in words] if words else []
        return [at for word in {*words, *aliases} for at in find_word(masked, word)]

    bound = [at for at in hits.bound if masked[at] == "[" and _ends_there(source, at)]
    return Seeds(
        hosts(hits.launches),
        tuple(sorted({*hosts(bound), *units(uses(hits.carrier_words))})),
        hosts(at for at in uses(hits.switch_words) if not _RANK.match(masked, at)),
        hosts(hits.keepers),
    )
