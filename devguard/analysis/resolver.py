"""Works out what a term can be, by following names, attributes and the project's own functions."""

from collections.abc import Iterable, Iterator
from itertools import islice

from devguard.analysis import names
from devguard.analysis.names import Binding
from devguard.analysis.package import Package
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Choice,
    Const,
    Def,
    Free,
    Imported,
    Index,
    Items,
    Local,
    Op,
    Param,
    Path,
    Term,
    Test,
    bare,
    is_starred,
    last_name,
    walk,
)
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.analysis.syntax.sketch import Chain
from devguard.analysis.tracking import tracked
from devguard.analysis.values import (
    ANYTHING,
    Class,
    Definition,
    Frame,
    Function,
    Instance,
    Namespace,
    Option,
    Outside,
    Placed,
    Plain,
    Result,
    Tests,
    Value,
)

_MAX_CALL_DEPTH = 6
_MAX_OPTIONS = 24


def placed(path: Path, frame: Frame) -> Tests:
    return tuple([(test, frame) for test in path])


class Resolver:
    def __init__(self, package: Package) -> None:
        self.package = package
        self.packs = package.packs

    def values(self, term: Term, frame: Frame) -> list[Value]:
        return [value for value, _ in self.options(term, frame)]

    @tracked([])
    def options(self, term: Term, frame: Frame) -> list[Option]:
        return self._resolve(term, frame)[:_MAX_OPTIONS]

    def roles(self, term: Term, frame: Frame) -> frozenset[str]:
        """What the packs say that a name, or the call of one, does."""
        found: frozenset[str] = frozenset()
        for value in self.values(term, frame):
            found |= self.packs.roles(value.name)
        return found

    def decorator_roles(self, definition: Definition) -> frozenset[str]:
        found = [self.roles(head, definition.outer_frame) for head, _ in definition.decorator_heads]
        return frozenset[str]().union(*found)

    def expand(self, bindings: Iterable[Binding], tests: Tests = ()) -> list[Option]:
        found: list[Option] = []
        for binding in bindings:
            if isinstance(binding, Value):
                found.append((binding, tests))
            else:
                found += [(value, tests + more) for value, more in self.options(*binding)]
        return found

    def _arms(self, arms: Iterable[tuple[Path, Term]], frame: Frame) -> list[Option]:
        found = (
            o for path, term in arms for o in self.expand([(term, frame)], placed(path, frame))
        )
        return list(islice(found, _MAX_OPTIONS))

    def _resolve(self, term: Term, frame: Frame) -> list[Option]:
        if isinstance(term, Free):
            return self._global(term, frame)
        if isinstance(term, Local):
            return self.options(term.value, frame)
        if isinstance(term, Attr):
            if dotted := names.configured(self.package, term, frame):
                return [(Outside(dotted), ())]
            return [
                (value, tests + more)
                for base, tests in self.options(term.base, frame)
                for value, more in self.attribute(base, term.name)
            ]
        if isinstance(term, Call):
            return [
                (value, tests + more)
                for callee, tests in self.options(term.func, frame)
                for value, more in self.call(callee, term, frame)
            ]
        match term:
            case Imported():
                return self.expand(names.imported(self.package, term, frame.definition.module))
            case Choice():
                return self._arms(term.arms, frame)
            case Param():
                return self._parameter(term, frame)
            case Def():
                return [(names.defined(frame.definition.sibling(term.scope), frame), ())]
            case Index():
                return self._item(term, term.base, bare(term.key), frame)
            case Op(name="each"):
                return self._item(term, term.operands[0], term, frame)
            case Op(name="Or", operands=(left, right)):
                return self._arms([((Test(left),), left), ((Test(left, False),), right)], frame)
        return [(Plain(term, frame), ())]

    def _global(self, term: Free, frame: Frame) -> list[Option]:
        found = self.expand(names.free_name(self.package, term.name, frame))
        here = frame.definition
        if not found and not here.index and (NO_CLASS, term.name) in here.module.outline.binders:
            return []  # the branch on which the module does not bind it
        return found or [(Outside(f"?.{term.name}", ANYTHING), ())]

    def _parameter(self, param: Param, frame: Frame) -> list[Option]:
        frame = next(
            (f for f in names.enclosing(frame) if f.definition.index == param.scope), frame
        )
        definition = frame.definition
        if param.name in frame.arguments:
            return self.expand([frame.arguments[param.name]])
        if param.position == 0 and definition.owner and not self._is_static(definition):
            return [(frame.receiver or Instance(definition.owner), ())]
        return [(Plain(param, frame), ())]

    def _is_static(self, method: Definition) -> bool:
        return any(last_name(head) == "staticmethod" for head, _ in method.decorator_heads)

    def _item(self, term: Term, container: Term, key: Term, frame: Frame) -> list[Option]:
        found: list[Option] = []
        for base, tests in self.options(container, frame):
            if isinstance(base, Plain) and isinstance(base.term, Items):
                held = [(each, base.frame) for each in _select(base.term, key)]
                found += self.expand([*held, *self._stored(container, frame)], tests)
            else:
                found.append((Plain(term, frame), tests))
        return found or [(Plain(term, frame), ())]

    def _stored(self, container: Term, frame: Frame) -> Iterator[Placed]:
        """What this function puts into the container."""
        name = last_name(container)
        for store in frame.definition.scope.stores:
            if isinstance(store.target, Index) and last_name(store.target.base) == name:
                yield store.value, frame

    def attribute(self, base: Value, name: str) -> list[Option]:
        found: list[Option] = []
        if isinstance(base, Namespace):
            return self.expand(names.in_namespace(self.package, base.location, name))
        if isinstance(base, Class | Instance):
            found = self._member(base, name)
        elif isinstance(base, Function) and name in ("fn", "__wrapped__", "__func__"):
            found = [(base, ())]
        elif isinstance(base, Plain) and isinstance(base.term, Param) and base.term.annotation:
            classes = self._annotated(base.term.annotation, base.frame.definition)
            found = [o for each in classes for o in self._member(Instance(each.definition), name)]
        elif isinstance(base, Result) and name in base.call.keywords:  # a namespace or a record
            found = self.options(base.call.keywords[name], base.frame)[:]
            found = found if base.name.endswith("Namespace") else []
        return found or [(Outside(f"{base.name}.{name}", base), ())]

    def _annotated(self, annotation: Term, function: Definition) -> list[Class]:
        parts: list[Term] = []
        for term in walk(annotation, (Op,)):
            if isinstance(term, Const):  # quoted
                chains = (
                    Chain(tuple(each.strip().split(".")), False)
                    for each in str(term.value).split("|")
                )
                parts += map(function.term_for, chains)
            else:
                parts.append(term)
        values = [value for part in parts for value in self.values(part, function.frame)]
        return [value for value in values if isinstance(value, Class)]

    @tracked([])
    def lineage(self, definition: Definition) -> list[Value]:
        """The class and its ancestors, nearest first."""
        found: list[Value] = [Class(definition)]
        for base in definition.bases:
            head = base.base if isinstance(base, Index) else base
            for value in self.values(head, definition.outer_frame):
                more = self.lineage(value.definition) if isinstance(value, Class) else [value]
                found += [each for each in more if each not in found]
        return found

    def ancestors(self, definition: Definition) -> list[Definition]:
        """The project's own classes in the lineage."""
        return [each.definition for each in self.lineage(definition) if isinstance(each, Class)]

    def inherits(self, definition: Definition, role: str) -> bool:
        return any(role in self.packs.roles(each.name) for each in self.lineage(definition))

    def _member(self, base: Class | Instance, name: str) -> list[Option]:
        classes = self.ancestors(base.definition)
        if isinstance(base, Instance) and base.skip_own:
            classes, base = classes[1:], Instance(base.definition)
        if name == "apply" and self.inherits(base.definition, "autograd-functions"):
            own = self._class_member(classes, name, base)
            return own or self._class_member(classes, "forward", base)
        found = self._class_member(classes, name, base)
        if isinstance(base, Instance) and not any(isinstance(v, Function) for v, _ in found):
            return [o for each in classes for o in self._assigned(each, name, base)] or found
        return found

    def _class_member(self, classes: list[Definition], name: str, base: Value) -> list[Option]:
        for each in classes:
            if each.is_outlined:
                bindings = names.member(each.module, each.unit, name)
            else:
                bindings = (
                    [(each.scope.names[name], each.frame)] if name in each.scope.names else []
                )
            if bindings:
                return [o for v, tests in self.expand(bindings) for o in self._bind(v, tests, base)]
        return []

    def _bind(self, value: Value, tests: Tests, receiver: Value) -> list[Option]:
        if not isinstance(value, Function) or self._is_static(value.definition):
            return [(value, tests)]
        method = Function(value.definition, value.closure, receiver)
        heads = value.definition.decorator_heads
        if any(last_name(head).endswith("property") for head, _ in heads):
            frame = Frame(method.definition, receiver=receiver, depth=_MAX_CALL_DEPTH - 2)
            return self._arms(method.definition.scope.returns, frame)
        return [(method, tests)]

    def _assigned(self, owner: Definition, name: str, instance: Instance) -> list[Option]:
        """What the class's methods leave in `self.name`."""
        found: list[Option] = []
        for method in methods_assigning(owner, name):
            frame = method.frame
            if method.name == "__init__" and instance.made:
                frame = self.enter(Function(method, None, instance), *instance.made)
            options = self._arms(method.scope.attributes.get(name, ()), frame)
            # Outside `__init__`, None only clears what was set before.
            found += [o for o in options if method.name == "__init__" or not is_none(o[0])]
        return found

    def call(self, callee: Value, call: Call, frame: Frame) -> list[Option]:
        if isinstance(callee, Class):
            return [(Instance(callee.definition, (call, frame)), ())]
        if isinstance(callee, Instance):
            methods = [v for v, _ in self._member(callee, "__call__") if isinstance(v, Function)]
            callee = methods[0] if methods else callee
        if isinstance(callee, Function) and _may_enter(callee.definition, frame):
            definition = callee.definition
            if not (definition.module.is_kernel(definition.unit) or definition.scope.yields):
                return self._arms(definition.scope.returns, self.enter(callee, call, frame))
        elif found := self._library_call(callee, call, frame):
            return found
        return [(Result(callee, call, frame), ())]

    def _library_call(self, callee: Value, call: Call, frame: Frame) -> list[Option]:
        name, args = callee.name, call.args
        if name == "builtins.super":
            owners = (outer.definition.owner for outer in names.enclosing(frame))
            owner = next(filter(None, owners), None)
            return [(Instance(owner, skip_own=True), ())] if owner else []
        if not args:
            return []
        if name == "builtins.getattr" and len(args) > 1:
            key = bare(args[1])
            wanted = str(key.value) if isinstance(key, Const) else "?"
            return [o for base in self.values(args[0], frame) for o in self.attribute(base, wanted)]
        if name == "typing.cast":
            return self.options(args[-1], frame)
        if "wrappers" in self.packs.roles(name) or (
            isinstance(callee, Result) and name == "functools.wraps"
        ):
            return [o for o in self.options(args[0], frame) if not _is_constant(o[0])]
        if name in ("?.get", "?.setdefault") and isinstance(call.func, Attr):
            held = self._item(call, call.func.base, bare(args[0]), frame)
            return held + self.expand([(default, frame) for default in args[1:]])
        return []

    def enter(self, function: Function, call: Call, frame: Frame) -> Frame:
        """The frame of this call of the function, with its parameters bound."""
        definition = function.definition
        if (call, definition) not in frame.callees:
            bound = isinstance(function.receiver, Instance) or any(
                last_name(head) == "classmethod" for head, _ in definition.decorator_heads
            )
            frame.callees[call, definition] = Frame(
                definition,
                _arguments(definition, call, frame, skipped=int(bound)),
                function.receiver,
                function.closure,
                (call, frame),
                frame.depth + 1,
            )
        return frame.callees[call, definition]


