"""Works out what a term may stand for, reading other functions and files only as it needs them."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum

from devguard.linter.semantic import builtin_calls, names
from devguard.linter.semantic.classes import Classes, class_of
from devguard.linter.semantic.containers import Containers, is_items
from devguard.linter.semantic.memo import Memo
from devguard.linter.semantic.outcomes import outcome
from devguard.linter.semantic.package import Package
from devguard.linter.semantic.values import (
    OVER_BUDGET,
    UNKNOWN,
    Class,
    Derived,
    External,
    Frame,
    Function,
    Instance,
    Namespace,
    Super,
    Suspended,
    Value,
    Written,
    constant,
    maker_of,
    name_of,
)
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Const,
    Define,
    Import,
    Index,
    Items,
    Local,
    Name,
    Op,
    Param,
    Path,
    Term,
    Test,
)

Arms = list[tuple[Path, Term]]
Values = tuple[Value, ...]
_MAX_FRAMES, _MAX_STEPS = 600, 20_000  # between two calls of `Budget.renew`
_MAX_CALL_DEPTH = 40
_MAX_VALUES = 400
_METHOD_KINDS = {"staticmethod", "classmethod", "property"}
# Calling what these return only finishes making it, as in `triton.autotune(configs)(kernel)`.
_DECORATORS = frozenset(("wrappers", "operators", "grid-kernels", "caches", "guard-decorators"))
_TAKE_FUNCTIONS = frozenset(("grid-kernels", "kernel-builders", "device-code"))
KERNEL_MAKERS = _TAKE_FUNCTIONS | {"callable-kernels"}


class Reach(Enum):
    LOCAL = "reads no other function"
    FILE = "reads the functions and methods of the file that it starts in"
    FUNCTIONS = "reads what is called, but leaves the attributes of parameters alone"
    FIELDS = "also reads what the methods of a parameter's class assign to it"


class Budget:
    """Bounds the calls that one question is followed into, and the terms that it evaluates."""

    def __init__(self) -> None:
        self._frames: set[Frame] = set()
        self.steps = _MAX_STEPS

    def renew(self) -> None:
        self._frames.clear()
        self.steps = _MAX_STEPS

    def allows(self, frame: Frame) -> bool:
        if len(self._frames) < _MAX_FRAMES and frame.depth < _MAX_CALL_DEPTH:
            self._frames.add(frame)
        return frame in self._frames


class Evaluator:
    """`choose` may drop the arms of a choice whose conditions rule them out.

    With `callees`, that other evaluator is asked what each call calls.
    """

    def __init__(
        self,
        package: Package,
        budget: Budget,
        choose: Callable[[Arms, Frame], Arms] | None = None,
        reach: Reach = Reach.FIELDS,
        callees: Evaluator | None = None,
    ) -> None:
        self.package, self.frameworks, self.budget = package, package.frameworks, budget
        self.classes = Classes(self)
        self._choose, self._callees = choose or self._possible, callees or self
        self.is_local, self._reads_fields = reach is Reach.LOCAL, reach is Reach.FIELDS
        self._stays_in_file = reach is Reach.FILE
        self._containers = Containers(self, self._reads_fields)
        self._memo = Memo[Values](self._evaluate, (), (OVER_BUDGET,))

    def values(self, term: Term, frame: Frame) -> Values:
        while type(term) is Local:
            term = term.value
        if type(term) is Const or type(term) is Items:
            return (Written(term, frame),)
        return self._memo(term, frame)

    def roles(self, term: Term, frame: Frame) -> frozenset[str]:
        """What the packs say of calling it."""
        found = [self.frameworks.roles(name_of(each)) for each in self.values(term, frame)]
        return found[0] if len(found) == 1 else frozenset().union(*found)

    def _evaluate(self, term: Term, frame: Frame) -> Values:
        self.budget.steps -= 1
        if self.budget.steps < 0 and type(term) is Call:
            return (OVER_BUDGET,)
        found = tuple(_RULES[type(term)](self, term, frame))
        if len(found) > 1:
            found = tuple(dict.fromkeys(found))
        return found if len(found) <= _MAX_VALUES else (*found[:_MAX_VALUES], OVER_BUDGET)

    def _all(self, bindings: Iterable[Value]) -> Iterator[Value]:
        for each in bindings:
            yield from self.values(*each) if type(each) is Written else (each,)

    def _name(self, term: Name, frame: Frame) -> Iterable[Value]:
        module = frame.definition.module
        if (self.is_local or self.frameworks.configured) and names.is_global(term, frame):
            if self.is_local and any(module.units[u].name for u in module.candidates(term.name)):
                return (UNKNOWN,)
            if not self.is_local and (listed := names.as_listed(self.package, module, term.name)):
                return (listed,)
        return self._all(names.lookup(self.package, term.name, frame))

    def _import(self, term: Import, frame: Frame) -> Iterable[Value]:
        module = frame.definition.module
        stays = self._stays_in_file and term.name not in self.frameworks.packages
        if (self.is_local or stays) and self.package.find(module, term.module):
            return (UNKNOWN,)
        return self._all(names.imported(self.package, term, module))

    def _param(self, term: Param, frame: Frame) -> Iterable[Value]:
        given = frame.arguments.get(term)
        return self._all([given]) if given else (Written(term, frame),)

    def _define(self, term: Define, frame: Frame) -> Iterable[Value]:
        kind = Class if term.scope.kind == "class" else Function
        return (kind(frame.definition.sibling(term.scope), frame),)

    def is_possible(self, path: Path, frame: Frame) -> bool:
        """False where a test of a parameter's type rules the path out for this very call."""
        tests = terms.holds(path) if frame.call or not frame.is_general else ()
        return all(outcome(self, term, frame) in (None, truth) for term, truth in tests)

    def _possible(self, arms: Arms, frame: Frame) -> Arms:
        return [arm for arm in arms if self.is_possible(arm[0], frame)]

    def _choice(self, term: Choice, frame: Frame) -> Iterable[Value]:
        found = [*self._among(term.arms, frame)]
        # A module's `__getattr__` may supply what only a type checker sees it import.
        is_lazy = not found and frame.definition.is_module
        return [v for _, each in term.arms for v in self.values(each, frame)] if is_lazy else found

    def _among(self, arms: Arms, frame: Frame) -> Iterator[Value]:
        for path, term in self._choose(arms, frame) if len(arms) > 1 else arms:
            found = self.values(term, frame)
            if any(map(may_be_none, found)) and terms.excludes_none(path, term):
                found = tuple(filter(None, map(_without_none, found)))
            yield from found

    def _op(self, term: Op, frame: Frame) -> Iterable[Value]:
        if term is terms.UNBOUND:
            return ()
        if term.name in ("And", "Or") and len(term.operands) == 2:
            left, right = term.operands
            stops = term.name == "Or"
            arms: Arms = [((Test(left, stops),), left), ((Test(left, not stops),), right)]
            return self._among(arms, frame)
        if term.name == terms.ITEM:
            return self._containers.items(term.operands[0], None, term, frame)
        if term.name in (terms.AWAIT, terms.ENTERED):
            return (v for each in self.values(term.operands[0], frame) for v in self.run(each))
        return (Written(term, frame),)

    def run(self, value: Value) -> Values:
        """What awaiting it gives, or entering it. Most context managers give themselves."""
        if not isinstance(value, Suspended):
            return (value,)
        jumps = value.frame.scope.yields or value.frame.scope.returns
        return tuple(self._among([(each.path, each.value) for each in jumps], value.frame))

    def _attr(self, term: Attr, frame: Frame) -> Iterator[Value]:
        if self.frameworks.configured:
            dotted = f"{self.package.dotted(frame.definition.module.path)}.{terms.spelling(term)}"
            if self.frameworks.is_configured(dotted):
                yield External(dotted)
                return
        bases = self.values(term.base, frame)
        # A stand-in for a framework that is not installed says nothing about launches.
        real = [b for b in bases if type(b) is External and b.name in self.frameworks.packages]
        for base in real or bases:
            if type(base) is External:
                is_unknown = base.name[0] == "?" and base is not UNKNOWN
                yield base if is_unknown else External(f"{base.name}.{term.name}")
            elif not constant(base) or term.name == "join":
                yield from self._member(base, term.name) or [
                    Derived(f"{self._prefix(base)}.{term.name}", term, frame)
                ]

    def _prefix(self, base: Value) -> str:
        """The name under which the packs list this value's methods."""
        if isinstance(base, Instance) and self._reads_fields:
            outside = [b.name for b in self.classes.lineage(base.of) if isinstance(b, External)]
            return outside[0] if outside else "?"
        if isinstance(base, Derived) and base.name[0] != "?" and base.name.count(".") < 8:
            return base.name if self.frameworks.roles(base.name) else "?"
        return "?"

    def _member(self, base: Value, name: str) -> list[Value]:
        if isinstance(base, Namespace):
            return [*self._all(names.member(self.package, base.location, name))]
        if isinstance(base, Class | Instance | Super):
            return self.classes.attribute(base, name)
        if isinstance(base, Function):
            return [base] if name in ("__call__", "__wrapped__", "__func__") else []
        if isinstance(base, Written) and isinstance(base.term, Param):
            is_read = self._reads_fields or self._stays_in_file
            kinds = self.classes.types_of(bare_param(base), base.frame) if is_read else []
            kinds = [k for k in kinds if self._reads_fields or self.classes.has(k, name)]
            return [value for each in kinds for value in self.classes.attribute(each, name)]
        if isinstance(base, Written) and isinstance(base.term, Items):
            is_namespace = base.term.kind == builtin_calls.NAMESPACE
            return (
                [*self._containers.elements(base.term, base.frame, Const(name))]
                if is_namespace
                else []
            )
        return []

    def _index(self, term: Index, frame: Frame) -> Iterable[Value]:
        return self._containers.items(term.base, term.key, term, frame)

    def _call(self, call: Call, frame: Frame) -> Iterator[Value]:
        func = call.func
        if isinstance(func, Attr) and (plain := builtin_calls.method(call)):
            bases = self.values(func.base, frame)
            is_container = func.name in ("get", "setdefault") or any(map(is_items, bases))
            if is_container and not any(type(b) in (Instance, Namespace, External) for b in bases):
                yield from self.values(plain, frame)
                return
        if decorates_class(call):  # which keeps its members
            yield from self.values(call.args[0], frame)
            return
        found = [v for f in self._callees.values(func, frame) for v in self.result(f, call, frame)]
        if call.is_decorator and not any(isinstance(each, Instance) for each in found):
            inner = self.values(call.args[0], frame)
            found = [v for v in inner if self.is_kernel(v)] or found  # however it is wrapped
        yield from found

    def is_kernel(self, value: Value) -> bool:
        return not KERNEL_MAKERS.isdisjoint(self.frameworks.roles(maker_of(value)))

    def result(self, callee: Value, call: Call, frame: Frame) -> Iterable[Value]:
        if isinstance(callee, Class):
            return (Instance(callee, Written(call, frame)),)
        if isinstance(callee, Instance):
            found = [v for f in self.as_functions(callee) for v in self.result(f, call, frame)]
            return found or (Derived("?", call, frame),)
        if isinstance(callee, Function):
            if not (inner := self.enter(callee, call, frame)):
                return (OVER_BUDGET,)
            is_suspended = inner.scope.yields or inner.scope.is_async
            return (Suspended(inner),) if is_suspended else self.returned(inner)
        if constant(callee):
            return ()
        return (callee,) if callee is OVER_BUDGET else self._outside(callee, call, frame)

    def returned(self, frame: Frame) -> Values:
        return tuple(self._among([(each.path, each.value) for each in frame.scope.returns], frame))

    def _outside(self, callee: Value, call: Call, frame: Frame) -> Iterable[Value]:
        name = self.called_name(callee, call)
        roles, short = self.frameworks.roles(name), name.removeprefix("builtins.")
        if plain := builtin_calls.function(name, roles, call):
            return self.values(plain, frame)
        if short == "super" and (receiver := self._receiver(frame)):
            return (receiver,)
        if short == "type" and len(call.args) == 1:
            owners = [v.of for v in self.typed(call.args[0], frame) if isinstance(v, Instance)]
            return owners or (UNKNOWN,)
        is_wrapper = call.is_decorator or (roles & _DECORATORS and "any-guards" not in roles)
        if not is_wrapper or roles & KERNEL_MAKERS or not call.args:
            return (Derived(name, call, frame),)
        wrapped = self.values(call.args[0], frame)
        if name == "functools.partial":
            return [_partial(each, Written(call, frame)) for each in wrapped]
        kind = "property" if name.endswith("cached_property") else short
        if kind in _METHOD_KINDS:
            return [v._replace(kind=kind) if isinstance(v, Function) else v for v in wrapped]
        is_option = all(map(constant, wrapped)) and not call.is_decorator  # as in `lru_cache(8)`
        return (Derived(name, call, frame),) if is_option else wrapped

    def called_name(self, callee: Value, call: Call) -> str:
        """The dotted name that says what this call of something unread does."""
        if isinstance(callee, Derived) and isinstance(callee.term, Call):
            roles = self.frameworks.roles(callee.name)
            is_unfinished = roles & _TAKE_FUNCTIONS and not callee.term.args
            if call.is_decorator or is_unfinished or roles & _DECORATORS:
                return callee.name
            return name_of(callee) if roles else "?"
        is_item = isinstance(callee, Derived) and not isinstance(callee.term, Attr)
        return name_of(callee) + "[]" * is_item or "?"

    def typed(self, term: Term, frame: Frame) -> list[Value]:
        """The values, with each parameter of an open frame replaced by what its type says."""
        found: list[Value] = []
        for value in self.values(term, frame):
            is_given = isinstance(value, Written) and isinstance(value.term, Param)
            if is_given and isinstance(value, Written):
                found += self.classes.types_of(bare_param(value), value.frame) or [value]
            else:
                found.append(value)
        return found

    def _receiver(self, frame: Frame) -> Super | None:
        of = class_of(frame.function.closure) if frame.scope.params else None
        found = self.typed(frame.scope.params[0], frame) if of else []
        receiver = next((each for each in found if isinstance(each, Instance | Class)), None)
        return Super(receiver, of.definition) if of and receiver else None

    def as_functions(self, value: Value) -> list[Function]:
        """What runs when the value is called."""
        found = [value]
        if isinstance(value, Instance):
            name = "__call__" if self.classes.members(value.of, "__call__") else "forward"
            found = self.classes.method(value, name)
        return [each for each in found if isinstance(each, Function)]

    def enter(self, callee: Value, call: Call, frame: Frame) -> Frame | None:
        """None if the budget is spent, or if it is already running within itself."""
        if not isinstance(callee, Function):
            return None
        if sum(each.definition is callee.definition for each in frame.chain()) > 2:
            return None
        inner = frame.enter(callee, call)
        return inner if self.budget.allows(inner) else None

    def frames(self, call: Call, frame: Frame) -> list[Frame]:
        """The runs of the project's own functions that this call may start."""
        found: list[Frame] = []
        for callee in self._callees.typed(call.func, frame):
            if isinstance(callee, Class):
                found += self.classes.initialisers(Instance(callee, Written(call, frame)))[:1]
            for function in self.as_functions(callee):
                found += filter(None, [self.enter(function, call, frame)])
        return found


