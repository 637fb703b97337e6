"""Prepares a unit's text for libcst, whose time goes into building a dozen nodes for each word.

Two rewrites, both undone by the visitor:

- libcst's position metadata costs three times the parse. It keeps all whitespace, though, so each
  call's `(` and each `=` gets its number in front of it, in binary, as blanks and tabs.
- Half of a launching function is lines of plain arguments or parameters, such as `x.stride(0),`
  and `n: int = 1,`. Each run of such lines is folded into one name.
"""

import re
from keyword import iskeyword

from devguard.analysis.syntax.source import Source

_MARKED = re.compile(r'[\w)\]"][ \t]*(?=\(|=(?!=))')
_TO_BLANKS = str.maketrans("01", " \t")
_TO_DIGITS = str.maketrans(" \t", "01")

_NAME = r"[A-Za-z_]\w*"
_ANNOTATION = r"[\w.]+(?:\[[\w.]+\])?(?: \| [\w.]+)*"
_VALUE = (
    rf"\d+|{_NAME}(?:\.{_NAME})*(?:(?:(?<=\.stride)|(?<=\.size))\(-?\d\)|(?<=\.shape)\[-?\d\])?"
)
_ITEM = rf"(?:{_NAME}(?:: {_ANNOTATION})? ?= ?(?:{_VALUE})|{_NAME}: {_ANNOTATION}|{_VALUE})"
_RUN = re.compile(rf"(?<=[(,])(?: *\n[ \t]*{_ITEM},(?: {_ITEM},)*(?= *\n)){{2,}}", re.ASCII)
_CALLEE = re.compile(r"(?:(class )?\b(\w+)|[)\]])$")
_FOLDED = "_devguard_run_"


class Marked:
    """`text` is ready for libcst. `masked` is the mask of the text before the rewrites."""

    def __init__(self, source: Source, text: str, masked: str, start: int) -> None:
        self.original = text
        self._runs: list[list[str]] = []
        edits = [
            (found.start(), found.end(), self._fold(found[0]))
            for found in _RUN.finditer(masked)
            if _is_in_call(source, start + found.start())
        ]
        cuts = [
            found.end()
            for begin, end in zip(
                [0, *(e[1] for e in edits)], [*(e[0] for e in edits), len(text)], strict=True
            )
            for found in _MARKED.finditer(masked, begin, end)
        ]
        self._offsets = [start, *(start + cut for cut in cuts)]
        self._width = len(cuts).bit_length()
        for number, cut in enumerate(cuts, 1):
            edits.append((cut, cut, f"{number:0{self._width}b}".translate(_TO_BLANKS)))
        pieces, done = [], 0
        for begin, end, new in sorted(edits):
            pieces += [text[done:begin], new]
            done = end
        self.text = "".join(pieces) + text[done:]

    def _fold(self, run: str) -> str:
        items = [item.strip() for item in run.split(",")[:-1]]
        self._runs.append(items)
        # With a keyword or a default it must stay one, to be valid where it stands.
        return f"{_FOLDED}{len(self._runs) - 1}{'=0' if '=' in items[0] else ''},"

    def unfold(self, name: str) -> list[str]:
        """The items that this name stands for, if it is a folded run."""
        return self._runs[int(name[len(_FOLDED) :])] if name.startswith(_FOLDED) else []

    def offset(self, whitespace: object) -> int:
        """The offset in the file of the token after this whitespace node."""
        last_line = getattr(whitespace, "last_line", whitespace)
        digits = getattr(last_line, "value", "")[-self._width :].translate(_TO_DIGITS)
        number = int(digits, 2) if digits.isdigit() else 0
        return self._offsets[number if number < len(self._offsets) else 0]


def _is_in_call(source: Source, offset: int) -> bool:
    """Whether the offset is directly between the parentheses of a call or a `def`."""
    opener = source.enclosing(offset)
    callee = _CALLEE.search(source.masked, max(opener - 100, 0), opener)
    if (
        source.masked[opener] != "("
        or not callee
        or source.masked.find("lambda", opener, offset) >= 0
        and ":" not in source.masked[source.masked.rfind("lambda", opener, offset) : offset]
    ):
        return False
    return not callee[1] and not iskeyword(callee[2] or "")
