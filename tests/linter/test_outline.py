"""The outline is made with regular expressions, so hold it against Python's own parser."""

import ast
import sysconfig
from pathlib import Path

import pytest
from linter_support import REPOSITORY

from devguard.linter.syntax import search
from devguard.linter.syntax.outline import NO_CLASS, outline
from devguard.linter.syntax.source import Source, decode
from devguard.linter.syntax.units import read_unit

LIBRARY = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
FILES = [*LIBRARY[::4], *sorted(REPOSITORY.glob("devguard/fp8/*.py"))]
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def definitions(body, owner=""):
    for node in body:
        if isinstance(node, DEFINITIONS):
            yield owner, node.name, node.lineno
        if isinstance(node, ast.ClassDef) and not owner:
            yield from definitions(node.body, node.name)


def imports(tree):
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            yield alias.asname or alias.name.partition(".")[0]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_definitions_and_imports_match_ast(path):
    source = Source(decode(path.read_bytes()))
    tree, found = ast.parse(source.text), outline(source)
    named = [
        ("" if u.owner == NO_CLASS else found[u.owner].name, u.name, source.row(u.header))
        for u in found
        if u.name
    ]
    assert named == list(definitions(tree.body))
    assert search.words_of(source.text)[0] >= set(imports(tree)) - {"*"}


@pytest.mark.parametrize("path", FILES[::3], ids=lambda path: path.name)
def test_each_call_is_placed_where_ast_places_it(path):
    source = Source(decode(path.read_bytes()))
    lines = source.text.split("\n")

    def position(row, offset):
        return row, len(lines[row - 1].encode()[:offset].decode()) + 1

    wanted = {
        (*position(node.lineno, node.col_offset), *position(node.end_lineno, node.end_col_offset))
        for node in ast.walk(ast.parse(source.text))
        if isinstance(node, ast.Call)
    }
    for unit in outline(source):
        for scope in read_unit(source, unit, lambda _: False):
            for call in (each for each in scope.calls if each.statement):
                start = source.operand_at(unit.start + call.start)
                is_in_string = source.masked[start] == "'"  # where Python 3.11 has no positions
                assert is_in_string or source.span(start, unit.start + call.end)[:4] in wanted
