"""Text searches that say which units of a file could hold a finding. They may only over-report.

They run on the raw text, so that most files are never masked or outlined.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from devguard.analysis.syntax.outline import NO_CLASS, WORD, Outline
from devguard.analysis.syntax.sketch import find_word
from devguard.analysis.syntax.source import Source
from devguard.packs import Packs

SUPPRESSION = "devguard:"

_ATTRIBUTE = re.compile(r"\.(\w+)")
_IMPORTED = re.compile(r"import[ \t(](?:(?<=\()|[ \t]*\()(?:[^)#]|#.*\n)*|import[ \t](?:.*\\\n)*.*")
_BASES = re.compile(r"class \w+(?:\[.*\])?\(([^)]*)")
_DEFINED = re.compile(r"def (_*[^\W_]+_\w+)")

_SUBSCRIPT_CALL = re.compile(r"\][ \t)]*\((?!\)|https?:|\.\./)")
_FIXED_KEY = re.compile(r"""\s*(?:"[^"\n]*"|'[^'\n]*'|-?\d+)\s*""")
_GRID_KEY = re.compile(r"\s*(?:\(|lambda\b|[\w.]*(?i:grid)|[^\[\]\n]*,\s*\])")
_BOUND = re.compile(r"\[(?<=\w\[)\s*(?:\(|lambda\b|[\w.]*(?i:grid))")
_HANDS_ON = re.compile(r"(?:=|return|partial\()\s*[\w.]+$")
_OWNER = re.compile(r"[\w.]+$")
_CONTAINER = re.compile(r"(?::[^=\n]+)? ?= ?(?:[\[{]|[\w.]*(?:List|Dict|Sequential|dict|list)\()")

_KEYED_STORE = re.compile(r"\] ?= ?(?![=\d\"']|True|False|None)")
_DEVICE_BOUND = re.compile(r"device ?=(?!=)|\.cuda\(|\.to\(|_like\(|\.new_|grid\w*\]\(|\)\]\(")
_CACHE_NAME = re.compile("cache|buf|kernel|compiled|module", re.IGNORECASE)
_TOP_LEVEL = re.compile(r"\n(?:def )?(\w+)")
_DEF = re.compile(r"([ \t]*)(?:async )?def ")
_STREAM_STORE = re.compile(r"[ \t]*(?:\w+\.\w+[^=(]*|def .*|\w+: [^=]+)=|\S")


class Words(NamedTuple):
    """The names by which a file could refer to another file's code, each joined by spaces."""

    imported: str = ""  # with "*" for a star import, and "__all__" if it has one
    attributes: str = ""
    defined: str = ""  # only names of several words
    bases: str = ""  # what its classes inherit from


class Hits(NamedTuple):
    """Offsets in the raw text, some perhaps in strings or comments."""

    launches: list[int]
    bound: list[int]
    keepers: list[int]
    carrier_words: list[str]
    switch_words: list[str]
    has_suppressions: bool


class Seeds(NamedTuple):
    launches: tuple[int, ...] = ()  # `a[b](...)` or `.run(...)`
    carriers: tuple[int, ...] = ()  # may call, make or hand on something whose call is a launch
    switches: tuple[int, ...] = ()  # may set the device or the stream
    keepers: tuple[int, ...] = ()  # may keep a stream, or something bound to a device
    has_suppressions: bool = False
    setters: tuple[str, ...] = ()  # the top-level functions among the switches

    @property
    def units(self) -> list[int]:
        return sorted({*self.launches, *self.carriers, *self.switches, *self.keepers})


