"""Finds the simple statements of an `ast` tree, and what a name means at each."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Statement(NamedTuple):
    node: ast.stmt
    block: list[ast.stmt]
    position: int
    parent: "Statement | None"


def simple_statements(tree: ast.Module) -> Iterator[Statement]:
    stack = [Statement(node, tree.body, n, None) for n, node in enumerate(tree.body)]
    while stack:
        statement = stack.pop()
        fields = ("body", "orelse", "finalbody", "handlers", "cases")
        blocks = [getattr(statement.node, name) for name in fields if hasattr(statement.node, name)]
        stack += [Statement(node, b, n, statement) for b in blocks for n, node in enumerate(b)]
        if not blocks:
            yield statement


class Names:
    """Tells whether one global name is in sight inside functions."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_local: dict[ast.stmt, bool] = {}

    def meaning(self, statement: Statement) -> str:
        """One of "global", "hidden", and "imported" if the function has imported the module."""
        steps = [statement]
        while (outer := steps[-1].parent) and not self._binds(outer.node):
            steps.append(outer)
        if outer is None:
            return "global"
        earlier = (node for step in steps for node in step.block[: step.position])
        aliases = (
            alias for node in earlier if isinstance(node, ast.Import) for alias in node.names
        )
        return (
            "imported"
            if any((a.name, a.asname) == (self._name, None) for a in aliases)
            else "hidden"
        )

    def _binds(self, function: ast.stmt) -> bool:
        if function not in self._is_local:
            self._is_local[function] = isinstance(
                function, _FUNCTIONS
            ) and self._name in _locals_of(function)
        return self._is_local[function]


def _locals_of(function: ast.stmt) -> Iterator[str]:
    stack = list(ast.iter_child_nodes(function))
    while stack:
        node = stack.pop()
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node.name
            continue
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        stack += ast.iter_child_nodes(node)
