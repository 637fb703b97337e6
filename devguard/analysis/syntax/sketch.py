"""What the text of a unit tells without a parse: enough to follow plain calls up to an entry point.

Most callers hold no guard, and parsing them all would take longer than the rest of the run.
"""

import re
from typing import NamedTuple

from devguard.analysis.syntax.outline import Outline, Unit
from devguard.analysis.syntax.source import Source

_CHAIN = r"([^\W\d][\w.]*)[ \t]*(\(?)"
_DECORATOR = re.compile(r"@[ \t]*" + _CHAIN)
_INNER_DECORATOR = re.compile(r"\n\s*@(?!(?:functools\.)?wraps|staticmethod)\w")
_PASSED_TO = re.compile(r"([\w.]+)\(\s*$")
_IMPORTED_NAMES = re.compile(r" (?:\([^)]*|[^\n;]*)")
_WITH = re.compile(r"with\b(?<!\wwith)")
_ITEM = re.compile(r"(?:^|,|\belse\b)[\s(]*" + _CHAIN)
_INNERMOST_CALL = re.compile(r"(?<=[\w\]])\([^()]*\)")
_HANDED_ON = re.compile(
    r"(?:\b(?:with|return|else|enter_context\()|=|\((?=[\w.]+\(\w+\)\)))\s*" + _CHAIN
)
_RECEIVER = re.compile(r"\(\s*(\w+)")
_AFTER = re.compile(r"((?:\.\w+)*)[ \t]*(\(|=(?!=)|:[^=\n]+=(?!=))?")


class Chain(NamedTuple):
    """A dotted name. Its first part is empty when it hangs off some other expression."""

    parts: tuple[str, ...]
    called: bool


class Mention(NamedTuple):
    unit: int
    row: int
    chain: Chain
    assigned: bool
    in_inner_scope: bool  # these two may be true when in doubt
    in_with: bool
    passed_to: Chain | None  # `wrap`, in `wrap(name)`


class Sketch(NamedTuple):
    bases: tuple[Chain, ...]
    contexts: tuple[Chain, ...]  # how each `with` item starts
    receiver: str  # the first parameter
    may_guard_unseen: bool  # by a switch, a test of the device, or a decorator inside it


def sketch(source: Source, unit: Unit, switch_words: list[str]) -> Sketch:
    masked = source.masked
    opener = masked.find(unit.name, masked.find(" ", unit.header)) + len(unit.name)
    if unit.kind == "class":
        bases = _items(masked[opener : _header_end(source, opener, unit.end)])
        return Sketch(bases, (), "", False)
    body = masked[opener if unit.kind == "def" else unit.start : unit.end]
    contexts = [
        chain
        for found in _WITH.finditer(masked, unit.header, unit.end)
        for chain in _items(masked[found.end() : _header_end(source, found.end(), unit.end)])
    ]
    receiver = _RECEIVER.match(body)
    return Sketch(
        (),
        tuple(contexts),
        receiver[1] if receiver else "",
        any(word in body for word in switch_words)
        or ("@" in body and bool(_INNER_DECORATOR.search(body))),
    )


def decorators(source: Source, unit: Unit) -> tuple[Chain, ...]:
    found = _DECORATOR.finditer(source.masked, unit.start, unit.header)
    return tuple(_chain(each) for each in found if not source.depth(unit.start, each.start()))


def handed_on(source: Source, unit: Unit) -> tuple[Chain, ...]:
    """The names that a helper could get its context from: those it enters, returns or assigns."""
    found = _HANDED_ON.finditer(source.masked, unit.header, unit.end)
    return tuple(dict.fromkeys(map(_chain, found)))


def mentions(source: Source, outline: Outline, name: str) -> list[Mention]:
    """Each use of the word in code, other than in an import or as the name of a definition."""
    found = ((at, outline.unit_at(at)) for at in source.occurrences(name))
    return [
        _mention(source, outline.units[index], index, at, at + len(name))
        for at, index in found
        if not _is_declared(source, outline.units[index], at)
    ]


def _mention(source: Source, unit: Unit, index: int, at: int, end: int) -> Mention:
    masked, start = source.masked, at
    while start and (masked[start - 1].isalnum() or masked[start - 1] in "._"):
        start -= 1
    after = _AFTER.match(masked, end)
    assert after is not None  # every part of the pattern is optional
    before, called = masked[max(start - 80, 0) : start], after[2] == "("
    dotted = "super" * before.endswith("super()") + masked[start:end] + after[1]
    taker = None if called else _PASSED_TO.search(before)
    blocks = _blocks_round(source, unit, at)
    return Mention(
        index,
        source.row(at),
        Chain(tuple(dotted.split(".")), called),
        assigned=bool(after[2]) and not called,
        in_inner_scope=bool(blocks - {"with"}),
        in_with="with" in blocks,
        passed_to=Chain(tuple(taker[1].split(".")), True) if taker else None,
    )


def _blocks_round(source: Source, unit: Unit, at: int) -> set[str]:
    """The keywords of the blocks that the offset may be inside, going by indentation."""
    masked, found = source.masked, set()
    body = masked.find("(", unit.header) if unit.kind == "def" else unit.header
    for keyword in ("with ", "with(", "def ", "class ", "lambda"):
        start = masked.rfind(keyword, body, at)
        while start >= 0 and not _covers(source, start, at, keyword):
            start = masked.rfind(keyword, body, start)
        found |= {keyword.strip(" (")} if start >= 0 else set()
    return found


def _covers(source: Source, keyword_at: int, at: int, keyword: str) -> bool:
    masked = source.masked
    line_start = masked.rfind("\n", 0, keyword_at) + 1
    before = masked[line_start:keyword_at]
    if keyword != "lambda" and before.strip() not in ("", "async"):
        return False
    indent = len(before) - len(before.lstrip())
    for ending in re.compile(rf"\n[ \t]{{0,{indent}}}[\w@]").finditer(masked, keyword_at, at + 1):
        if source.depth(keyword_at, ending.start()) <= 0:
            return False
    return True


def _is_declared(source: Source, unit: Unit, at: int) -> bool:
    masked = source.masked
    if unit.kind == "import" or masked.endswith(("def ", "class "), 0, at):
        return True
    keyword = masked.rfind("import", unit.start, at)
    return keyword >= 0 and bool(_IMPORTED_NAMES.fullmatch(masked, keyword + len("import"), at))


def _chain(found: re.Match[str]) -> Chain:
    return Chain(tuple(found[1].split(".")), bool(found[2]))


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
