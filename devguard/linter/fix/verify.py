"""Checks that edited text is the old program with only the intended edits."""

import ast
import sys
import warnings

from devguard.linter.errors import SourceError
from devguard.linter.syntax.source import Source


def normalised(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(normalised(text))
    except SyntaxError, RecursionError, MemoryError:
        version = "{}.{}".format(*sys.version_info)
        raise SourceError(f"Python {version} cannot parse it to verify the fix") from None


def verify(expected: ast.AST, before: str, after: str) -> None:
    """`expected` is the old tree with the edits made on it. Strings are part of the tree."""
    if not same_tree(expected, parse(after)) or _comments(before) != _comments(after):
        raise SourceError("the edit would have changed more than it should")


def _comments(text: str) -> list[str]:
    return [comment for _, comment in Source(normalised(text)).comments()]


def same_tree(left: object, right: object) -> bool:
    pairs = [(left, right)]
    while pairs:
        left, right = pairs.pop()
        if type(left) is not type(right):
            return False
        if isinstance(left, ast.AST):
            pairs += [
                (getattr(left, name, None), getattr(right, name, None)) for name in left._fields
            ]
        elif isinstance(left, list) and isinstance(right, list):
            if len(left) != len(right):
                return False
            pairs += zip(left, right, strict=True)
        elif left != right:
            return False
    return True
