"""What the text of a unit tells without a parse: enough to follow plain calls up to an entry point.

Most callers hold no guard, and parsing them all would take longer than the rest of the run.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from devguard.analysis.syntax.outline import Outline, Unit
from devguard.analysis.syntax.source import Source

_CHAIN = r"([^\W\d][\w.]*)[ \t]*(\(?)"
_DECORATOR = re.compile(r"@[ \t]*" + _CHAIN)
_WITH = re.compile(r"with\b(?<!\wwith)")
_ITEM = re.compile(r"(?:^|,|\belse\b)[\s(]*" + _CHAIN)
_INNERMOST_CALL = re.compile(r"(?<=[\w\]])\([^()]*\)")
_HANDED_ON = re.compile(r"(?:\b(?:with|return|else|enter_context\()|=)\s*" + _CHAIN)
_RECEIVER = re.compile(r"\(\s*(\w+)")
_AFTER = re.compile(r"((?:\.\w+)*)[ \t]*(\(|=(?!=)|:[^=\n]+=(?!=))?")
_INNER_SCOPE = re.compile(r"\b(?:def|lambda|class)\b")
_WHOLE_WORD = re.compile(r"(?<!\w)\w+(?!\w)")


class Chain(NamedTuple):
    """A dotted name. Its first part is empty when it hangs off some other expression."""

    parts: tuple[str, ...]
    called: bool


class Mention(NamedTuple):
    unit: int
    at: int
    row: int
    chain: Chain
    assigned: bool


class Sketch(NamedTuple):
    decorators: tuple[Chain, ...]
    bases: tuple[Chain, ...]
    contexts: tuple[Chain, ...]  # how each `with` item starts
    receiver: str  # the first parameter
    is_simple: bool  # has no inner scope, and nothing but a `with` can switch the device in it
    is_generator: bool


def sketch(source: Source, unit: Unit, switch_words: frozenset[str]) -> Sketch:
    masked = source.masked
    above = masked[unit.start : unit.header]
    decorators = [
        _chain(found) for found in _DECORATOR.finditer(above) if not _depth(above, found.start())
    ]
    opener = masked.find(unit.name, masked.find(" ", unit.header)) + len(unit.name)
    if unit.kind == "class":
        bases = _items(masked[opener : _header_end(source, opener, unit.end)])
        return Sketch(tuple(decorators), bases, (), "", True, False)
    body = masked[opener if unit.kind == "def" else unit.start : unit.end]
    contexts = [
        chain
        for found in _WITH.finditer(masked, unit.header, unit.end)
        for chain in _items(masked[found.end() : _header_end(source, found.end(), unit.end)])
    ]
    receiver = _RECEIVER.match(body)
    has_scope = ("def" in body or "lambda" in body or "class" in body) and _INNER_SCOPE.search(body)
    return Sketch(
        tuple(decorators),
        (),
        tuple(contexts),
        receiver[1] if receiver else "",
        not has_scope and not any(word in body for word in switch_words),
        "yield" in body,
    )


def handed_on(source: Source, unit: Unit) -> tuple[Chain, ...]:
    """The names that a helper could get its context from: those it enters, returns or assigns."""
    found = _HANDED_ON.finditer(source.masked, unit.header, unit.end)
    return tuple(dict.fromkeys(map(_chain, found)))


def mentions(source: Source, outline: Outline, name: str) -> list[Mention]:
    """Each use of the word in code, other than in an import or as the name of a definition."""
    masked, result = source.masked, []
    for at in find_word(masked, name):
        index = outline.unit_at(at)
        start = at
        while start and (masked[start - 1].isalnum() or masked[start - 1] in "._"):
            start -= 1
        before = masked[max(start - 8, 0) : start]
        if outline.units[index].kind == "import" or before.endswith(("def ", "class ")):
            continue
        if _is_imported(source, outline, index, at):
            continue
        after = _AFTER.match(masked, at + len(name))
        assert after is not None  # every part of the pattern is optional
        root = "super" if before.endswith("super()") else ""
        parts = f"{root}{masked[start:at]}{name}{after[1]}".split(".")
        chain = Chain(tuple(parts), after[2] == "(")
        result.append(Mention(index, at, source.row(at), chain, after[2] not in (None, "(")))
    return result


def find_word(text: str, word: str, start: int = 0, end: int | None = None) -> Iterator[int]:
    at = text.find(word, start, end)
    while at >= 0:
        found = _WHOLE_WORD.match(text, at)
        if found and found.end() == at + len(word):
            yield at
        at = text.find(word, at + len(word), end)


def _is_imported(source: Source, outline: Outline, index: int, at: int) -> bool:
    masked = source.masked
    keyword = masked.rfind("import", outline.units[index].start, at)
    return keyword >= 0 and bool(re.fullmatch(r" (?:\([^)]*|[^\n;]*)", masked[keyword + 6 : at]))


def _chain(found: re.Match[str]) -> Chain:
    return Chain(tuple(found[1].split(".")), bool(found[2]))


def _depth(text: str, end: int) -> int:
    return text.count("(", 0, end) - text.count(")", 0, end)


def _header_end(source: Source, start: int, limit: int) -> int:
    colon = source.masked.find(":", start, limit)
    while colon >= 0 and source.depth(start, colon):
        colon = source.masked.find(":", colon + 1, limit)
    return max(colon, start)


def _items(header: str) -> tuple[Chain, ...]:
    """How each comma-separated item starts, leaving out the arguments of calls."""
    count = 1
    while count:
        header, count = _INNERMOST_CALL.subn("<>", header)
    chains = _ITEM.finditer(re.sub(r"<>(?=\.)", "", header).replace("<>", "("))
    return tuple(map(_chain, chains))
