"""Whether a call is guarded within its own function: by a context, a condition or a decorator."""

from dataclasses import replace

from devguard.analysis.contexts import NO_EFFECT, Contexts, Effect, Kind
from devguard.analysis.excuses import Excuses
from devguard.analysis.module import Module
from devguard.analysis.resolver import Resolver, placed
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Free,
    Local,
    Term,
    Where,
    last_name,
    spelling,
    walk,
)
from devguard.analysis.syntax.sketch import Chain
from devguard.analysis.values import (
    Class,
    Definition,
    Frame,
    Function,
    Instance,
    Outside,
    Plain,
    Tests,
    Value,
)

_SWITCHING_ROLES = frozenset(
    ("guards", "tensor-guards", "any-guards", "false-guards", "guard-decorators", "stream-guards")
) | {"graph-captures", "new-stream", "set-device", "set-stream"}
_HELPER_DEPTH = 3
_WRAPPED = Term()  # stands for the function that a decorator is applied to


class Guards:
    def __init__(self, resolver: Resolver, contexts: Contexts) -> None:
        self._resolver = resolver
        self._contexts = contexts
        self._decorated: dict[Definition, Effect] = {}
        self._helpers: dict[tuple[Definition, int], tuple[bool, set[Module]]] = {}
        self._decorators: dict[tuple[Module, str], Effect] = {}
        self._twins: dict[Definition, dict[str, Effect]] = {}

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
            return replace(twin, written=f"{twin.written}, where it is needed")
        return effect

    def _guarded_calls(self, definition: Definition) -> dict[str, Effect]:
        if definition not in self._twins:
            inside = [call for call in definition.scope.calls if call.where.contexts]
            effects = [(c, self._contexts.at(c.where, c.at, definition.frame)) for c in inside]
            self._twins[definition] = {_callee(c): e for c, e in effects if e.kind is Kind.GUARD}
        return self._twins[definition]

    def of_decorators(self, definition: Definition) -> Effect:
        if definition not in self._decorated:
            effect = NO_EFFECT
            for position, (head, called) in enumerate(definition.decorator_heads):
                if self.is_registration(head, definition):
                    effect = NO_EFFECT  # what is registered lacks the decorators above it
                else:
                    effect = self._decorator(definition, position, head, called).inside(effect)
            lazy = effect.why or effect.decides
            self._decorated[definition] = NO_EFFECT if lazy and runs_later(definition) else effect
        return self._decorated[definition]

    def is_registration(self, head: Term, definition: Definition) -> bool:
        if "register" in last_name(head):
            return True
        return "operators" in self._resolver.roles(head, definition.outer_frame)

    def _decorator(self, definition: Definition, position: int, head: Term, called: bool) -> Effect:
        frame, written = definition.outer_frame, "@" + spelling(head)
        key = definition.module, written
        shared = definition.is_outlined and not called
        if shared and key in self._decorators:
            return self._decorators[key]
        effect = NO_EFFECT
        if self._survey(head, frame, _HELPER_DEPTH)[0]:
            term = definition.scope.decorators[position] if called else head
            effect = self._contexts.entering(term, frame) if called else NO_EFFECT
            effect = (
                effect
                if effect.decides
                else self.wrapping(Call(term, (_WRAPPED,), {}, 0, Where(0)), frame)
            )
            effect = replace(effect, written=written)
        if shared:
            self._decorators[key] = effect
        return effect

    def of_argument(self, call: Call, argument: Term, frame: Frame) -> Effect:
        """The effect on a function that is passed here, as in `guarded(function)`."""
        if not self._survey(call.func, frame, _HELPER_DEPTH)[0]:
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
            elif wrapper := self._as_function(value):
                inner = Frame(wrapper.definition, {}, wrapper.receiver, wrapper.closure, depth=1)
                found += [(effect, tests + more) for effect, more in self._calls_in(inner)]
        return self._contexts.either(found)

    def _as_function(self, value: Value) -> Function | None:
        options = self._resolver.attribute(value, "__call__") if isinstance(value, Instance) else []
        return next((v for v in (value, *(v for v, _ in options)) if isinstance(v, Function)), None)

    def _calls_in(self, frame: Frame) -> list[tuple[Effect, Tests]]:
        """The effect at each place where this function runs the wrapped one."""
        found: list[tuple[Effect, Tests]] = []
        for call in frame.definition.scope.calls:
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
        named = [each for each in call.arguments if isinstance(each, Free | Local)]
        passed = (value for each in named for value in self._resolver.values(each, frame))
        return callee.closure is not None or any(map(_is_wrapped, passed))

    def may_switch(self, definition: Definition) -> bool:
        """False if the unit's text shows that no `with` in it touches the device."""
        contexts = definition.module.sketch(definition.unit).contexts
        return any(
            not chain.called or self._survey_chain(chain, definition)[0] for chain in contexts
        )

    def helper_files(self, definition: Definition) -> set[Module]:
        """The files that define what this unit enters or is decorated with: its would-be guards."""
        sketch = definition.module.sketch(definition.unit)
        chains = [*sketch.contexts, *sketch.decorators]
        if not all(chain.called for chain in sketch.contexts) or not sketch.is_simple:
            chains += definition.module.handed_on(definition.unit) if sketch.contexts else ()
        return set[Module]().union(*(self._survey_chain(c, definition)[1] for c in chains))

    def _survey_chain(
        self, chain: Chain, within: Definition, depth: int = _HELPER_DEPTH
    ) -> tuple[bool, set[Module]]:
        known = within.module.outline
        is_local = chain.parts[0] not in known.imports and (-1, chain.parts[0]) not in known.binders
        if is_local and not (len(chain.parts) == 2 and chain.parts[0] in ("self", "cls")):
            if len(chain.parts) > 1 or "*" not in known.imports:
                roles = self._resolver.packs.roles(".".join(chain.parts))
                return chain.called and bool(roles & _SWITCHING_ROLES), set()
        return self._survey(within.term_for(chain), within.frame, depth)

    def _survey(self, term: Term, frame: Frame, depth: int) -> tuple[bool, set[Module]]:
        """Whether a name may lead to a device context, and through which files. Parses no helper."""
        switches, files = False, set[Module]()
        if isinstance(term, Free):
            files.add(self._resolver.package.binder(frame.definition.module, term.name)[0])
        for value in self._resolver.values(term, frame):
            if isinstance(value, Function | Class) and depth:
                inner, more = self._survey_helper(value.definition, depth - 1)
                switches, files = switches or inner, files | more
            elif isinstance(value, Outside):
                switches |= bool(self._resolver.packs.roles(value.name) & _SWITCHING_ROLES)
        return switches, files

    def _survey_helper(self, helper: Definition, depth: int) -> tuple[bool, set[Module]]:
        key, module = (helper, depth), helper.module
        if key not in self._helpers:
            self._helpers[key] = False, set()
            found = [self._survey_chain(c, helper, depth) for c in module.handed_on(helper.unit)]
            switches = module.contains(helper.unit, "set_device", "set_stream", ").device(")
            files = {module}.union(*(files for _, files in found))
            self._helpers[key] = switches or any(each for each, _ in found), files
        return self._helpers[key]


def runs_later(definition: Definition) -> bool:
    """A generator's or coroutine's body runs after the call that makes it has returned."""
    if definition.is_outlined and not definition.module.contains(definition.unit, "yield", "async"):
        return False
    return bool(definition.scope.yields) or definition.scope.is_async


def _is_wrapped(value: Value) -> bool:
    return isinstance(value, Plain) and value.term is _WRAPPED


def _callee(call: Call) -> str:
    return spelling(
        call.func.base if isinstance(call.func, Attr) and call.func.name == "run" else call.func
    )
