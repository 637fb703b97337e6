"""Reads a guard of the project's own, to see whether a fix may use it on any other function."""

from collections.abc import Iterator
from typing import NamedTuple

from devguard.linter.devices import evidence
from devguard.linter.semantic.evaluator import Evaluator
from devguard.linter.semantic.modules import Definition
from devguard.linter.semantic.values import Frame, Function, name_of, open_frame
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Const,
    Op,
    Param,
    Path,
    Term,
    bare,
    holds,
    last_name,
)

ANY = "any"  # stands for every backend
_SWITCHES = {"guards", "tensor-guards", "any-guards"}
_QUESTIONS = {"current-device", "device-count", "compiling", "device-modules", "false-guards"}
_HARMLESS = {
    *("getattr", "hasattr", "isinstance", "callable", "is_tensor", "is_available", "get_device"),
    *("nullcontext", "contextmanager", "wraps", "next", "values", "chain", "list", "tuple"),
}
_OF_DEVICES = frozenset(("type", "index"))
_OF_TENSORS = frozenset(("device", "get_device", "is_cuda", "is_cpu", "is_xpu", "is_meta"))


class Reusable(NamedTuple):
    argument: str | None  # what it is given of a tensor; None for a decorator
    backends: frozenset[str]


def is_decorator(function: Definition) -> bool:
    scope = function.scope
    return len(scope.params) == 1 and any(
        child.kind == "def" and scope.params[0].name in child.named for child in scope.children
    )


def argument_of(function: Definition) -> str | None:
    """What its first parameter wants of a tensor: "" for the tensor itself."""
    if not function.scope.params:
        return None
    param = function.scope.params[0]
    users = [user for user, _ in evidence.direct_uses(param, function.scope)]
    read = {each.name for each in users if isinstance(each, Attr)}
    given_to = {last_name(each.func) for each in users if isinstance(each, Call)}
    words = evidence.annotation_words(param)
    if "Tensor" in words or read & _OF_TENSORS or "device_of" in given_to:
        return ""
    if words - {"None", "Optional"} == {"int"} or "device_index" in given_to:
        return ".device.index"
    return ".device" if "device" in words | given_to or read & _OF_DEVICES else None


def reusable(evaluator: Evaluator, function: Definition) -> Reusable | None:
    """None unless it does nothing but switch, and leaves a host tensor alone."""
    scope, frame = function.scope, open_frame(function)
    if not scope.params or any(each.default is None for each in scope.params[1:]):
        return None
    argument = None if is_decorator(function) else argument_of(function)
    users = evidence.direct_uses(scope.params[0], scope)
    if any(isinstance(u, Attr) and u.name not in _OF_TENSORS | _OF_DEVICES for u, _ in users):
        return None
    if argument is None and not (is_decorator(function) and _searches_arguments(function)):
        return None
    evaluator.budget.renew()
    found = list(_switches(evaluator, frame, 3, argument == ".device.index"))
    return Reusable(argument, frozenset(found)) if found and "" not in found else None


def _searches_arguments(decorator: Definition) -> bool:
    """Whether its wrapper looks for a tensor among all the arguments, and passes them on."""
    wrapper = next(each for each in decorator.scope.children if each.kind == "def")
    name, params = decorator.scope.params[0].name, wrapper.params
    scopes = [wrapper, *wrapper.children]
    calls = [call for scope in scopes for call in scope.calls]
    forwards = [call for call in calls if last_name(call.func) == name]
    return (
        [each.kind for each in params] == ["*", "**"]
        and any(last_name(call.func) == "wraps" for call in decorator.scope.calls)
        and any(last_name(call.func) in ("isinstance", "is_tensor") for call in calls)
        and any(last_name(call.func) == "values" for call in calls)
        and all(len(call.args) == 2 for call in calls if last_name(call.func) == "next")
        and all(bare(jump.value) in forwards for jump in wrapper.returns)
        and all(
            [bare(p) for t in call.args for p in t.parts()] + [*map(bare, call.spread)] == params
            for call in forwards
        )
    )


def _switches(evaluator: Evaluator, frame: Frame, depth: int, has_index: bool) -> Iterator[str]:
    """The backend of each switch in the function, and "" for anything else that it does."""
    scope, function = frame.scope, frame.definition
    may_raise = any(
        function.unit in function.module.mentions(w) for w in ("raise", "except", "assert")
    )
    decorators = (getattr(each.func, "func", each.func) for each in scope.decorators)
    is_wrapped = any(last_name(each) not in _HARMLESS for each in decorators)
    if scope.stores or not depth or may_raise or is_wrapped:
        yield ""
    for child in scope.children:
        yield from _switches(evaluator, frame.nested(frame.definition.sibling(child)), depth, False)
    for call in scope.calls:
        for callee in evaluator.values(call.func, frame):
            name = name_of(callee)
            roles = evaluator.frameworks.roles(name)
            if roles & _SWITCHES:
                yield _backend(name, roles, call, has_index, evaluator.frameworks.backends)
            elif isinstance(callee, Function):
                if callee.definition.parent is not frame.definition and depth:
                    yield from _switches(evaluator, open_frame(callee.definition), depth - 1, False)
            elif not (roles & _QUESTIONS or _is_harmless(name, callee, call)):
                yield ""


def _is_harmless(name: str, callee: object, call: Call) -> bool:
    is_wrapped = isinstance(getattr(callee, "term", None), Param)
    return is_wrapped or call.is_decorator or name.rpartition(".")[2] in _HARMLESS


def _backend(
    name: str, roles: frozenset[str], call: Call, has_index: bool, known: frozenset[str]
) -> str:
    """What this guard switches, or "" if it would raise for a tensor that is elsewhere."""
    if "any-guards" in roles:
        return ANY
    backend = next((part for part in name.split(".") if part in known), ANY)
    if backend == ANY and not name.startswith("torch.accelerator"):
        return ANY if call.path else ""  # `getattr(torch, device.type)` has no guard for the host
    given = bare(call.arguments[0]) if call.arguments else terms.NONE
    arms = given.arms if isinstance(given, Choice) else [((), given)]
    is_safe = (
        has_index
        or "tensor-guards" in roles
        or all(_is_index(bare(term)) or _shows(call.path + path, backend) for path, term in arms)
    )
    return backend if is_safe else ""


def _is_index(term: Term) -> bool:
    word = last_name(term.func if isinstance(term, Call) else term)
    return isinstance(term, Const) or word in ("index", "get_device")


def _shows(path: Path, backend: str) -> bool:
    """Whether the path has tested that the device is of this kind."""
    for test, truth in holds(path):
        if isinstance(test, Attr) and truth and test.name == f"is_{backend}":
            return True
        is_equal = isinstance(test, Op) and test.name == ("Equal" if truth else "NotEqual")
        if is_equal and backend in (t.value for t in map(bare, test.parts()) if type(t) is Const):
            return True
    return False
