"""Edits one unit twice over: as text, and as the tree that the edited text must parse to."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from devguard.linter.errors import SourceError
from devguard.linter.fix.style import Style
from devguard.linter.fix.verify import parse, verify
from devguard.linter.syntax.source import Source

# These comments speak about the line after them, so they move into the block with it.
_DIRECTIVES = ("#pyre-", "#pyrefly:", "#pylint:disable-next", "#pyright:", "#ty:")
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Place(NamedTuple):
    """The outermost statement that starts no earlier than one point and holds another."""

    after: tuple[int, int]  # a row and a column
    holds: tuple[int, int]


class Statement(NamedTuple):
    node: ast.stmt
    block: list[ast.stmt]  # itself and its siblings
    parent: ast.AST


@dataclass
class Wrap:
    """Siblings to put in a `with`."""

    first: Statement
    last: Statement
    context: str
    bound_at: int  # tells apart the values that its tensor's name holds


class UnitEditor:
    """`lines` keep their own line ends. A new line is put in front of an old one, in its item."""

    def __init__(self, lines: list[str], first: int, step: str, newline: str, style: Style) -> None:
        self._indented = lines[0][:1] in " \t"
        self.lines = [f"if 1:{newline}"] * self._indented + lines
        self._heads = [""] * len(self.lines)
        self._offset = first - 1 - self._indented
        self._step, self._newline, self._style = step, newline, style
        self._before = "".join(self.lines)
        self._tree = parse(self._before)
        self._in_string = _starts_in_string(self.lines)
        self._statements = list(_statements(self._tree))

    def statement(self, place: Place) -> Statement:
        after, held = (self._point(*each) for each in place)
        for each in self._statements:
            if after <= _start(each) and _first_row(each.node) <= held[0] and held < _end(each):
                return each
        raise SourceError("the statement was not found", place.holds[0])

    def _point(self, row: int, column: int) -> tuple[int, int]:
        """As `ast` counts."""
        row -= self._offset
        return row, len(self.lines[row - 1][: column - 1].encode())

    def apply(self, wraps: list[Wrap], decorators: dict[Place, str]) -> list[str]:
        """The edited lines, once verified."""
        for function, name in {self.statement(p).node: n for p, n in decorators.items()}.items():
            self._decorate(function, name)
        for wrap in reversed(_merged(wraps)):  # inner ones first
            self._wrap(wrap)
        lines = [head + line for head, line in zip(self._heads, self.lines, strict=True)]
        verify(self._tree, self._before, "".join(lines))
        return lines[self._indented :]

    def _column(self, node: ast.stmt) -> int:
        """`ast` counts UTF-8 bytes."""
        return len(self.lines[node.lineno - 1].encode()[: node.col_offset].decode())

    def _above_directives(self, row: int) -> int:
        while row and not self._in_string[row - 1] and _is_directive(self.lines[row - 1]):
            row -= 1
        return row

    def _decorate(self, function: ast.stmt, name: str) -> None:
        """Innermost, so that the other decorators are given a plain function, as before."""
        assert isinstance(function, ast.FunctionDef)
        indent = _indent(self.lines[function.lineno - 1])
        self._heads[self._above_directives(function.lineno - 1)] += (
            f"{indent}@{name}{self._newline}"
        )
        function.decorator_list.append(ast.parse(name, mode="eval").body)

    def _wrap(self, wrap: Wrap) -> None:
        first, lines, newline, step = wrap.first, self.lines, self._newline, self._step
        start, end = _first_row(first.node) - 1, wrap.last.node.end_lineno or 0
        column = self._column(first.node) if start + 1 == first.node.lineno else 0
        opener, indent = lines[start][:column], _indent(lines[start])
        if opener.strip():  # `if ready: launch(...)`
            opener, indent = self._heads[start] + opener.rstrip() + newline, indent + step
            self._heads[start], lines[start] = "", indent + lines[start][column:]
        else:
            opener, outer = "", _indent(lines[getattr(first.parent, "lineno", 1) - 1])
            if indent.startswith(outer) and indent != outer:
                step = indent.removeprefix(outer)
            start = self._above_directives(start)
        for row in range(start, end):
            heads = self._heads[row].split(newline)
            self._heads[row] = newline.join(_deeper(each, indent, step) for each in heads)
            if not self._in_string[row]:
                lines[row] = _deeper(lines[row], indent, step)
        self._heads[start] = opener + self._header(wrap.context, indent, step) + self._heads[start]
        _wrap_tree(wrap)

    def _header(self, context: str, indent: str, step: str) -> str:
        """Too long a line is broken at its last brackets, as ruff and black would."""
        line, newline = f"{indent}with {context}:", self._newline
        call = ast.parse(context, mode="eval").body
        if len(line) <= self._style.line_length or not isinstance(call, ast.Call):
            return line + newline
        given = ast.get_source_segment(context, call.args[0]) or ""
        function = context.removesuffix(f"({given})")
        return newline.join([f"{indent}with {function}(", indent + step + given, f"{indent}):", ""])


def _wrap_tree(wrap: Wrap) -> None:
    """An inner `with` may stand in the place of the first or the last statement by now."""
    block, start, end = wrap.first.block, _start(wrap.first), _start(wrap.last)
    inside = [each for each in block if start <= (each.lineno, each.col_offset) <= end]
    item = ast.withitem(ast.parse(wrap.context, mode="eval").body)
    at = block.index(inside[0])
    block[at : at + len(inside)] = [ast.copy_location(ast.With([item], inside), inside[0])]


def _merged(wraps: list[Wrap]) -> list[Wrap]:
    """Outer ones first. Those that touch or overlap share a `with` if they share a tensor."""
    done: list[Wrap] = []
    around: list[Wrap] = []
    for wrap in sorted(wraps, key=lambda each: (_start(each.first), -_end(each.last)[0])):
        while around and not _takes_in(around[-1], wrap):
            around.pop()
        if not around or not _is_alike(around[-1], wrap):
            done.append(wrap)
            around.append(wrap)
    return done


def _takes_in(outer: Wrap, wrap: Wrap) -> bool:
    """Whether `wrap` is inside `outer`, once that has grown to cover a sibling that it meets."""
    block = outer.first.block
    if block is wrap.first.block and _end(wrap.last) > _end(outer.last):
        gap = block.index(wrap.first.node) - block.index(outer.last.node)
        if gap < 1 or (gap == 1 and _is_alike(outer, wrap)):
            outer.last = wrap.last
    return _end(wrap.last) <= _end(outer.last)


def _is_alike(one: Wrap, other: Wrap) -> bool:
    return (one.context, one.bound_at) == (other.context, other.bound_at)


def _statements(tree: ast.AST) -> Iterator[Statement]:
    """Each comes before those inside it."""
    queue = [tree]
    for parent in queue:
        for block in (getattr(parent, name, []) for name in _BLOCKS):
            queue += block
            yield from (Statement(n, block, parent) for n in block if isinstance(n, ast.stmt))


def _first_row(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _start(statement: Statement) -> tuple[int, int]:
    return statement.node.lineno, statement.node.col_offset


def _end(statement: Statement) -> tuple[int, int]:
    return statement.node.end_lineno or 0, statement.node.end_col_offset or 0


def _deeper(line: str, indent: str, step: str) -> str:
    kept = len(indent) if line.startswith(indent) else 0
    return line[:kept] + step + line[kept:] if line.strip() else line


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t\f"))].rpartition("\f")[2]


def _is_directive(line: str) -> bool:
    return "".join(line.split()).startswith(_DIRECTIVES)


def _starts_in_string(lines: list[str]) -> list[bool]:
    """For each line, whether it goes on with a string from the line before."""
    plain = [line.rstrip("\r\n") + "\n" for line in lines]
    masked, found, offset = Source("".join(plain)).masked, [], 0
    for line in plain:
        found.append(offset > 0 and masked[offset - 1] in "\"'")
        offset += len(line)
    return found
