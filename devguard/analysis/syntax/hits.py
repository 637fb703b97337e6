"""Searches of a file's raw text, so that most files are never masked or outlined.

Each search may over-report, since libcst judges what it finds, but must never miss.
"""

import re
from collections.abc import Container, Iterator
from functools import cache

from devguard.analysis.syntax.sketch import find_word

_SUBSCRIPT_CALL = re.compile(r"\][\s)\\]*\((?!\)|https?:|\.\./)")
_NOT_A_GRID = re.compile(
    r"""\s*(?:"[^"\n]*"|'[^'\n]*'|-?\d+|`.*`|(?!.*grid)[\w.]*(?:key|name|type))\s*\]"""
)
_GRID = re.compile(r"\s*(?:\(|lambda\b|[\w.]*(?i:grid)|[^\[\]\n]*,\s*\])")
_GENERIC = re.compile(r"(?:dict|defaultdict|list|set|tuple|deque|OrderedDict|Queue)\[[^(]*$")
_BOUND = re.compile(r"\[(?<=\w\[)\s*(?:\((?!None)[^\n]*,|lambda\b|[\w.]*(?i:grid)\w*[](])")
_PICKED = re.compile(r" = [\w.]+\[([^\W\d][\w.]*)\] *(?:#|\n)")
_HANDS_ON = re.compile(r"(?:=|return|partial\()\s*[\w.]+$")
_OWNER = re.compile(r"[\w.]+$")
_CONTAINER = re.compile(r"(?::[^=\n]+)? ?= ?(?:[\[{]|[\w.]*(?:List|Dict|Sequential|dict|list)\()")

_KEYED_STORE = re.compile(r"\] ?= ?(?![ =\d\"']|True|False|None)")
_STORED_IN = re.compile(r"(?:^\s*|= |^\s*(?:if|else)\b.*: )([\w.]+?)(?:\.setdefault\(.*)?\[[^:]*$")
_MAKES_TENSOR = re.compile(
    r"device ?=(?!=)|device\)|\.cuda\(|\.to\(|_like\(|\.new_|grid\w*\]\(|\)\]\("
)
_PICKS_DEVICE = re.compile(
    r"""["']cuda|\.cuda\(|current_device|device ?= ?[A-Z_\d]|(?:grid\w*|\))\]\("""
)
CACHE_NAME = re.compile("cache|buf|kernel|compiled|module", re.IGNORECASE)
_TEST = re.compile(r"\b(?:if|elif|in|not|and|or) |\.get\($| is ?$|= [\w.]+\[\w*\]?$")
_TOP_LEVEL = re.compile(r"\n(?=\w)(?:def |class )?(\w+)")
_NOT_BOUND = re.compile(r"(?:cute|torch|re)\.compile\(|(?:bool|int|float|str)\(")
_DEF = re.compile(r"([ \t]*)(?:async )?def ")
_STREAM_STORE = re.compile(r"[ \t]*(?:\w+\.\w+[^=(]*|def .*|\w+: [^=]+)=|\S")


def line_before(text: str, at: int) -> str:
    return text[text.rfind("\n", 0, at) + 1 : at]


def subscript_calls(text: str) -> Iterator[int]:
    """All but `table["name"](...)`, and `table[i](...)` where the file makes it a container."""

    @cache
    def is_container(dotted: str) -> bool:
        name = dotted.rpartition(".")[2]
        if not name or not (dotted.startswith("self.") or dotted.isupper()):
            return False
        return any(_CONTAINER.match(text, at + len(name)) for at in find_word(text, name))

    for found in _SUBSCRIPT_CALL.finditer(text):
        closer = found.start()
        opener = text.rfind("[", 0, closer)
        line = line_before(text, closer).lstrip()
        if line.startswith("#") or _GENERIC.match(line.rpartition("= ")[2]):
            continue
        if text.find("]", opener, closer) < 0 and not _GRID.match(text, opener + 1):
            owner = _OWNER.search(text, max(opener - 60, 0), opener)
            if _NOT_A_GRID.match(text, opener + 1) or (owner and is_container(owner[0])):
                continue
        yield closer


def run_calls(text: str) -> Iterator[int]:
    """`kernel.run(..., grid=...)`, and a compiled kernel's `run`."""
    if "grid" in text or "packed_metadata" in text or "triton.compile" in text:
        for found in re.finditer(r"\.run\(", text):
            if re.search(
                r"\bgrid ?=|packed_metadata|warmup\(|triton\.compile",
                _function_at(text, found.start()) or text,
            ):
                yield found.start()


