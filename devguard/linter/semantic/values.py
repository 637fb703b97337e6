"""What an expression may stand for, and the calls within which it is evaluated."""

from functools import cached_property
from typing import NamedTuple

from devguard.linter.semantic.modules import Definition
from devguard.linter.syntax.terms import ITEM, OPAQUE, Call, Const, Items, Op, Param, Term
from devguard.linter.syntax.terms import is_starred as _is_starred


class External(NamedTuple):
    """Something of a library that is not read. A part that cannot be resolved is spelled `?`."""

    name: str


class Namespace(NamedTuple):
    """A module or package of the project."""

    location: str


class Written(NamedTuple):
    """A term in its frame. As a value: a constant, a container, an operation or a parameter."""

    term: Term
    frame: Frame


class Derived(NamedTuple):
    """An attribute, an item or a result of something that is not read, with that thing's name."""

    name: str
    term: Term
    frame: Frame


class Function(NamedTuple):
    definition: Definition
    closure: Frame
    receiver: Value | None = None
    partials: tuple[Written, ...] = ()  # calls of `functools.partial`, first to last
    kind: str = ""  # "staticmethod", "classmethod" or "property"


class Class(NamedTuple):
    definition: Definition
    closure: Frame


class Instance(NamedTuple):
    of: Class
    made: Written | None = None  # the call that made it, if that is known
    entered: Frame | None = None  # its `__enter__`, as `__exit__` sees it


class Super(NamedTuple):
    receiver: Instance | Class
    after: Definition


class Suspended(NamedTuple):
    """A generator or a coroutine that has not started."""

    frame: Frame


Value = External | Namespace | Written | Derived | Function | Class | Instance | Super | Suspended
UNKNOWN = External("?")
OVER_BUDGET = External("?budget")


class Frame:
    """A run of a scope. With no `call` it is *open*: nothing is known of its arguments."""

    def __init__(
        self, function: Function, call: Call | None = None, caller: Frame | None = None
    ) -> None:
        self.function, self.call, self.caller = function, call, caller
        self.definition, self.scope = function.definition, function.definition.scope
        self.root: Frame = caller.root if caller else self
        self.depth: int = caller.depth + 1 if caller else 0
        self.inner: dict[object, Frame] = {}

    def enter(self, function: Function, call: Call) -> Frame:
        if (function, call) not in self.inner:
            self.inner[function, call] = Frame(function, call, self)
        return self.inner[function, call]

    def nested(self, definition: Definition, receiver: Value | None = None) -> Frame:
        """The open frame of a scope that is defined in this one."""
        if (definition, receiver) not in self.inner:
            self.inner[definition, receiver] = Frame(Function(definition, self, receiver))
        return self.inner[definition, receiver]

    @property
    def closure(self) -> Frame | None:
        return self.function.closure if self.definition.parent else None

    @cached_property
    def is_general(self) -> bool:
        """Whether it stands for every run of its scope."""
        is_open = self.call is None and self.function.receiver is None
        return is_open and (self.closure is None or self.closure.is_general)

    def chain(self) -> list[Frame]:
        """This frame and its callers, the root first."""
        return [*self.caller.chain(), self] if self.caller else [self]

    @cached_property
    def arguments(self) -> dict[Param, Written | Value]:
        """What each parameter is given: a term of the caller's, or the receiver."""
        params, receiver = list(self.scope.params), self.function.receiver
        found: dict[Param, Written | Value] = {}
        if receiver and params and not params[0].kind:
            found[params.pop(0)] = receiver
        if self.call and self.caller:
            calls = [(each.term, each.frame, 1) for each in self.function.partials]
            found |= _bound(params, [*calls, (self.call, self.caller, 0)], self.function.closure)
        return found


def _bound(
    params: list[Param], calls: list[tuple[Term, Frame, int]], outer: Frame
) -> dict[Param, Written]:
    found: dict[Param, Written] = {}
    positional = [each for each in params if not each.kind]
    named = {each.name: each for each in params if each.kind in ("", "=")}
    rest, more = Items("tuple", []), Items("dict", [])
    spread: list[Written] = []
    for call, frame, skipped in calls:
        assert isinstance(call, Call)
        for term in call.args[skipped:]:
            if isinstance(term, Op) and _is_starred(term):
                spread.append(Written(Op(ITEM, term.operands), frame))
                rest.items.append(term)
            elif spread or not positional:
                rest.items += [term] * (not skipped)
            else:
                found[positional.pop(0)] = Written(term, frame)
        for name, term in call.keywords.items():
            if name in named:
                found[named[name]] = Written(term, frame)
            elif not skipped:
                more.keys.append(Const(name))
                more.items.append(term)
        for term in call.spread:
            spread.append(Written(Op(ITEM, (term,)), frame))
            more.keys.append(OPAQUE)
            more.items.append(Op("*", (term,)))
    for each in params:
        if each.kind in ("*", "**"):
            found[each] = Written(rest if each.kind == "*" else more, calls[-1][1])
        elif each not in found and spread and not each.default:
            found[each] = spread[0]
        elif each not in found:
            found[each] = Written(each.default or OPAQUE, outer)
    return found


def open_frame(definition: Definition) -> Frame:
    """The frame that stands for every run of the scope."""
    if definition.parent:
        return open_frame(definition.parent).nested(definition)
    if not isinstance(frame := definition.top_frame, Frame):
        frame = definition.top_frame = Frame.__new__(Frame)  # it is its own closure
        frame.__init__(Function(definition, frame))  # type: ignore[misc]
    return frame


def constant(value: Value) -> Const | None:
    return value.term if isinstance(value, Written) and isinstance(value.term, Const) else None


def name_of(value: Value) -> str:
    """The dotted name that says what calling the value does."""
    if isinstance(value, Derived):
        return value.name + "()" if isinstance(value.term, Call) else value.name
    return value.name if isinstance(value, External) else ""


def maker_of(value: Value) -> str:
    """The dotted name of the function that returned the value."""
    return value.name if isinstance(value, Derived) and isinstance(value.term, Call) else ""
