"""Decides the tests of a parameter's type, for one call."""

from typing import TYPE_CHECKING

from devguard.linter.semantic import names
from devguard.linter.semantic.values import (
    Frame,
    Function,
    Value,
    constant,
)
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Call,
    Name,
    Op,
    Param,
    Term,
    bare,
    last_name,
)

if TYPE_CHECKING:
    from devguard.linter.semantic.evaluator import Evaluator

_OUTCOMES = {
    "truth": {"function": True, "None": False},
    "Is": {"function": False, "str": False, "None": True},
    "IsNot": {"function": True, "str": True, "None": False},
    "callable": {"function": True, "str": False, "None": False},
    "isinstance str": {"function": False, "str": True, "None": False},
    "isinstance type": {"function": False, "str": False, "None": False},
}


def outcome(evaluator: Evaluator, test: Term, frame: Frame) -> bool | None:
    """As when a decorator asks whether it was given the function, or options."""
    subject, kind = test, "truth"
    if isinstance(test, Op) and test.name in ("Is", "IsNot") and test.operands[1] is terms.NONE:
        subject, kind = test.operands[0], test.name
    elif isinstance(test, Call) and isinstance(test.func, Name) and test.args:
        subject, kind = test.args[0], last_name(test.args[-1]) if test.args[1:] else ""
        kind = f"{test.func.name} {kind}".strip()
    is_variable = isinstance(bare(subject), Param | Name) and not names.is_global(
        bare(subject), frame
    )
    values = evaluator.values(subject, frame) if is_variable and kind in _OUTCOMES else ()
    found = {_OUTCOMES[kind].get(_sort_of(each)) for each in values}
    return found.pop() if len(found) == 1 else None


def _sort_of(value: Value) -> str:
    if known := constant(value):
        return {str: "str", type(None): "None"}.get(type(known.value), "")
    return "function" if isinstance(value, Function) else ""