def bound_grids(text: str) -> Iterator[int]:
    """`go = kernel[grid]`, to be called later."""
    for found in _BOUND.finditer(text):
        if _HANDS_ON.search(text, max(found.start() - 80, 0), found.start()):
            yield found.start()


def picked_and_called(text: str) -> Iterator[int]:
    """`go = kernel[blocks]`, where `go(...)` follows."""
    for found in _PICKED.finditer(text) if "triton" in text or "kernel" in text else ():
        name = line_before(text, found.start()).strip()
        is_called = (
            name.isidentifier() and text.find(f" {name}(", found.end(), found.end() + 1500) > 0
        )
        if is_called and not _NOT_A_GRID.match(text, found.start(1)):
            yield found.start() + 1


def cached_functions(text: str, decorator: str, words: list[str]) -> Iterator[int]:
    """Cache decorators on functions that pick a device themselves, or use one of the words."""
    for at in find_word(text, decorator):
        if line_before(text, at).lstrip().startswith("@"):
            body = _function_at(text, text.find("def ", at) + len("def "), is_header=True)
            if (_PICKS_DEVICE.search(body) and "property" not in decorator) or any(
                word in body for word in words
            ):
                yield at


def filled_caches(text: str, imported: Container[str], words: list[str]) -> Iterator[int]:
    """Stores that outlive a call and are tested first, where a tensor is made or a word used."""
    top_level = cache(lambda: {*_TOP_LEVEL.findall("\n" + text)})
    for at, owner in _stores(text):
        root, _, attribute = owner.partition(".")
        if owner.endswith("environ"):
            continue
        if root == "self":
            is_shared = bool(CACHE_NAME.search(attribute))
        else:
            is_shared = (
                root == "cls"
                or text.startswith("global", at)
                or root in imported
                or root in top_level()
                or f"{root}={{}}" in text
            )
        body = _function_at(text, at) if is_shared else ""
        if not (_MAKES_TENSOR.search(body) or any(word in body for word in words)):
            continue
        if "setdefault" in body or "hasattr(" in body or _is_tested(owner.rpartition(".")[2], body):
            yield at


def top_level_users(text: str, word: str) -> Iterator[str]:
    """The top-level functions that call this."""
    for at in find_word(text, word):
        if found := re.match(r"def (\w+)", _function_at(text, at)):
            yield found[1]


def _stores(text: str) -> Iterator[tuple[int, str]]:
    for found in _KEYED_STORE.finditer(text):
        owner = _STORED_IN.search(line_before(text, found.start()))
        if owner and not _NOT_BOUND.match(text, found.end()):
            yield found.start(), owner[1]
    for found in re.finditer(r"setdefault\(", text):
        if owner := _OWNER.search(line_before(text, found.start() - 1)):
            yield found.start(), owner[0]
    for found in re.finditer(r"global ([\w, ]+)", text):
        if not line_before(text, found.start()).strip():
            yield from ((found.start(), name) for name in found[1].replace(",", " ").split())
    for found in re.finditer(r"(?:is None:|hasattr\(.*\):)\n\s*((?!self\.)\w+\.\w+) = ", text):
        yield found.start(1), found[1]


def _is_tested(name: str, body: str) -> bool:
    """Whether the name is looked up, or stands in a condition."""
    lines = (line_before(body, at) + body[at : at + len(name) + 5] for at in find_word(body, name))
    return "KeyError" in body or any(_TEST.search(line) for line in lines)


def kept_streams(text: str, word: str, may_launch: bool) -> Iterator[int]:
    """Reads of a stream outside any function, or straight into an attribute or a default."""
    for at in find_word(text, word):
        line = line_before(text, at)
        if line.lstrip().startswith("self."):
            yield from [at] * may_launch
        elif _STREAM_STORE.match(line) or not _function_at(text, at):
            yield at


def _function_at(text: str, at: int, is_header: bool = False) -> str:
    """The text of the innermost function round the offset, going by indentation."""
    line = line_before(text, at + 1)
    indent, before = len(line) - len(line.lstrip()) + is_header, at
    while indent and (before := text.rfind("def ", 0, before)) >= 0:
        start = text.rfind("\n", 0, before) + 1
        header = _DEF.match(text, start)
        if header and len(header[1]) < indent:
            end = _ending(len(header[1])).search(text, before)
            if not end or end.start() >= at:
                return text[start : end.start() if end else None]
            indent = len(header[1])
    return ""


@cache
def _ending(indent: int) -> re.Pattern[str]:
    return re.compile(rf"\n[ \t]{{0,{indent}}}(?:def |class |@|async |\w+ = )")