class Seeder:
    """Holds the words from the packs that the searches need."""

    def __init__(self, packs: Packs) -> None:
        self.device_code = packs.words("device-code")
        self.wrappers = packs.words("wrappers")
        self._switches = packs.words("set-device", "set-stream")
        self.state_words = self._switches | packs.words("current-device", "device-count")
        self.state_words |= {"enter_context", "__enter__"}
        self._streams = packs.words("current-stream")
        self._caches = packs.words("caches")
        self._loaders = packs.words("loaders", "compiled-kernels") - {"compile"} | {
            "triton.compile"
        }
        self._configured = {name.rpartition(".")[2] for name in packs.configured}
        # A common word such as `compile` counts only in a file that also names its package.
        self._carriers: set[tuple[str, str]] = set()
        for role in ("launchers", "callable-kernels", "kernel-builders", "kernel-modules"):
            for name in packs.names[role]:
                package, word = name.partition(".")[0], name.rpartition(".")[2]
                self._carriers.add((word, package if package in packs.packages else word))
        self._watched = {word for word, _ in self._carriers} | self._switches | self._streams

    def search(self, text: str) -> tuple[Words, Hits]:
        clauses = " ".join(_IMPORTED.findall(text))
        imported, attributes = {*WORD.findall(clauses)}, {*_ATTRIBUTE.findall(text)}
        imported |= {"*"} if "import *" in clauses else set()
        imported |= {"__all__"} if "__all__" in text else set()
        bases = {*WORD.findall(" ".join(_BASES.findall(text)))}
        if bases and " as " in clauses:
            bases.update(
                [name for name, alias in re.findall(r"(\w+) as (\w+)", clauses) if alias in bases]
            )
        words = Words(*map(" ".join, (imported, attributes, {*_DEFINED.findall(text)}, bases)))
        used = imported | attributes
        used.update(
            w for w in (self._watched if "*" in imported else self._configured) if w in text
        )
        launches = [*_subscript_calls(text), *(_runs(text) if "run" in used else ())]
        return words, Hits(
            launches,
            [
                found.start()
                for found in _BOUND.finditer(text)
                if _is_handed_on(text, found.start())
            ],
            [*self._caching(text, used), *self._kept_streams(text, used, bool(launches))],
            sorted({word for word, gate in self._carriers if word in used and gate in text}),
            sorted(self._switches & used),
            SUPPRESSION in text,
        )

    def _keeping(self, text: str, used: set[str]) -> Iterator[tuple[int, str]]:
        """Each place that may keep a value for later calls, and the function round it."""
        for word in self._caches & used:
            for at in find_word(text, word):
                if text[text.rfind("\n", 0, at) + 1 : at].lstrip().startswith("@"):
                    yield at, _function_at(text, text.find("def ", at) + 4, inside=False)
        for at in find_word(text, "global"):
            if not text[text.rfind("\n", 0, at) + 1 : at].strip():
                yield at, _function_at(text, at)
        stores = [found.start() for found in _KEYED_STORE.finditer(text)]
        stores += find_word(text, "setdefault") if "setdefault" in used else ()
        top_level = cache(lambda: {*_TOP_LEVEL.findall("\n" + text)})
        for at in stores:
            line = text[text.rfind("\n", 0, at) + 1 : at]
            owners = re.findall(r"(?<![\w.])([\w.]+?)(?:\[|\.$)", line)
            if any(_outlives_call(owner, top_level) for owner in owners):
                yield at, _function_at(text, at)

    def _caching(self, text: str, used: set[str]) -> Iterator[int]:
        if (
            "device" in text
            or "cuda" in text
            or "triton" in text
            or not used.isdisjoint(self._loaders)
        ):
            for at, body in self._keeping(text, used):
                if _DEVICE_BOUND.search(body) or any(word in body for word in self._loaders):
                    yield at
                elif any(word in body for word in self._streams & used):
                    yield at

    def _kept_streams(self, text: str, used: set[str], launches: bool) -> Iterator[int]:
        for word in self._streams & used:
            for at in find_word(text, word):
                line = text[text.rfind("\n", 0, at) + 1 : at]
                on_self = line.lstrip().startswith("self.")
                if (
                    (launches or "Launch" in text)
                    if on_self
                    else _STREAM_STORE.match(line) or not _function_at(text, at)
                ):
                    yield at

    def seeds(
        self, hits: Hits, source: Source, outline: Outline, is_kernel: Callable[[int], bool]
    ) -> Seeds:
        masked = source.masked

        def units(offsets: Iterable[int]) -> list[int]:
            found = {outline.unit_at(at) for at in offsets if masked[at] not in ' "'}
            return [
                index for index in sorted(found) if outline.units[index].kind in ("def", "other")
            ]

        def hosts(offsets: Iterable[int]) -> tuple[int, ...]:
            return tuple(index for index in units(offsets) if not is_kernel(index))

        def uses(words: list[str]) -> list[int]:
            imports = (each for entries in outline.imports.values() for each in entries)
            aliases = [each.alias for each in imports if each.name in words] if words else []
            return [at for word in {*words, *aliases} for at in find_word(masked, word)]

        bound = [at for at in hits.bound if masked[at] == "[" and _ends_there(source, at)]
        switches = hosts(at for at in uses(hits.switch_words) if not _selects_rank(masked, at))
        setters = (outline.units[index] for index in switches)
        return Seeds(
            hosts(hits.launches),
            tuple(sorted({*hosts(bound), *units(uses(hits.carrier_words))})),
            switches,
            hosts(hits.keepers),
            hits.has_suppressions,
            tuple(unit.name for unit in setters if unit.name and unit.owner == NO_CLASS),
        )


