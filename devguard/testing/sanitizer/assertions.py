"""Lets a dry test go on past its comparisons, which fail because no kernel wrote anything.

Test code is compiled again with each check inside a `with` that drops its failure. A check is an
`assert`, a `raise AssertionError`, or a call of something named like `assert_close` or `fail`.
"""

import ast
import gc
import linecache
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, TracebackType

import pytest

from devguard.testing.errors import DeviceSafetyError
from devguard.testing.sanitizer.callers import TestCode

_NAME = "__devguard_dry__"


class _Lenient:
    def __init__(self, test_code: TestCode) -> None:
        self.test_code = test_code
        self._awaited = 0

    @contextmanager
    def awaiting(self) -> Iterator[None]:
        """For `with pytest.raises(AssertionError):`, whose helpers' checks must fail as usual."""
        self._awaited += 1
        try:
            yield
        finally:
            self._awaited -= 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: object, stack: TracebackType | None) -> bool:
        if self._awaited:
            return False
        codes = [frame.f_code for frame, _ in traceback.walk_tb(stack)]
        if kind is pytest.fail.Exception:
            return len(codes) == 2  # this statement's own call, and not a timeout's
        if not isinstance(error, AssertionError) or isinstance(error, DeviceSafetyError):
            return False
        # A library's own `assert` has cut its work short, and the test has not finished.
        others = [code for code in codes if code.co_filename not in self.test_code]
        return not others or any(_is_a_check(code.co_name) for code in others)


def _is_a_check(name: str) -> bool:
    return "assert" in name.lower() or name == "fail"


def relax(test_code: TestCode) -> None:
    """Change the code of every function that test code has defined so far."""
    by_file: dict[str, list[FunctionType]] = defaultdict(list)
    for value in gc.get_objects():  # decorators and fixtures leave many with no name
        if type(value) is FunctionType and value.__code__.co_filename in test_code:
            by_file[value.__code__.co_filename].append(value)
    lenient = _Lenient(test_code)
    for filename, functions in by_file.items():
        tree = _Rewriter().visit(ast.parse("".join(linecache.getlines(filename)), filename))
        module = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
        relaxed = {_identity(code): code for code in _nested(module) if _has_checks(code)}
        for function in functions:
            if code := relaxed.get(_identity(function.__code__)):
                function.__globals__[_NAME] = lenient
                function.__code__ = code


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _has_checks(code: CodeType) -> bool:
    return any(_NAME in each.co_names for each in _nested(code))


def _identity(code: CodeType) -> tuple[object, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars


class _Rewriter(ast.NodeTransformer):
    def visit_Assert(self, node: ast.stmt) -> ast.stmt:
        lenient = ast.withitem(ast.Name(_NAME, ast.Load()))
        return ast.copy_location(ast.With([lenient], [node]), node)

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return self.visit_Assert(node) if _called(node.exc) == "AssertionError" else node

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return self.visit_Assert(node) if _is_a_check(_called(node.value)) else node

    def visit_With(self, node: ast.With) -> ast.AST:
        # There a failure is what the test is waiting for.
        contexts = [item.context_expr for item in node.items]
        waits = [each for each in contexts if "raises" in _called(each).lower()]
        if not waits:
            return self.generic_visit(node)
        names = {getattr(part, "id", None) for each in waits for part in ast.walk(each)}
        if "AssertionError" in names:
            method = ast.Attribute(ast.Name(_NAME, ast.Load()), "awaiting", ast.Load())
            node.items.append(ast.withitem(ast.Call(method, [], [])))
        return node


def _called(node: ast.expr | None) -> str:
    """The last name of the function that `node` calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")
