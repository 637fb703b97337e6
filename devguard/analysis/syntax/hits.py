"""Searches of a file's raw text, so that most files are never masked or outlined.

Each search may over-report, since libcst judges what it finds, but must never miss.
"""

import re
from collections.abc import Container, Iterable, Iterator
from functools import cache

from devguard.analysis.syntax.source import find_word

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
_KERNEL_RUN = ("grid=", "grid =", "packed_metadata", "triton.compile")
_FILLS_ATTRIBUTE = re.compile(r"None:\n\s*((?!self\.)\w+\.\w+) = ")
_ADDS_ATTRIBUTE = re.compile(r"hasattr\(.*\):\n\s*((?!self\.)\w+\.\w+) = ")
_DEF = re.compile(r"([ \t]*)(?:async )?def ")
_STREAM_STORE = re.compile(r"[ \t]*(?:\w+\.\w+[^=(]*|def .*|\w+: [^=]+)=|\S")


def line_before(text: str, at: int) -> str:
    return text[text.rfind("\n", 0, at) + 1 : at]


def _matches(pattern: str | re.Pattern[str], text: str, rare: str) -> Iterable[re.Match[str]]:
    """A plain search rules a file out three times sooner than a pattern does."""
    return re.finditer(pattern, text) if rare in text else ()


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
    functions = Functions(text)
    is_about_kernels = cache(lambda body: any(sign in body for sign in _KERNEL_RUN))
    for found in re.finditer(r"\.run\(", text) if is_about_kernels(text) else ():
        if is_about_kernels(functions.at(found.start()) or text):
            yield found.start()


def bound_grids(text: str) -> Iterator[int]:
    """`go = kernel[grid]`, to be called later."""
    for found in _BOUND.finditer(text):
        if _HANDS_ON.search(text, max(found.start() - 80, 0), found.start()):
            yield found.start()


def picked_and_called(text: str) -> Iterator[int]:
    """`go = kernel[blocks]`, where `go(...)` follows."""
    for found in _PICKED.finditer(text) if "triton" in text or "_kernel[" in text else ():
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
            body = Functions(text).at(text.find("def ", at) + len("def "), is_header=True)
            if (_PICKS_DEVICE.search(body) and "property" not in decorator) or any(
                word in body for word in words
            ):
                yield at


def filled_caches(text: str, imported: Container[str], words: list[str]) -> Iterator[int]:
    """Stores that outlive a call and are tested first, where a tensor is made or a word used."""
    functions = Functions(text)
    top_level = cache(lambda: {*_TOP_LEVEL.findall("\n" + text), *_defaulted(text)})
    binds = cache(lambda body: _MAKES_TENSOR.search(body) or any(word in body for word in words))
    is_tested = cache(_is_tested)
    for at, owner in _stores(text):
        root, _, attribute = owner.partition(".")
        if root == "self":
            is_shared = bool(CACHE_NAME.search(attribute))
        else:
            is_shared = (
                root == "cls"
                or text.startswith("global", at)
                or root in imported
                or root in top_level()
            )
        body = functions.at(at) if is_shared and attribute != "environ" else ""
        if binds(body) and is_tested(owner.rpartition(".")[2], body):
            yield at


def top_level_users(text: str, word: str) -> Iterator[str]:
    """The top-level functions that call this."""
    for at in find_word(text, word):
        if found := re.match(r"def (\w+)", Functions(text).at(at)):
            yield found[1]


def _defaulted(text: str) -> list[str]:
    """Parameters like `cache={}`."""
    return re.findall(
        r"(\w+)=\{\}",
        "\n".join(line_before(text, m.end()) for m in _matches(r"=\{\}", text, "={}")),
    )


def _stores(text: str) -> Iterator[tuple[int, str]]:
    for found in _KEYED_STORE.finditer(text):
        line = line_before(text, found.start()).lstrip()
        line = line.rpartition(": ")[2] if line.startswith(("if ", "else")) else line
        head, bracket, _ = line.partition("[")
        if bracket and ":" not in line and not _NOT_BOUND.match(text, found.end()):
            yield found.start(), head.partition(".setdefault(")[0].rpartition("= ")[2].strip()
    for found in _matches(r"setdefault\(", text, "setdefault"):
        if owner := _OWNER.search(line_before(text, found.start() - 1)):
            yield found.start(), owner[0]
    for found in _matches(r"global ([\w, ]+)", text, "global "):
        if not line_before(text, found.start()).strip():
            yield from ((found.start(), name) for name in found[1].replace(",", " ").split())
    for found in (*_FILLS_ATTRIBUTE.finditer(text), *_matches(_ADDS_ATTRIBUTE, text, "hasattr")):
        if (
            found[1].partition(".")[2]
            in line_before(text, found.start()) + found[0].partition("\n")[0]
        ):
            yield found.start(1), found[1]


def _is_tested(name: str, body: str) -> bool:
    """Whether the name is looked up, or stands in a condition."""
    lines = (line_before(body, at) + body[at : at + len(name) + 5] for at in find_word(body, name))
    return any(
        sign in body for sign in ("KeyError", f"{name}.setdefault", f'"{name}"', f"'{name}'")
    ) or any(_TEST.search(line) for line in lines)


def kept_streams(text: str, word: str, may_launch: bool) -> Iterator[int]:
    """Reads of a stream outside any function, or straight into an attribute or a default."""
    for at in find_word(text, word):
        line = line_before(text, at)
        if line.lstrip().startswith("self."):
            yield from [at] * (may_launch and "=" in line)
        elif _STREAM_STORE.match(line) or not Functions(text).at(at):
            yield at


class Functions:
    """Finds the text of the innermost function round an offset, going by indentation."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._last = range(0), ""  # so that many hits in one function share one search and string

    def at(self, at: int, is_header: bool = False) -> str:
        text = self._text
        if at in self._last[0] and not is_header:
            return self._last[1]
        line = line_before(text, at + 1)
        indent, before = len(line) - len(line.lstrip()) + is_header, at
        while indent and (before := text.rfind("def ", 0, before)) >= 0:
            start = text.rfind("\n", 0, before) + 1
            header = _DEF.match(text, start)
            if header and len(header[1]) < indent:
                found = _ending(len(header[1])).search(text, before)
                end = found.start() if found else len(text)
                if end >= at:
                    self._last = range(start, end), text[start:end]
                    return self._last[1]
                indent = len(header[1])
        return ""


@cache
def _ending(indent: int) -> re.Pattern[str]:
    return re.compile(rf"\n[ \t]{{0,{indent}}}(?:def |class |@|async |\w+ = )")
