"""Text searches that say which units of a file could hold a finding. They may only over-report."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from devguard.analysis.syntax.outline import NO_CLASS, WORD, Outline
from devguard.analysis.syntax.sketch import find_word
from devguard.analysis.syntax.source import Source
from devguard.packs import Packs

_SUBSCRIPT_CALL = re.compile(r"\][ \t)]*\(")
_RUN = re.compile(r"\.run\(")
_GRID_BOUND = re.compile(r"\[(?<=\w\[)\s*(?:\(|lambda\b|[\w.]*(?i:grid))")
_HANDS_ON = re.compile(r"(?:=|return|partial\()\s*[\w.]+$")
_FIXED_KEY = re.compile(r'\s*(?:"+|-?\d+)\s*')
_DEVICE_BOUND = re.compile(r"device ?=|\.cuda\(|\.to\(|_like\(|\.new_|\]\(")
_KEYED_STORE = re.compile(r"\] ?=(?!=)|\.setdefault\(")
_OWNER = re.compile(r"([\w.]+)$")
_ATTRIBUTE = re.compile(r"\.(\w+)")
_IMPORTED = re.compile(r"import[ \t](?:[ \t]*\((?:[^)#]|#.*\n)*\)|(?:.*\\\n)*.*)")
_DEFINED = re.compile(r"def (\w+)")
SUPPRESSION = "devguard:"


class Seeds(NamedTuple):
    launches: tuple[int, ...] = ()  # `a[b](...)` or `.run(...)`
    carriers: tuple[int, ...] = ()  # may call, make or hand on something whose call is a launch
    switches: tuple[int, ...] = ()  # may set the device or the stream
    keepers: tuple[int, ...] = ()  # may keep a stream or something bound to a device
    has_suppressions: bool = False

    @property
    def units(self) -> set[int]:
        return {*self.launches, *self.carriers, *self.switches, *self.keepers}


def index_words(text: str) -> str:
    """The names by which this file could refer to another's code, and `def:` names it defines."""
    imported = " ".join(_IMPORTED.findall(text))
    words = {*_ATTRIBUTE.findall(text), *WORD.findall(imported)}
    words.update(["def:" + name for name in _DEFINED.findall(text) if "_" in name])
    return " ".join([*words, "*"] if "*" in imported else words)