class _Present(Param):
    """A parameter, where it is known not to be None."""

    __slots__ = ("original",)
    original: Param


def bare_param(value: Written) -> Param:
    assert isinstance(value.term, Param)
    return value.term.original if isinstance(value.term, _Present) else value.term


def may_be_none(value: Value) -> bool:
    if not isinstance(value, Written):
        return False
    return value.term is terms.NONE or (
        type(value.term) is Param and value.term.default is terms.NONE
    )


def _without_none(value: Value) -> Value | None:
    if not may_be_none(value) or not isinstance(value, Written):
        return value
    if not isinstance(value.term, Param):
        return None
    present = _Present(value.term.name, value.term.kind, None, value.term.annotation)
    present.original = value.term
    return Written(present, value.frame)


def _partial(value: Value, call: Written) -> Value:
    is_function = isinstance(value, Function)
    return value._replace(partials=(*value.partials, call)) if is_function else value  # type: ignore[union-attr, call-arg]


def decorates_class(term: Term) -> bool:
    if not isinstance(term, Call) or not term.is_decorator:
        return False
    inner = term.args[0]
    return inner.scope.kind == "class" if isinstance(inner, Define) else decorates_class(inner)


_RULES: dict[type, Callable[..., Iterable[Value]]] = {
    Name: Evaluator._name,
    Import: Evaluator._import,
    Param: Evaluator._param,
    _Present: Evaluator._param,
    Define: Evaluator._define,
    Choice: Evaluator._choice,
    Op: Evaluator._op,
    Attr: Evaluator._attr,
    Index: Evaluator._index,
    Call: Evaluator._call,
}