def _may_enter(function: Definition, frame: Frame) -> bool:
    """Not twice: with many branches, as in a tree walker, recursion would take for ever."""
    if frame.depth >= _MAX_CALL_DEPTH:
        return False
    while frame.site and frame.definition is not function:
        frame = frame.site[1]
    return not frame.site


def _arguments(
    function: Definition, call: Call, frame: Frame, skipped: int
) -> dict[str, Placed | Value]:
    stars = [n for n, arg in enumerate(call.args) if is_starred(arg)]
    positional = call.args[: stars[0]] if stars else call.args
    bound: dict[str, Placed | Value] = {}
    for param in function.scope.params:
        if param.name in call.keywords:
            bound[param.name] = call.keywords[param.name], frame
        elif 0 <= param.position - skipped < len(positional):
            bound[param.name] = positional[param.position - skipped], frame
        elif param.default and not stars:
            bound[param.name] = param.default, function.outer_frame
    return bound


def _select(items: Items, key: Term) -> tuple[Term, ...]:
    if isinstance(key, Const) and items.kind == "dict":
        pairs = zip(items.keys, items.values, strict=True)
        return tuple(v for k, v in pairs if not isinstance(k, Const) or k.value == key.value)
    if isinstance(key, Const) and items.kind != "built" and isinstance(key.value, int):
        return items.values[key.value :][:1]
    return items.values[:_MAX_OPTIONS]


def methods_assigning(owner: Definition, name: str) -> list[Definition]:
    module = owner.module
    if not owner.is_outlined:
        return [each for each in Definition.all_in(module, owner.unit) if each.owner is owner]
    units = module.outline.units
    found = [m.unit for m in module.mentions(name) if m.assigned and m.chain.parts[1:] == (name,)]
    inside = [u for u in dict.fromkeys(found) if units[u].owner == owner.unit]
    return [Definition.of(module, unit, 1) for unit in inside if units[unit].kind == "def"]


def _is_constant(value: Value) -> bool:
    return isinstance(value, Plain) and isinstance(value.term, Const)


def is_none(value: Value) -> bool:
    return isinstance(value, Plain) and isinstance(value.term, Const) and value.term.value is None