class Seeder:
    def __init__(self, packs: Packs) -> None:
        self.device_code = packs.words("device-code")
        self.wrappers = packs.words("wrappers")
        self.switch_words = packs.words("set-device", "set-stream")
        self.state_words = self.switch_words | packs.words("current-device")
        self.state_words |= {"enter_context", "__enter__"}
        self._streams = packs.words("current-stream")
        self._caches = packs.words("caches")
        self._loaders = packs.words("loaders", "compiled-kernels")
        # A common word such as `compile` counts only in a file that also names its package.
        self._carriers: dict[str, set[str]] = {}
        for role in ("launchers", "callable-kernels", "kernel-builders"):
            for name in packs.names[role]:
                package, word = name.partition(".")[0], name.rpartition(".")[2]
                gate = package if package in packs.packages else word
                self._carriers.setdefault(gate, set()).add(word)
        self._gates = _shortest([*self._carriers, *self.switch_words, *self._streams, SUPPRESSION])

    def may_launch(self, text: str) -> bool:
        if _SUBSCRIPT_CALL.search(text) or any(gate in text for gate in self._carriers):
            return True
        return bool(_GRID_BOUND.search(text)) or (".run(" in text and _names_a_grid(text))

    def may_matter(self, text: str) -> bool:
        return (
            self.may_launch(text)
            or any(gate in text for gate in self._gates)
            or (self._may_keep(text) and self._may_bind(text))
        )

    def _may_keep(self, text: str) -> bool:
        return "global " in text or "cache" in text or bool(_KEYED_STORE.search(text))

    def _may_bind(self, text: str) -> bool:
        return bool(_DEVICE_BOUND.search(text)) or any(word in text for word in self._loaders)

    def seeds(self, source: Source, outline: Outline, is_kernel: Callable[[int], bool]) -> Seeds:
        def units(offsets: Iterable[int]) -> tuple[int, ...]:
            found = sorted(set(map(outline.unit_at, offsets)))
            hosts = [i for i in found if outline.units[i].kind in ("def", "other")]
            return tuple(index for index in hosts if not is_kernel(index))

        def words(names: Iterable[str]) -> list[int]:
            wanted = {*names}
            imports = outline.imports.values()
            wanted.update([i.alias for each in imports for i in each if i.name in wanted])
            return [at for word in wanted for at in find_word(source.masked, word)]

        masked = source.masked
        launches = [
            m.start() for m in _SUBSCRIPT_CALL.finditer(masked) if _varies(masked, m.start())
        ]
        for found in _RUN.finditer(masked):
            if _names_a_grid(masked[found.end() : source.closing(found.end() - 1)]):
                launches.append(found.start())
        carried = [word for gate, each in self._carriers.items() if gate in masked for word in each]
        bound = [m.start() for m in _GRID_BOUND.finditer(masked) if _is_bound(source, m.start())]
        carriers = {*units(bound), *map(outline.unit_at, words(carried))}
        return Seeds(
            units(launches),
            tuple(sorted(i for i in carriers if outline.units[i].kind in ("def", "other"))),
            units(words(self.switch_words)),
            units(self._keepers(source, outline, words(self._streams))),
            SUPPRESSION in source.text,
        )

    def _keepers(self, source: Source, outline: Outline, streams: list[int]) -> list[int]:
        masked, units = source.masked, outline.units
        keeping = {index for each in outline.global_binders.values() for index in each}
        for word in self._caches:
            decorators = [
                (outline.unit_at(at), at) for at in find_word(masked, word) if word in masked
            ]
            keeping.update(index for index, at in decorators if at < units[index].header)
        for found in _KEYED_STORE.finditer(masked):
            end = source.opening(found.start()) if found[0][0] == "]" else found.start()
            owner = _OWNER.search(masked, max(end - 80, 0), end)
            if owner and _outlives_call(owner[1], outline):
                keeping.add(outline.unit_at(end))
        at_import = [at for at in streams if units[outline.unit_at(at)].kind == "other"]
        kept = [at for at in streams if outline.unit_at(at) in keeping or _is_stored(source, at)]
        binding = [i for i in keeping if self._may_bind(masked[units[i].start : units[i].end])]
        return at_import + kept + [units[i].start for i in binding if units[i].kind == "def"]


def _shortest(words: list[str]) -> list[str]:
    return [word for word in words if not any(other != word and other in word for other in words)]


def _names_a_grid(text: str) -> bool:
    return "grid" in text or "packed_metadata" in text


def _varies(masked: str, closer: int) -> bool:
    """False for `table["name"](...)` and `entry[0](...)`."""
    return not _FIXED_KEY.fullmatch(masked, masked.rfind("[", 0, closer) + 1, closer)


def _is_bound(source: Source, opener: int) -> bool:
    """`go = kernel[grid]`, to be called later."""
    if not _HANDS_ON.search(source.masked, max(opener - 80, 0), opener):
        return False
    end = source.closing(opener)
    return source.masked[end : end + 80].lstrip(" ")[:1] in ("\n", ",", ")", "")


def _outlives_call(owner: str, outline: Outline) -> bool:
    root, _, attribute = owner.partition(".")
    if root in ("self", "cls"):
        return root == "cls" or bool(re.search("cache|buf|kernel|compiled", attribute, re.I))
    return (NO_CLASS, root) in outline.binders and root != "os"


def _is_stored(source: Source, at: int) -> bool:
    """`a.b = ...stream(...)`, or a default in a signature."""
    line = source.masked[source.masked.rfind("\n", 0, at) + 1 : at]
    return bool(re.match(r"\s*(?:\w+\.\w+[^=(]*|def .*)=", line))
