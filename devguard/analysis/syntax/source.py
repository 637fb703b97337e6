"""A file's text, with a copy in which strings and comments are masked, and positions in both."""

import re
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from keyword import iskeyword
from typing import NamedTuple

from devguard.errors import SourceError

_STRING_OR_COMMENT = re.compile(
    r"(#[^\n]*"
    r'|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    r"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    r'|"(?!"")[^"\\\n]*(?:\\.[^"\\\n]*)*"'
    r"|'(?!'')[^'\\\n]*(?:\\.[^'\\\n]*)*'"
    r"""|"|')""",  # a lone quote opens a string that never ends
    re.DOTALL,
)
_FORMAT_PREFIX = re.compile(r"(?<!\w)(?:[ft]r?|r[ft])$", re.IGNORECASE)
_BRACKET = re.compile(r"[()\[\]{}]")
_AS_PARENS = str.maketrans("[]{}", "()()")


class Span(NamedTuple):
    """Rows and columns count from 1, columns in characters. The end is exclusive."""

    row: int
    column: int
    end_row: int
    end_column: int
    line: str


class Source:
    """`masked` is as long as `text`: strings become runs of `"`, and comments blanks."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.parts = _STRING_OR_COMMENT.split(text)
        if _needs_care(self.parts):
            self.parts = self._split_with_care()
        parts = self.parts.copy()
        parts[1::2] = [(" " if part[0] == "#" else '"') * len(part) for part in parts[1::2]]
        self.masked = "".join(parts).replace("\\\n", "  ")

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
        starts = accumulate(map(len, self.parts), initial=0)
        pairs = list(zip(starts, self.parts, strict=False))[1::2]
        return [(start, part) for start, part in pairs if part[0] == "#"]

    @cached_property
    def _parens(self) -> str:
        return self.masked.translate(_AS_PARENS)

    def depth(self, start: int, end: int) -> int:
        """How many more brackets open than close in this range."""
        return self._parens.count("(", start, end) - self._parens.count(")", start, end)

    @cached_property
    def _line_starts(self) -> list[int]:
        return list(accumulate([len(line) + 1 for line in self.text.split("\n")], initial=0))

    def row(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def offset(self, row: int) -> int:
        return self._line_starts[row - 1]

    def span(self, start: int, end: int) -> Span:
        starts, row, end_row = self._line_starts, self.row(start), self.row(end)
        line = self.text[starts[row - 1] : starts[row] - 1]
        return Span(row, start - starts[row - 1] + 1, end_row, end - starts[end_row - 1] + 1, line)

    def opening(self, closer: int) -> int:
        """The offset of the bracket that the one at `closer` closes."""
        at = self._parens.rfind("(", 0, closer)
        depth = self.depth(at, closer + 1)
        while depth and at > 0:
            at, after = self._parens.rfind("(", 0, at), at
            depth += self.depth(at, after)
        return max(at, 0)

    def closing(self, opener: int) -> int:
        """The offset just past the bracket that closes the one at `opener`."""
        depth = 0
        for bracket in _BRACKET.finditer(self.masked, opener):
            depth += 1 if bracket[0] in "([{" else -1
            if not depth:
                return bracket.end()
        return len(self.masked)

    def call_start(self, paren: int) -> int:
        """Where `a.b[c](` starts, given the offset of its parenthesis."""
        masked, start, at = self.masked, paren, paren
        while True:
            at = self._skip_blanks(at, lines=masked[start] == ".")
            if at and masked[at - 1] in ")]}":
                start = at = self.opening(at - 1)
                continue
            end = at
            while at and (masked[at - 1].isalnum() or masked[at - 1] in '_"'):
                at -= 1
            if at == end or iskeyword(masked[at:end]):
                return start
            start, at = at, self._skip_blanks(at, lines=False)
            if not at or masked[at - 1] != ".":
                return start
            start = at = at - 1

    def statement_start(self, offset: int) -> int:
        """Where the statement starts, given an offset in it that is outside brackets."""
        masked, at = self.masked, offset
        while at and masked[at - 1] not in "\n;":
            at = self.opening(at - 1) if masked[at - 1] in ")]}" else at - 1
        return offset - len(masked[at:offset].lstrip())

    def _skip_blanks(self, at: int, lines: bool) -> int:
        blanks = " \t\n" if lines else " \t"
        while at and self.masked[at - 1] in blanks:
            at -= 1
        return at


def _needs_care(parts: list[str]) -> bool:
    """Whether a string is cut short: unclosed, or an f-string that reuses its own quote."""
    return any(
        part in ('"', "'")
        or (part.count("{") > part.count("}") and _FORMAT_PREFIX.search(before[-3:]))
        for before, part in zip(parts[::2], parts[1::2], strict=False)
        if "{" in part or len(part) == 1
    )


def _token_end(text: str, found: re.Match[str]) -> int:
    start = found.start()
    if text[start] == "#" or not _FORMAT_PREFIX.search(text[max(start - 3, 0) : start]):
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
