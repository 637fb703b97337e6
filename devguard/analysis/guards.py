"""Whether a call is guarded within its own function: by a context, a condition or a decorator."""

from dataclasses import replace

from devguard.analysis.contexts import Contexts
from devguard.analysis.excuses import Excuses
from devguard.analysis.helpers import Helpers
from devguard.analysis.names import enclosing
from devguard.analysis.resolver import Resolver, placed
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Def,
    Free,
    Local,
    Param,
    Term,
    Where,
    bare,
    last_name,
    spelling,
    walk,
)
from devguard.analysis.tracking import tracked
from devguard.analysis.values import (
    Definition,
    Frame,
    Function,
    Instance,
    Plain,
    Result,
    Tests,
    Value,
)
from devguard.summary import NO_EFFECT, Effect, Kind

_WRAPPED = Term()  # stands for the function that a decorator is applied to


class Guards:
    def __init__(self, resolver: Resolver, contexts: Contexts) -> None:
        self._resolver = resolver
        self._contexts = contexts
        self.helpers = Helpers(resolver)

    def of_call(self, call: Call, definition: Definition) -> Effect:
        frame = definition.frame
        effect = self._contexts.at(call.where, call.at, frame)
        if effect.decides or not call.where.path:
            return effect
        if self._contexts.is_already_right(call.where, frame):
            return Effect(Kind.GUARD, written="a test that the device is current")
        # The plain half of `if on_cpu: run() / else: with guard: run()`.
        twin = self._guarded_calls(definition).get(_callee(call))
        if twin and Excuses(self._resolver, twin.subjects).of(placed(call.where.path, frame)):
            return twin._replace(written=f"{twin.written}, where it is needed")
        return effect

    @tracked({})
    def _guarded_calls(self, definition: Definition) -> dict[str, Effect]:
        inside = [call for call in definition.scope.calls if call.where.contexts]
        effects = [(c, self._contexts.at(c.where, c.at, definition.frame)) for c in inside]
        return {_callee(call): effect for call, effect in effects if effect.kind is Kind.GUARD}

    @tracked(NO_EFFECT)
    def of_decorators(self, definition: Definition) -> Effect:
        effect, frame = NO_EFFECT, definition.outer_frame if definition.index else definition.frame
        for position, (head, called) in enumerate(definition.decorator_heads):
            if self.is_registration(head, definition):
                effect = NO_EFFECT  # what is registered lacks the decorators above it
            elif self.helpers.of_term(head, frame).may_switch:
                term = definition.scope.decorators[position] if called else head
                own = self._contexts.entering(term, frame) if called else NO_EFFECT
                own = own if own.decides else self._applied(term, frame)
                effect = own._replace(written="@" + spelling(head)).inside(effect)
        return NO_EFFECT if (effect.why or effect.decides) and runs_later(definition) else effect

    def is_registration(self, head: Term, definition: Definition) -> bool:
        if "register" in last_name(head):
            return True
        return "operators" in self._resolver.roles(head, definition.outer_frame)

    def _applied(self, decorator: Term, frame: Frame) -> Effect:
        values = self._resolver.values(decorator, frame)
        if (
            len(values) == 1
            and isinstance(only := values[0], Function)
            and only.definition.is_outlined
            and not only.receiver
        ):
            return self._plain_decorator(only.definition)
        return self.wrapping(Call(decorator, (_WRAPPED,), {}, 0, Where(0)), frame)

    @tracked(NO_EFFECT)
    def _plain_decorator(self, decorator: Definition) -> Effect:
        """Worked out once, however many functions it is on."""
        return self.wrapping(Call(Def(1), (_WRAPPED,), {}, 0, Where(0)), decorator.outer_frame)

    def of_argument(self, call: Call, argument: Term, frame: Frame) -> Effect:
        """The effect on a function that is passed here, as in `guarded(function)`."""
        if not self.helpers.of_term(call.func, frame).may_switch:
            return NO_EFFECT

        def swap(term: Term) -> Term:
            return _WRAPPED if argument in walk(term, (Local,)) else term

        keywords = {name: swap(value) for name, value in call.keywords.items()}
        return self.wrapping(
            replace(call, args=tuple(map(swap, call.args)), keywords=keywords), frame
        )

    def wrapping(self, call: Call, frame: Frame) -> Effect:
        if "guard-decorators" in self._resolver.roles(call.func, frame):
            return Effect(Kind.GUARD)
        found: list[tuple[Effect, Tests]] = []
        for callee in self._resolver.values(call.func, frame):
            if isinstance(callee, Function):
                found += self._calls_in(self._resolver.enter(callee, call, frame))
        for value, tests in self._resolver.options(call, frame):
            if _is_wrapped(value):
                found.append((NO_EFFECT, tests))
            for wrapper in self._as_functions(value):
                inner = Frame(wrapper.definition, {}, wrapper.receiver, wrapper.closure, depth=1)
                found += [(effect, tests + more) for effect, more in self._calls_in(inner)]
        return self._contexts.either(found)

    def _as_functions(self, value: Value) -> list[Function]:
        values = [value]
        if isinstance(value, Instance):
            values = [each for each, _ in self._resolver.attribute(value, "__call__")]
        elif isinstance(value, Result) and value.call.args:  # under another library's decorator
            values = self._resolver.values(value.call.args[0], value.frame)
        return [each for each in values if isinstance(each, Function)]

    def _calls_in(self, frame: Frame) -> list[tuple[Effect, Tests]]:
        """The effect at each place where this function runs the wrapped one."""
        found: list[tuple[Effect, Tests]] = []
        for call in frame.definition.scope.calls:
            if not any(_may_be_wrapped(each, frame) for each in (call.func, *call.arguments)):
                continue
            for callee in self._resolver.values(call.func, frame):
                inner: list[tuple[Effect, Tests]] = [(NO_EFFECT, ())] if _is_wrapped(callee) else []
                if (
                    isinstance(callee, Function)
                    and frame.depth < 4
                    and self._may_hand_on(callee, call, frame)
                ):
                    inner = self._calls_in(self._resolver.enter(callee, call, frame))
                for effect, tests in inner:
                    outer = self._contexts.at(call.where, call.at, frame)
                    found.append((effect.inside(outer), placed(call.where.path, frame) + tests))
        return found

    def _may_hand_on(self, callee: Function, call: Call, frame: Frame) -> bool:
        named = [each for each in call.arguments if _may_be_wrapped(each, frame)]
        passed = (value for each in named for value in self._resolver.values(each, frame))
        return callee.closure is not None or any(map(_is_wrapped, passed))


def runs_later(definition: Definition) -> bool:
    """A generator's or coroutine's body runs after the call that makes it has returned."""
    if definition.is_outlined and not definition.module.contains(definition.unit, "yield", "async"):
        return False
    return bool(definition.scope.yields) or definition.scope.is_async


def _may_be_wrapped(term: Term, frame: Frame) -> bool:
    """Whether the term is the wrapped function or an inner one, without resolving anything else."""
    term = bare(term)
    if isinstance(term, Attr):
        return last_name(term.base) == "self"
    if isinstance(term, Free):
        return any(
            term.name in outer.definition.scope.names for outer in list(enclosing(frame))[1:]
        )
    return isinstance(term, Def) or (isinstance(term, Param) and term.name in frame.arguments)


def _is_wrapped(value: Value) -> bool:
    return isinstance(value, Plain) and value.term is _WRAPPED


def _callee(call: Call) -> str:
    return spelling(
        call.func.base if isinstance(call.func, Attr) and call.func.name == "run" else call.func
    )
