"""A file's text, with a copy in which strings and comments are masked, and positions in both."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
_WHOLE_WORD = re.compile(r"(?<!\w)\w+")
_SEARCHES_PER_INDEX = 200  # indexing every word costs about as much as this many searches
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
        self._last_row = 0, 1
        self._searches = 0
        parts = self._split()
        parts[1::2] = [(" " if part[0] == "#" else '"') * len(part) for part in parts[1::2]]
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

    def occurrences(self, word: str) -> Iterable[int]:
        """Where the word stands in code."""
        self._searches += 1
        if self._searches < _SEARCHES_PER_INDEX:
            return find_word(self.masked, word)
        return self._words.get(word, ())

    @cached_property
    def _words(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for word in _WHOLE_WORD.finditer(self.masked):
            found[word[0]].append(word.start())
        return found

    @cached_property
    def _parens(self) -> str:
        return self.masked.translate(_AS_PARENS)

    def depth(self, start: int, end: int) -> int:
        """How many more brackets open than close in this range."""
        return self._parens.count("(", start, end) - self._parens.count(")", start, end)

    def row(self, offset: int) -> int:
        # Counted from the last offset asked for, which is seldom far away.
        last, row = self._last_row
        row += self.text.count("\n", last, offset) - self.text.count("\n", offset, last)
        self._last_row = offset, row
        return row

    def span(self, start: int, end: int) -> Span:
        text = self.text
        first, last = text.rfind("\n", 0, start), text.rfind("\n", 0, end)
        line = text[first + 1 : line_end(text, start)]
        return Span(self.row(start), start - first, self.row(end), end - last, line)

    def enclosing(self, offset: int) -> int:
        """The offset of the innermost bracket that is open at this one."""
        at, depth = offset, 0
        while depth < 1 and at > 0:
            at, after = max(self._parens.rfind("(", 0, at), 0), at
            depth += self.depth(at, after)
        return at

    def closing(self, opener: int) -> int:
        """The offset just past the bracket that closes the one at `opener`."""
        depth = 0
        for bracket in _BRACKET.finditer(self.masked, opener):
            depth += 1 if bracket[0] in "([{" else -1
            if not depth:
                return bracket.end()
        return len(self.masked)

    def continues(self, line_start: int) -> bool:
        """Whether this line goes on with an expression, inside brackets, from the line before."""
        end = self._skip_blanks(line_start, lines=True)
        if not end or not (self.masked[end - 1].isalnum() or self.masked[end - 1] in "_)]"):
            return False
        opener = self.enclosing(line_start)
        return self.depth(opener, line_start) > 0

    def call_start(self, paren: int) -> int:
        """Where `a.b[c](` starts, given the offset of its parenthesis."""
        masked, start, at = self.masked, paren, paren
        while True:
            at = self._skip_blanks(at, lines=False)
            if at and masked[at - 1] == "\n" and (masked[start] == "." or self.continues(at)):
                at = self._skip_blanks(at, lines=True)
            if at and masked[at - 1] in ")]}":
                start = at = self.enclosing(at - 1)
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
            at = self.enclosing(at - 1) if masked[at - 1] in ")]}" else at - 1
        return offset - len(masked[at:offset].lstrip())

    def _skip_blanks(self, at: int, lines: bool) -> int:
        blanks = " \t\n" if lines else " \t"
        while at and self.masked[at - 1] in blanks:
            at -= 1
        return at


def find_word(text: str, word: str) -> Iterator[int]:
    at = text.find(word)
    while at >= 0:
        found = _WHOLE_WORD.match(text, at)
        if found and found.end() == at + len(word):
            yield at
        at = text.find(word, at + len(word))


def line_end(text: str, at: int) -> int:
    return text.find("\n", at) % (len(text) + 1)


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
