"""The outline is made with regular expressions, so hold it against Python's own parser."""

import ast
import sysconfig
from pathlib import Path

import pytest
from linter_support import REPOSITORY

from devguard.analysis.module import decode
from devguard.analysis.syntax.marks import Marked
from devguard.analysis.syntax.outline import NO_CLASS, outline
from devguard.analysis.syntax.source import Source
from devguard.analysis.syntax.statements import read_unit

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
        ("" if u.owner == NO_CLASS else found.units[u.owner].name, u.name, source.row(u.header))
        for u in found.units
        if u.name
    ]
    assert named == list(definitions(tree.body))
    assert set(found.imports) == set(imports(tree))


@pytest.mark.parametrize("path", FILES[::3], ids=lambda path: path.name)
def test_each_call_is_placed_where_ast_places_it(path):
    source = Source(decode(path.read_bytes()))
    lines = source.text.split("\n")
    wanted = {
        (node.lineno, len(lines[node.lineno - 1].encode()[: node.col_offset].decode()) + 1)
        for node in ast.walk(ast.parse(source.text))
        if isinstance(node, ast.Call)
    }
    for unit in outline(source).units:
        if unit.kind in ("def", "other"):
            piece = slice(unit.start, unit.end)
            marked = Marked(source, source.text[piece], source.masked[piece], unit.start)
            calls = [c for scope in read_unit(marked, unit.owner != NO_CLASS) for c in scope.calls]
            for call in (each for each in calls if source.masked[each.at] == "("):
                start = source.call_start(call.at)
                is_string = source.masked[start] == '"'  # may be one of several, and never launches
                assert is_string or source.span(start, start)[:2] in wanted
