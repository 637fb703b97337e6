"""Prepares a unit's text for libcst, whose time goes into building several nodes for each word.

Three rewrites, all understood by the visitor:

- libcst's position metadata costs three times the parse. It keeps all whitespace, though, so each
  call's `(` and each `=` gets its number in front of it, in binary, as blanks and tabs.
- Half of a launching function is plain arguments or parameters, such as `x.stride(0),`
  and `n: int = 1,`. Each run of them is folded into one name.
- Much of the rest asserts, or works out sizes. Each run of such statements is folded too, keeping
  only the names that it binds and the attributes that it reads.
"""

import re
from collections.abc import Iterator
from keyword import iskeyword

from devguard.analysis.syntax.source import Source

Edit = tuple[int, int, str]
_FOLDED = "_devguard_run_"

_MARKED = re.compile(r"\(|=(?<=[\w)\]\s]=)(?!=)")
_TO_BLANKS = str.maketrans("01", " \t")
_TO_DIGITS = str.maketrans(" \t", "01")

_NAME = r"[A-Za-z_]\w*"
_ANNOTATION = r"[\w.]+(?:\[[\w.]+\])?(?: \| [\w.]+)*"
_SIZE = r"(?:(?<=\.stride)|(?<=\.size))\(-?\d\)|(?<=\.shape)\[-?\d\]"
_VALUE = rf"\d+|{_NAME}(?:\.{_NAME})*(?:{_SIZE})?"
_ITEM = rf"(?:{_NAME}(?: ?= ?(?:{_VALUE})|: {_ANNOTATION}(?: = (?:{_VALUE}))?)|{_VALUE})"
_ITEM_LINES = re.compile(rf"\n(?<=[(,]\n)((?:[ \t]*{_ITEM},(?: {_ITEM},)* *\n){{2,}})", re.ASCII)
_ITEM_LIST = re.compile(rf"\((?<=\w\()\s*({_ITEM}(?:, {_ITEM})+)\s*\)", re.ASCII)
_BLANK_LINES = re.compile(r"\n(?: *\n)+")
_CALLEE = re.compile(r"[\w)\]]\($")

_DULL = re.compile(
    r"\n([ \t]+)(?=\w)(?:assert[ (]|(raise [\w.]+\()|(\w+(?:, \w+)*) = "
    r"(?:(?:triton\.)?(?:cdiv|next_power_of_2)\(|(?:min|max|len)\(|\*?\w+\.(?:shape|stride\(|size\(|numel\()))"
)
_CALL_NAME = re.compile(r"(\w+|[)\]]) ?\(")
_SIZE_CALLS = {
    *("assert", "and", "or", "not", "in", "isinstance", "min", "max", "len", "cdiv"),
    *("next_power_of_2", "stride", "size", "numel", "dim", "is_contiguous", "element_size"),
}
_NOT_DULL = re.compile(r"dev|cuda|index|rank|;|:=|\b(?:lambda|yield|await|for)\b")
_READ = re.compile(r"(?<![\w.])[A-Za-z_]\w*\.\w+")


class Marked:
    """`text` is ready for libcst. `masked` is the mask of the text before the rewrites."""

    def __init__(self, source: Source, text: str, masked: str, start: int) -> None:
        self.original = text
        self._runs: list[list[str]] = []
        blanks = [(found.start(), found.end(), "\n") for found in _BLANK_LINES.finditer(masked)]
        folds = sorted(
            [*self._items(source, masked, start), *self._statements(source, masked, start), *blanks]
        )
        cuts, edits, done = list[int](), list[Edit](), 0
        for fold in (*folds, (len(text), len(text), "")):
            if fold[0] >= done:
                cuts += [
                    found.start()
                    for found in _MARKED.finditer(masked, done, fold[0])
                    if masked[found.start() - 1] not in " \t\n"
                    or _is_inside_line(source, start + found.start())
                ]
                edits.append(fold)
                done = fold[1]
        self._offsets = [start, *(start + cut for cut in cuts)]
        self._width = width = len(cuts).bit_length()
        edits += [
            (cut, cut, f"{n:0{width}b}".translate(_TO_BLANKS)) for n, cut in enumerate(cuts, 1)
        ]
        pieces, done = [], 0
        for begin, end, new in sorted(edits):
            pieces += [text[done:begin], new]
            done = end
        self.text = "".join(pieces)

    def _name(self, items: list[str]) -> str:
        self._runs.append(items)
        return f"{_FOLDED}{len(self._runs) - 1}"

    def _items(self, source: Source, masked: str, start: int) -> Iterator[Edit]:
        for found in (*_ITEM_LINES.finditer(masked), *_ITEM_LIST.finditer(masked)):
            if _is_in_call(source, start + found.start(1)):
                items = [item.strip() for item in found[1].rstrip(", \n").split(",")]
                # With a keyword or a default it must stay one, to be valid where it stands.
                yield *found.span(1), self._name(items) + "=0" * ("=" in items[0]) + ","

    def _statements(self, source: Source, masked: str, start: int) -> Iterator[Edit]:
        """`a=` stands for a name that gets a number, and `a.b` for an attribute that is read."""
        runs: list[tuple[int, int, str, list[str]]] = []
        for found in _DULL.finditer(masked):
            begin, end = found.end(1), masked.find("\n", found.end()) % (len(masked) + 1)
            while source.depth(start + begin, start + end) > 0 and end < len(masked):
                end = masked.find("\n", end + 1) % (len(masked) + 1)
            text = masked[begin:end]
            checked = start + runs[-1][1] if runs else start
            if found[2]:
                yield begin, end, "raise"
            elif _is_dull(text) and not (found[3] and source.depth(checked, start + begin)):
                items = [] if " or " in text or " if " in text else _READ.findall(text)
                items += [name + "=" for name in (found[3] or "").replace(",", " ").split()]
                if runs and runs[-1][2] == found[1] and not masked[runs[-1][1] : begin].strip():
                    begin, _, _, earlier = runs.pop()
                    items = earlier + items
                runs.append((begin, end, found[1], items))
        yield from ((begin, end, self._name(items)) for begin, end, _, items in runs)

    def unfold(self, name: str) -> list[str]:
        """The items that this name stands for, if it is a folded run."""
        return self._runs[int(name[len(_FOLDED) :])] if name.startswith(_FOLDED) else []

    def offset(self, whitespace: object) -> int:
        """The offset in the file of the token after this whitespace node."""
        last_line = getattr(whitespace, "last_line", whitespace)
        digits = getattr(last_line, "value", "")[-self._width :].translate(_TO_DIGITS)
        number = int(digits, 2) if digits.isdigit() else 0
        return self._offsets[number if number < len(self._offsets) else 0]


def _is_inside_line(source: Source, offset: int) -> bool:
    """False where more blanks would change a statement's indent."""
    masked = source.masked
    start = masked.rfind("\n", 0, offset) + 1
    return bool(masked[start:offset].strip()) or source.continues(start)


def _is_dull(statement: str) -> bool:
    """It calls nothing of the project's, and says nothing of devices."""
    if _NOT_DULL.search(statement.replace(".is_cuda", "")):
        return False
    return _SIZE_CALLS.issuperset(_CALL_NAME.findall(statement))


def _is_in_call(source: Source, offset: int) -> bool:
    """Whether the offset is directly between the parentheses of a call or a `def`."""
    masked, opener = source.masked, source.enclosing(offset)
    words = masked[max(opener - 200, 0) : opener + 1].split()[-2:]
    return bool(_CALLEE.search(words[-1])) and words[0] != "class" and not iskeyword(words[-1][:-1])
