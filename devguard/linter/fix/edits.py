"""Edits one unit twice over: as text, and as the tree that the edited text must parse to."""

import ast
import re
from dataclasses import dataclass, field

from devguard.linter.errors import SourceError
from devguard.linter.findings import Finding
from devguard.linter.fix.guard_choice import Guard
from devguard.linter.fix.statements import Names, Statement, simple_statements
from devguard.linter.fix.verify import parse, verify
from devguard.linter.syntax.source import Source

# These comments speak about the line after them, so they move into the block with it.
_DIRECTIVE = re.compile(r"\s*#\s*(?:pyre-|pyrefly:|pylint: ?disable-next|pyright:|ty:)")


@dataclass
class _Block:
    statements: list[Statement] = field(default_factory=list)
    tensors: tuple[str, ...] = ()


class UnitEditor:
    """`lines` keep their own line ends. They are edited in place, and none is added or removed."""

    def __init__(self, lines: list[str], first_row: int, step: str, newline: str) -> None:
        self._indented = lines[0][:1] in " \t"
        self.lines = [f"if 1:{newline}"] * self._indented + lines
        self._offset = first_row - 1 - self._indented
        self._step, self._newline = step, newline
        self._before = "".join(self.lines)
        self._tree = parse(self._before)
        self._in_string = _starts_in_string(self.lines)
        self._by_row: dict[int, list[Statement]] = {}
        for each in simple_statements(self._tree):
            for row in range(each.node.lineno, (each.node.end_lineno or 0) + 1):
                self._by_row.setdefault(row, []).append(each)

    def meanings(self, name: str, findings: list[Finding]) -> set[str]:
        """What the name stands for where these findings are."""
        names = Names(name)
        return {names.meaning(self._statement(finding)) for finding in findings}

    def apply(self, findings: list[Finding], guard: Guard | None) -> list[str]:
        """The edited lines, once verified. Edits go from the end, so that positions stay true."""
        blocks = self._blocks([f for f in findings if f.fix and f.fix.action == "guard"])
        moves = [
            (self._call(f), f.fix.tensors[0]) for f in findings if f.fix and f.fix.action == "move"
        ]
        for call, tensor in sorted(moves, key=lambda move: _end(move[0]), reverse=True):
            self._move(call, f"{tensor}.device")
        if guard:
            for block in reversed(blocks):
                self._wrap(block, guard.on(block.tensors[0]))
        verify(self._tree, self._before, "".join(self.lines))
        return self.lines[self._indented :]

    def _column(self, row: int, offset: int) -> int:
        """`ast` counts UTF-8 bytes."""
        return len(self.lines[row - 1].encode()[:offset].decode())

    def _statement(self, finding: Finding) -> Statement:
        row, column = finding.span.row - self._offset, finding.span.column - 1
        for each in reversed(self._by_row.get(row, ())):
            if each.node.lineno < row or self._column(row, each.node.col_offset) <= column:
                return each
        raise SourceError("not fixed: the statement was not found", finding.span.row)

    def _call(self, finding: Finding) -> ast.Call:
        end = finding.span.end_row - self._offset, finding.span.end_column - 1
        for node in ast.walk(self._statement(finding).node):
            if isinstance(node, ast.Call) and (node.end_lineno, self._column(*_end(node))) == end:
                return node
        raise SourceError("not fixed: the call was not found", finding.span.row)

    def _blocks(self, findings: list[Finding]) -> list[_Block]:
        """Launches that follow one another share a block, as long as they share a tensor."""
        blocks: list[_Block] = []
        for finding in findings:
            statement, tensors = (
                self._statement(finding),
                finding.fix.tensors if finding.fix else (),
            )
            last = blocks[-1].statements[-1] if blocks else None
            if last and last.node is statement.node:
                continue
            if last and last.block is statement.block and last.position + 1 == statement.position:
                shared = [
                    t for t in blocks[-1].tensors if t in tensors and t not in _assigned(last.node)
                ]
                if shared:
                    blocks[-1].statements.append(statement)
                    blocks[-1].tensors = tuple(shared)
                    continue
            blocks.append(_Block([statement], tensors))
        return blocks

    def _replace(self, start: tuple[int, int], end: tuple[int, int], text: str) -> None:
        if start[0] != end[0]:
            raise SourceError(
                "not fixed: the device is written over several lines", start[0] + self._offset
            )
        line = self.lines[start[0] - 1]
        self.lines[start[0] - 1] = line[: self._column(*start)] + text + line[self._column(*end) :]

    def _move(self, call: ast.Call, device: str) -> None:
        value = ast.parse(device, mode="eval").body
        keyword = next((each for each in call.keywords if each.arg == "device"), None)
        if old := keyword.value if keyword else next(iter(call.args), None):
            self._replace((old.lineno, old.col_offset), _end(old), device)
            if keyword:
                keyword.value = value
            else:
                call.args[0] = value
        elif isinstance(call.func, ast.Attribute):
            row, offset = _end(call.func)
            self._replace((row, offset - len("cuda")), _end(call), f"to({device})")
            call.func.attr, call.args = "to", [value]

    def _wrap(self, block: _Block, context: str) -> None:
        first, lines, newline = block.statements[0], self.lines, self._newline
        start, end = first.node.lineno - 1, block.statements[-1].node.end_lineno or 0
        column = self._column(start + 1, first.node.col_offset)
        head, indent = lines[start][:column], _indent(lines[start])
        step = self._step
        if head.strip():  # `if ready: launch(...)`
            head, indent = head.rstrip() + newline, indent + step
            lines[start] = indent + lines[start][column:]
        else:
            head, outer = (
                "",
                _indent(lines[getattr(first.parent and first.parent.node, "lineno", 1) - 1]),
            )
            step = (
                indent.removeprefix(outer) if indent.startswith(outer) and indent != outer else step
            )
            while start and not self._in_string[start - 1] and _DIRECTIVE.match(lines[start - 1]):
                start -= 1
        for row in range(start, end):
            line = lines[row]
            if line.strip() and not self._in_string[row]:
                kept = len(indent) if line.startswith(indent) else 0
                lines[row] = line[:kept] + step + line[kept:]
        lines[start] = f"{head}{indent}with {context}:{newline}{lines[start]}"
        nodes = [each.node for each in block.statements]
        item = ast.withitem(ast.parse(context, mode="eval").body, None)
        first.block[first.position : first.position + len(nodes)] = [ast.With([item], nodes, None)]


def _end(node: ast.expr) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t\f"))].rpartition("\f")[2]


def _assigned(node: ast.stmt) -> set[str]:
    targets = [] if isinstance(node, ast.Expr) else ast.walk(node)
    stored = (each for each in targets if isinstance(getattr(each, "ctx", None), ast.Store))
    return set(map(ast.unparse, stored))


def _starts_in_string(lines: list[str]) -> list[bool]:
    """For each line, whether it goes on with a string from the line before."""
    plain = [line.rstrip("\r\n") + "\n" for line in lines]
    masked, found, offset = Source("".join(plain)).masked, [], 0
    for line in plain:
        found.append(offset > 0 and masked[offset - 1] == '"')
        offset += len(line)
    return found
