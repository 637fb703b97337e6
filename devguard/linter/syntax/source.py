"""A file's text, with a copy in which strings and comments are masked, and positions in both."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from io import BytesIO
from itertools import accumulate
from tokenize import detect_encoding

from devguard.linter.errors import SourceError
from devguard.linter.findings import Span

_STRING_OR_COMMENT = re.compile(
    r"(#[^\n]*"
    r'|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    r"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    r'|"(?!"")[^"\\\n]*(?:\\.[^"\\\n]*)*"'
    r"|'(?!'')[^'\\\n]*(?:\\.[^'\\\n]*)*'"
    r"""|"|')""",  # a lone quote opens a string that never ends
    re.DOTALL,
)
_OPERAND = re.compile(r"""[\w"'(\[{]""")
WORD = re.compile(r"(?<!\w)\w+")
_IMPORT_LIST = re.compile(r"import(?<!\wimport)\b[ \t]*(?:\([\w\s,]*|[\w \t,.]*)")
_AS_PARENS = str.maketrans("[]{}", "()()")


def with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def encoding_of(data: bytes) -> str:
    return detect_encoding(BytesIO(with_lf(data)).readline)[0]


def decode(data: bytes) -> str:
    if b"\0" in data:
        raise SourceError("cannot decode: it has null bytes, as UTF-16 does; save it as UTF-8")
    try:
        return with_lf(data).decode(encoding_of(data))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise SourceError(f"cannot decode: {error}") from None


class Source:
    """`masked` is as long as `text`.

    Comments become blanks. A string becomes a run of `"`, or of `'` if it may hold code.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._last_row = 0, 1
        parts = self._split()
        parts[1::2] = [
            (" " if part[0] == "#" else "'" if "{" in part else '"') * len(part)
            for part in parts[1::2]
        ]
        self.masked = "".join(parts).replace("\\\n", "  ")

    def _split(self) -> list[str]:
        """Code, then a string or comment, then code, and so on."""
        parts = _STRING_OR_COMMENT.split(self.text)
        return self._split_with_care() if _needs_care(parts) else parts

    def _split_with_care(self) -> list[str]:
        text, parts, done = self.text, [], 0
        while found := _STRING_OR_COMMENT.search(text, done):
            start, end = found.start(), _token_end(text, found)
            if end - start < 2 and text[start] != "#":
                raise SourceError("a string is never closed", self.row(start))
            parts += [text[done:start], text[start:end]]
            done = end
        return [*parts, text[done:]]

    def comments(self) -> list[tuple[int, str]]:
        parts = self._split()
        starts = accumulate(map(len, parts), initial=0)
        pairs = list(zip(starts, parts, strict=False))[1::2]
        return [(start, part) for start, part in pairs if part[0] == "#"]

    def is_code(self, offset: int) -> bool:
        return self.masked[offset] not in ' "'

    def occurrences(self, word: str, start: int = 0, end: int | None = None) -> Iterator[int]:
        """Where the whole word stands in code."""
        at = self.text.find(word, start, end) if word else -1
        while at >= 0:
            found = WORD.match(self.text, at)
            if found and found.end() == at + len(word) and self.is_code(at):
                yield at
            at = self.text.find(word, at + len(word), end)

    @cached_property
    def parens(self) -> str:
        """The mask, with every kind of bracket written as a parenthesis."""
        return self.masked.translate(_AS_PARENS)

    @cached_property
    def _import_lists(self) -> list[int]:
        return [at for found in _IMPORT_LIST.finditer(self.masked) for at in found.span()]

    def is_imported(self, offset: int) -> bool:
        """Whether the word at this offset is listed in an `import`."""
        return bisect_right(self._import_lists, offset) % 2 == 1

    def depth(self, start: int, end: int) -> int:
        """How many more brackets open than close in this range."""
        return self.parens.count("(", start, end) - self.parens.count(")", start, end)

    def closing(self, opener: int) -> int:
        """The offset just past the bracket that closes the one at `opener`."""
        at, depth = opener, 0
        while (end := self.parens.find(")", at) + 1) > 0:
            at, depth = end, depth + self.parens.count("(", at, end) - 1
            if not depth:
                return at
        return len(self.masked)

    def row(self, offset: int) -> int:
        # Counted from the last offset asked for, which is seldom far away.
        last, row = self._last_row
        row += self.text.count("\n", last, offset) - self.text.count("\n", offset, last)
        self._last_row = offset, row
        return row

    def operand_at(self, offset: int) -> int:
        """Past the blanks, commas and operators that precede an expression or a statement."""
        found = _OPERAND.search(self.masked, offset)
        return found.start() if found else offset

    def span(self, start: int, end: int) -> Span:
        text = self.text
        first, last = text.rfind("\n", 0, start), text.rfind("\n", 0, end)
        line = text[first + 1 : text.find("\n", start) % (len(text) + 1)]
        return Span(self.row(start), start - first, self.row(end), end - last, line)


def _is_format(before: str) -> bool:
    """Whether the text before a quote ends in the prefix of an f-string or a t-string."""
    prefix = WORD.findall(before + "_")[-1][:-1]
    return prefix.lower() in ("f", "t", "fr", "tr", "rf", "rt")


def _needs_care(parts: list[str]) -> bool:
    """Whether a string is cut short: unclosed, or an f-string that reuses its own quote."""
    return any(
        part in ('"', "'") or (part.count("{") > part.count("}") and _is_format(before[-3:]))
        for before, part in zip(parts[::2], parts[1::2], strict=False)
        if "{" in part or len(part) == 1
    )


def _token_end(text: str, found: re.Match[str]) -> int:
    start = found.start()
    if text[start] == "#" or not _is_format(text[max(start - 3, 0) : start]):
        return found.end()
    quote = text[start] * (3 if text.startswith(text[start] * 3, start) else 1)
    at = start + len(quote)
    while at < len(text) and (len(quote) == 3 or text[at] != "\n"):
        if text.startswith(quote, at):
            return at + len(quote)
        if text.startswith("{{", at) or (text[at] == "\\" and text[at + 1 : at + 2] != "{"):
            at += 2
        else:
            at = _field_end(text, at + 1) if text[at] == "{" else at + 1
    return start + 1


def _field_end(text: str, at: int) -> int:
    """The offset past the `}` of an f-string's field. After its `:`, quotes are plain text."""
    depth, in_format = 0, False
    while at < len(text) and (text[at] != "}" or depth):
        if in_format:
            at = _field_end(text, at + 1) if text[at] == "{" else at + 1
        elif found := _STRING_OR_COMMENT.match(text, at):
            at = _token_end(text, found)
        else:
            in_format = text[at] == ":" and not depth
            depth += (text[at] in "([{") - (text[at] in ")]}")
            at += 1
    return at + 1
