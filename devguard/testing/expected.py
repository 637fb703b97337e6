"""Lets `pytest.raises` and unittest's `assertRaises` settle a fault."""

import functools
import sys
import unittest
from collections.abc import Callable
from typing import Any

from devguard.testing import hooks, scopes
from devguard.testing.errors import DeviceSafetyError

__tracebackhide__ = True


def install(patches: hooks.Patches) -> None:
    examples: list[object] = [unittest.TestCase().assertRaises(Exception)]
    if pytest := sys.modules.get("pytest"):
        examples.append(pytest.raises(Exception))
    for context in examples:
        kind: Any = type(context)
        patches.set(kind, "__enter__", functools.partialmethod(_enter, kind.__enter__))
        patches.set(kind, "__exit__", functools.partialmethod(_exit, kind.__exit__))


def _enter(context: Any, original: Callable[..., Any]) -> Any:
    scope = scopes.innermost()
    context.devguard_earlier = len(scope.faults) if scope else 0
    return original(context)


def _exit(context: Any, original: Callable[..., Any], kind: Any, error: Any, traceback: Any) -> Any:
    scope, unraised = scopes.innermost(), []
    if error is None and scope and hasattr(context, "devguard_earlier"):
        # `--devguard` records faults and goes on, so the context is shown the first of them.
        faults = scope.faults[context.devguard_earlier :]
        unraised = [fault for fault in faults if not (fault.expected or fault.__traceback__)]
    if unraised:
        try:
            raise unraised[0]
        except DeviceSafetyError:
            kind, error, traceback = sys.exc_info()
    is_handled = original(context, kind, error, traceback)
    if is_handled and isinstance(error, DeviceSafetyError):
        for fault in (error, *unraised):
            fault.expected = True
    elif unraised:
        raise error
    return is_handled