def _subscript_calls(text: str) -> Iterator[int]:
    """All but `table["name"](...)`, and `table[key](...)` where the file makes it a container."""
    containers: dict[str, bool] = {}
    for found in _SUBSCRIPT_CALL.finditer(text):
        opener = text.rfind("[", 0, found.start())
        key = text[opener + 1 : found.start() + 1]
        if key.count("]") == 1 and not _GRID_KEY.match(key):
            if _FIXED_KEY.fullmatch(key[:-1]):
                continue
            if owner := _OWNER.search(text, max(opener - 60, 0), opener):
                name = owner[0]
                if name not in containers:
                    uses = find_word(text, name.rpartition(".")[2]) if name[-1] != "." else ()
                    ends = (at + len(name.rpartition(".")[2]) for at in uses)
                    is_shared = name.startswith("self.") or name.isupper()
                    containers[name] = is_shared and any(_CONTAINER.match(text, at) for at in ends)
                if containers[name]:
                    continue
        yield found.start()


def _runs(text: str) -> Iterator[int]:
    """`kernel.run(..., grid=...)`, and a compiled kernel's `run`."""
    for at in find_word(text, "run") if "grid" in text or "packed_metadata" in text else ():
        if text[at - 1 : at + 4] == ".run(" and re.search(
            r"grid ?=|packed_metadata", _function_at(text, at) or text
        ):
            yield at


def _is_handed_on(text: str, opener: int) -> bool:
    """`go = kernel[grid]`, to be called later."""
    return bool(_HANDS_ON.search(text, max(opener - 80, 0), opener))


def _ends_there(source: Source, opener: int) -> bool:
    end = source.closing(opener)
    return source.masked[end : end + 80].lstrip(" ")[:1] in ("\n", ",", ")", "")


def _selects_rank(masked: str, at: int) -> bool:
    return bool(re.compile(r"\w+\([\w.]*rank\)").match(masked, at))


def _outlives_call(owner: str, top_level: Callable[[], set[str]]) -> bool:
    root, _, attribute = owner.partition(".")
    if root == "self":
        return bool(_CACHE_NAME.search(attribute))
    return root == "cls" or root.lstrip("_")[:1].isupper() or root in top_level()


def _function_at(text: str, at: int, inside: bool = True) -> str:
    """The text of the innermost function round the offset, going by indentation."""
    line = text[text.rfind("\n", 0, at) + 1 : at + 1]
    indent, before = len(line) - len(line.lstrip()) + (not inside), at
    while indent and (before := text.rfind("def ", 0, before)) >= 0:
        start = text.rfind("\n", 0, before) + 1
        header = _DEF.match(text, start)
        if header and len(header[1]) < indent:
            ends = re.compile(rf"\n[ \t]{{0,{len(header[1])}}}(?:def |class |@|async |\w+ = )")
            end = ends.search(text, before)
            if end and end.start() < at:
                indent = len(header[1])
                continue
            return text[start : end.start() if end else None]
    return ""
