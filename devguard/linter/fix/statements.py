"""Finds the statements of an `ast` tree, and what a name means at each."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Statement(NamedTuple):
    node: ast.stmt
    block: list[ast.stmt]
    parent: Statement | None

    @property
    def position(self) -> int:
        return self.block.index(self.node)


def statements(tree: ast.Module) -> Iterator[Statement]:
    """Each comes before those inside it."""
    queue = [Statement(node, tree.body, None) for node in tree.body]
    for each in queue:
        blocks = [getattr(each.node, name) for name in _BLOCKS if hasattr(each.node, name)]
        queue += [Statement(node, block, each) for block in blocks for node in block]
        if isinstance(each.node, ast.stmt):
            yield each


def first_row(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def meaning(name: str, statement: Statement) -> str:
    """One of "global", "hidden", and "imported" if the function has imported that module."""
    steps = [statement]
    while (outer := steps[-1].parent) and not _binds(outer.node, name):
        steps.append(outer)
    if outer is None:
        return "global"
    earlier = (node for step in steps for node in step.block[: step.position])
    aliases = (alias for node in earlier if isinstance(node, ast.Import) for alias in node.names)
    return "imported" if any((a.name, a.asname) == (name, None) for a in aliases) else "hidden"


def _binds(function: ast.stmt, name: str) -> bool:
    return isinstance(function, FUNCTIONS) and name in _locals_of(function)


def _locals_of(function: ast.stmt) -> Iterator[str]:
    stack = list(ast.iter_child_nodes(function))
    while stack:
        node = stack.pop()
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node.name
            continue
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        stack += ast.iter_child_nodes(node)
