"""Edits one unit twice over: as text, and as the tree that the edited text must parse to."""

import ast
from dataclasses import dataclass
from typing import NamedTuple

from devguard.linter.errors import SourceError
from devguard.linter.fix.statements import FUNCTIONS, Statement, first_row, meaning, statements
from devguard.linter.fix.style import Style
from devguard.linter.fix.verify import parse, verify
from devguard.linter.syntax.source import Source

# These comments speak about the line after them, so they move into the block with it.
_DIRECTIVES = ("#pyre-", "#pyrefly:", "#pylint:disable-next", "#pyright:", "#ty:")


class Place(NamedTuple):
    """The outermost statement that starts no earlier than one point and holds another."""

    after: tuple[int, int]  # a row and a column
    holds: tuple[int, int]


@dataclass
class Wrap:
    """Siblings to put in a `with`."""

    first: Statement
    last: Statement
    contexts: list[tuple[str, int]]  # any will do; each with where its tensor was bound

    @property
    def order(self) -> tuple[int, int, int]:
        node = self.first.node
        return first_row(node), node.col_offset, -(self.last.node.end_lineno or 0)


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
        self._statements = list(statements(self._tree))

    def statement(self, place: Place) -> Statement:
        after, held = (self._point(*each) for each in place)
        for each in self._statements:
            if after <= _start(each) and first_row(each.node) <= held[0] and held < _end(each):
                return each
        raise SourceError("the statement was not found", place.holds[0])

    def _point(self, row: int, column: int) -> tuple[int, int]:
        """As `ast` counts."""
        row -= self._offset
        return row, len(self.lines[row - 1][: column - 1].encode())

    def meaning(self, name: str, place: Place) -> str:
        return meaning(name, self.statement(place))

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
        assert isinstance(function, FUNCTIONS)
        indent = _indent(self.lines[function.lineno - 1])
        self._heads[self._above_directives(function.lineno - 1)] += (
            f"{indent}@{name}{self._newline}"
        )
        function.decorator_list.append(ast.parse(name, mode="eval").body)

    def _wrap(self, wrap: Wrap) -> None:
        first, lines, newline, step = wrap.first, self.lines, self._newline, self._step
        start, end = first_row(first.node) - 1, wrap.last.node.end_lineno or 0
        column = self._column(first.node) if start + 1 == first.node.lineno else 0
        opener, indent = lines[start][:column], _indent(lines[start])
        if opener.strip():  # `if ready: launch(...)`
            opener, indent = self._heads[start] + opener.rstrip() + newline, indent + step
            self._heads[start], lines[start] = "", indent + lines[start][column:]
        else:
            parent = first.parent and first.parent.node
            opener, outer = "", _indent(lines[getattr(parent, "lineno", 1) - 1])
            if indent.startswith(outer) and indent != outer:
                step = indent.removeprefix(outer)
            start = self._above_directives(start)
        for row in range(start, end):
            heads = self._heads[row].split(newline)
            self._heads[row] = newline.join(_deeper(each, indent, step) for each in heads)
            if not self._in_string[row]:
                lines[row] = _deeper(lines[row], indent, step)
        context = wrap.contexts[0][0]
        self._heads[start] = opener + self._header(context, indent, step) + self._heads[start]
        self._wrap_tree(wrap, context)

    def _wrap_tree(self, wrap: Wrap, context: str) -> None:
        """An inner `with` may stand in the place of the first or the last statement by now."""
        block, first, last = wrap.first.block, wrap.first.node, wrap.last.node
        start = (first.lineno, first.col_offset)
        inside = [
            number
            for number, node in enumerate(block)
            if start <= (node.lineno, node.col_offset) <= (last.lineno, last.col_offset)
        ]
        nodes = block[inside[0] : inside[-1] + 1]
        item = ast.withitem(ast.parse(context, mode="eval").body, None)
        block[inside[0] : inside[-1] + 1] = [
            ast.copy_location(ast.With([item], nodes, None), first)
        ]

    def _header(self, context: str, indent: str, step: str) -> str:
        """Too long a line is broken at its last brackets, as ruff and black would."""
        line, newline = f"{indent}with {context}:", self._newline
        call = ast.parse(context, mode="eval").body
        if len(line) <= self._style.line_length or not isinstance(call, ast.Call):
            return line + newline
        given = ast.get_source_segment(context, call.args[0]) or ""
        function = context.removesuffix(f"({given})")
        return newline.join([f"{indent}with {function}(", indent + step + given, f"{indent}):", ""])


def _merged(wraps: list[Wrap]) -> list[Wrap]:
    """Outer ones first. Those that touch or overlap share a `with` if they share a tensor."""
    done: list[Wrap] = []
    for wrap in sorted(wraps, key=lambda each: each.order):
        for other in reversed(done):
            shared = [each for each in other.contexts if each in wrap.contexts]
            is_sibling = other.first.block is wrap.first.block
            gap = wrap.first.position - other.last.position if is_sibling else 2
            is_inside = _start(wrap.last) <= _end(other.last)
            if not is_inside and (gap < 1 or (shared and gap == 1)):
                other.last, is_inside = wrap.last, True
            if is_inside and shared:
                other.contexts = shared
                break
            if is_inside:
                done.append(wrap)
                break
        else:
            done.append(wrap)
    return done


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
