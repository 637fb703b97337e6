"""Gives libcst's nodes their offsets in the file.

libcst's own position metadata costs three times the parse. It does keep all whitespace, though,
so before parsing each call's `(` and each `=` gets its number, in binary, as blanks and tabs.
"""

import re

_MARKED = re.compile(r'[\w)\]"][ \t]*(?=\(|=(?!=))')
_TO_BLANKS = str.maketrans("01", " \t")
_TO_DIGITS = str.maketrans(" \t", "01")


class Marked:
    """A piece of source that is ready for libcst, and the way back to its offsets."""

    def __init__(self, text: str, masked: str, start: int) -> None:
        cuts = [found.end() for found in _MARKED.finditer(masked)]
        self._offsets = [start + cut for cut in cuts]
        self._width = len(cuts).bit_length()
        self._start = start
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        self.text = pieces[0] + "".join(
            f"{number:0{self._width}b}".translate(_TO_BLANKS) + piece
            for number, piece in enumerate(pieces[1:], 1)
        )

    def offset(self, whitespace: object) -> int:
        """The offset of the token after this whitespace node."""
        last_line = getattr(whitespace, "last_line", whitespace)
        digits = getattr(last_line, "value", "")[-self._width :].translate(_TO_DIGITS)
        number = int(digits, 2) if digits.isdigit() else 0
        return self._offsets[number - 1] if 0 < number <= len(self._offsets) else self._start
