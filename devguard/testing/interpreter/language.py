"""Turns a `@triton.jit` function into a Python function that means what the compiler would make.

The interpreter can do this only for functions defined while TRITON_INTERPRET=1 was set.
"""

import ast
import builtins
import dataclasses
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType, MethodType
from typing import Any

import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions
from triton.language import core
from triton.language.extra import libdevice as portable_libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

from devguard.testing import hooks
from devguard.testing.interpreter import libdevice


def install(patches: hooks.Patches) -> Callable[[Any], Callable[..., Any]]:
    """Point `triton.language` at the interpreter; return what converts a jit function."""
    # It patches the language modules that it finds among a function's globals: `tl` and `core`.
    patches.callback(hooks.PATCH_LANGUAGE(install).restore)
    patches.set(tl, "range", _range)
    patches.set(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    builder, precisions = hooks.BUILDER.value, CUDAOptions.allowed_dot_input_precisions
    options = dataclasses.replace(builder.options, allowed_dot_input_precisions=precisions)
    patches.set(builder, "options", options)
    # These order a kernel against its neighbours, and here nothing overlaps.
    for module in (tl.extra.cuda, tl.extra.cuda.gdc):
        patches.set(module, "gdc_wait", lambda: None)
        patches.set(module, "gdc_launch_dependents", lambda: None)

    patches.replace(hooks.EXTERNAL_CALL, libdevice.call)
    for name, function in list(vars(cuda_libdevice).items()):
        if core.is_builtin(function):
            bound = functools.partial(function, _semantic=hooks.SEMANTIC.value)
            patches.set(cuda_libdevice, name, bound)
            patches.set(portable_libdevice, name, bound)

    by_identity: dict[int, Callable[..., Any]] = {}

    def python_function(jit: Any) -> Callable[..., Any]:
        if id(jit) not in by_identity:  # hashing a jit function parses all that it calls
            by_identity[id(jit)] = _convert(jit)
        return by_identity[id(jit)]

    def call(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        return python_function(jit)(*args, **kwargs)

    def bind(jit: Any, instance: Any, owner: Any = None) -> Any:  # as in `x.sum()`
        return jit if instance is None else MethodType(jit, instance)

    patches.set(triton.JITFunction, "__call__", call)
    patches.set(triton.JITFunction, "__get__", bind)
    return python_function


def _convert(jit: Any) -> Callable[..., Any]:
    # A copy, so that the user's module gains no names.
    names = {**vars(sys.modules[hooks.REWRITER.value.__module__]), **_BUILTINS}
    names.update({name: _patched(value) for name, value in jit.get_capture_scope().items()})
    lines, first_line = jit.raw_src, jit.starting_line_number
    decorators = next(i for i, line in enumerate(lines) if line.lstrip().startswith("def "))
    defined: dict[str, Any] = {}
    exec(_compile(jit.src, jit.fn.__code__.co_filename, first_line + decorators), names, defined)
    function: Any = defined.popitem()[1]
    function.__defaults__, function.__kwdefaults__ = jit.fn.__defaults__, jit.fn.__kwdefaults__
    return function  # type: ignore[no-any-return]


def _patched(value: Any) -> Any:
    """The interpreter's version of what was imported by name: `from ... import tanh`."""
    if inspect.isfunction(value) and (value.__module__ or "").startswith("triton.language"):
        return getattr(sys.modules[value.__module__], value.__name__, value)
    return value


@functools.cache
def _compile(source: str, filename: str, first_line: int) -> CodeType:
    tree = hooks.REWRITER().visit(_Rewriter().visit(ast.parse(textwrap.dedent(source))))
    ast.increment_lineno(ast.fix_missing_locations(tree), first_line - 1)
    code: CodeType = compile(tree, filename, "exec")
    return code


class _Rewriter(ast.NodeTransformer):
    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        # Defaults and annotations may use names that are out of reach by now.
        node.defaults, node.kw_defaults = [], [None] * len(node.kwonlyargs)
        for argument in (*node.posonlyargs, *node.args, *node.kwonlyargs):
            argument.annotation = None
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        # Python takes a block of booleans as true, and would drop one side of `a < m and b < n`.
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_arguments, self.visit(value)) for value in node.values]
        is_and = ast.Constant(isinstance(node.op, ast.And))
        call = ast.Call(ast.Name("_devguard_logical", ast.Load()), [is_and, *operands], [])
        return ast.copy_location(call, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Not):
            return node
        call = ast.Call(ast.Name("_devguard_not", ast.Load()), [node.operand], [])
        return ast.copy_location(call, node)


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:  # only constants cut the evaluation short
            return value
    combine = tl.tensor.logical_and if is_and else tl.tensor.logical_or
    return functools.reduce(combine, tensors) if tensors else value


def _range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Iterator[Any]:
    """A loop whose variable is a tensor, so that `i.to(...)` works."""
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    is_long = any(isinstance(x, tl.tensor) and x.dtype.is_int64() for x in (start, end))
    for index in range(start, end, 1 if step is None else step):
        variable = hooks.SEMANTIC.value.to_tensor(index)
        yield variable.to(tl.int64) if is_long else variable


def _elementwise(python_name: str, triton_name: str) -> Callable[..., Any]:
    def function(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, triton_name), values)
        return getattr(builtins, python_name)(*values)

    return function


_BUILTINS = {
    "range": _range,
    "min": _elementwise("min", "minimum"),
    "max": _elementwise("max", "maximum"),
    "_devguard_logical": _logical,
    "_devguard_not": lambda value: value == 0 if isinstance(value, tl.tensor) else not value,
}
