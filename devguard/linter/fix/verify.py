"""Checks that edited text is the old program with only the intended edits."""

import ast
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
        raise SourceError("Python cannot parse it to verify the fix") from None


def verify(expected: ast.AST, before: str, after: str) -> None:
    """`expected` is the old tree with the edits made on it. Strings are part of the tree."""
    if not ast.compare(expected, parse(after)) or _comments(before) != _comments(after):
        raise SourceError("the edit would have changed more than it should")


def _comments(text: str) -> list[str]:
    return [comment for _, comment in Source(normalised(text)).comments()]
