"""Bases, members and fields of the project's classes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from devguard.linter.semantic import names
from devguard.linter.semantic.modules import Definition
from devguard.linter.semantic.stores import puts
from devguard.linter.semantic.values import (
    Class,
    External,
    Frame,
    Function,
    Instance,
    Super,
    Value,
    Written,
    name_of,
    open_frame,
)
from devguard.linter.syntax.terms import Attr, Call, Const, Name, Param, Term, bare, last_name, walk

if TYPE_CHECKING:
    from devguard.linter.semantic.evaluator import Evaluator


def class_of(body: Frame) -> Class | None:
    """The class whose body runs in this frame."""
    definition = body.definition.body_of
    if definition is None or definition.parent is None:
        return None
    return Class(definition, body.closure or open_frame(definition.parent))


def bodies(of: Class, name: str, is_binder: bool = True) -> list[Frame]:
    """The parts of the class's body that may bind the word, or else that hold it."""
    module, unit = of.definition.module, of.definition.unit
    found = [of.closure.nested(of.definition)]
    if module.units[unit].kind == "class" and module.definitions(unit)[-1] is of.definition:
        units = module.candidates(name, unit) if is_binder else module.mentions(name)
        found += [
            open_frame(module.definitions(u)[0]) for u in units if module.units[u].owner == unit
        ]
    return found


def methods(bodies: list[Frame], receiver: Value | None = None) -> Iterator[Frame]:
    for body in bodies:
        for child in body.scope.children:
            if child.kind == "def" and child.params:
                yield body.nested(body.definition.sibling(child), receiver)


class Classes:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._lines: dict[Class, list[Class | External]] = {}

    def lineage(self, of: Class) -> list[Class | External]:
        """The class and its ancestors, in the order in which members are looked for."""
        if of not in self._lines:
            line = self._lines[of] = [of]
            for term in of.definition.scope.bases:
                for base in self._evaluator.values(term, of.closure):
                    above = self.lineage(base) if isinstance(base, Class) else []
                    line += [External(name_of(base))] if name_of(base) else list(above)
            self._lines[of] = list(reversed(dict.fromkeys(reversed(line))))
        return self._lines[of]

    def own_lineage(self, of: Class) -> Iterator[Class]:
        yield of  # often enough, and it needs no other file
        yield from (each for each in self.lineage(of) if isinstance(each, Class) and each != of)

    def inherits(self, of: Class, role: str) -> bool:
        roles = self._evaluator.frameworks.roles
        return any(isinstance(b, External) and role in roles(b.name) for b in self.lineage(of))

    def members(self, of: Class, name: str, after: Definition | None = None) -> list[Written]:
        for each in self.own_lineage(of):
            if after:
                after = None if each.definition is after else after
            elif found := [b for b in bodies(each, name) if name in b.scope.final]:
                return [Written(body.scope.final[name], body) for body in found]
        return []

    def has(self, owner: Class | Instance, name: str) -> bool:
        return bool(self.members(owner.of if isinstance(owner, Instance) else owner, name))

    def attribute(self, base: Class | Instance | Super, name: str) -> list[Value]:
        receiver, after = base if isinstance(base, Super) else (base, None)
        of = receiver.of if isinstance(receiver, Instance) else receiver
        members = self.members(of, name, after)
        if not members and name == "apply" and self.inherits(of, "autograd-functions"):
            forwards = self.attribute(of, "forward")
            return [f._replace(receiver=Instance(of)) for f in forwards if isinstance(f, Function)]
        found = [
            each
            for written in members
            for value in self._evaluator.values(*written)
            for each in self._bound(value, receiver, of)
        ]
        is_method = any(isinstance(each, Function) for each in found)
        if isinstance(receiver, Instance) and not (is_method or after or name.startswith("__")):
            found += [
                v for each in self.field(receiver, name) for v in self._evaluator.values(*each)
            ]
        return found

    def method(self, instance: Instance, name: str) -> list[Value]:
        return self.attribute(instance, name) if self.has(instance, name) else []

    def _bound(self, value: Value, receiver: Class | Instance, of: Class) -> tuple[Value, ...]:
        if not isinstance(value, Function) or value.receiver or value.kind == "staticmethod":
            return (value,)
        if value.kind == "classmethod":
            return (value._replace(receiver=of),)
        if isinstance(receiver, Class):
            return (value,)
        bound = value._replace(receiver=receiver)
        if value.kind == "property":
            return self._evaluator.returned(value.closure.nested(value.definition, receiver))
        return (bound,)

    def field(self, instance: Instance, name: str) -> list[Written]:
        """What the instance's methods assign to it."""
        if instance.entered and (found := _assigned(instance.entered, name)):
            return found
        made, found = instance._replace(entered=None), []
        starts = self.initialisers(made)
        for frame in starts:
            found += _assigned(frame, name)
        if made.made and not starts:
            found += self._by_position(made.of, made.made, name)
        done = {frame.definition for frame in (*starts, instance.entered) if frame}
        for each in self.own_lineage(made.of):
            module = each.definition.module
            units = names.may_assign(module, name)
            own = [b for b in bodies(each, "") if b.definition.unit in units]
            own += [
                open_frame(module.definitions(unit)[0])
                for unit in units
                if module.units[unit].owner == each.definition.unit
            ]
            for frame in methods(own, made if made.made else None):
                found += _assigned(frame, name) if frame.definition not in done else []
        return found

    def initialisers(self, instance: Instance) -> list[Frame]:
        """The runs of `__init__`, and of the bases' that it calls."""
        if not instance.made or not isinstance(call := instance.made.term, Call):
            return []
        callees = self.method(instance, "__init__")
        enter = self._evaluator.enter
        found = [f for each in callees if (f := enter(each, call, instance.made.frame))]
        for frame in found:
            for inner in frame.scope.calls:
                if last_name(inner.func) == "__init__":
                    found += self._evaluator.frames(inner, frame)
        return found

    def _by_position(self, of: Class, made: Written, name: str) -> list[Written]:
        """The argument for a field of a dataclass or a named tuple."""
        call, module = made.term, of.definition.module
        assert isinstance(call, Call)
        if name in call.keywords:
            return [Written(call.keywords[name], made.frame)]
        units = [u for u, each in enumerate(module.units) if each.owner == of.definition.unit]
        tops = [module.definitions(u)[0].scope for u in units if not module.units[u].name]
        fields = [field for scope in (of.definition.scope, *tops) for field in scope.fields]
        given = dict(zip(fields, call.args, strict=False))
        return [Written(given[name], made.frame)] if name in given else []

    def types_of(self, param: Param, frame: Frame) -> list[Class | Instance]:
        """What a parameter of an open frame is known to be: its method's receiver, or annotated."""
        definition, closure = frame.definition, frame.function.closure
        is_first = param is frame.scope.params[0] and not param.kind
        if is_first and (of := class_of(closure)) and not definition.is_decorated("staticmethod"):
            return [of if definition.is_decorated("classmethod") else Instance(of)]
        annotated = annotation_values(self._evaluator, param, frame)
        return [Instance(each) for each in annotated if isinstance(each, Class)]


def annotation_values(evaluator: Evaluator, param: Param, frame: Frame) -> list[Value]:
    """Everything that the annotation names, inside `Optional`, unions and strings too."""
    terms = list(walk(param.annotation)) if param.annotation else []
    bases = {term.base for term in terms if isinstance(term, Attr)}
    named = [term for term in terms if isinstance(term, Name | Attr) and term not in bases]
    for term in terms:
        if isinstance(term, Const) and isinstance(term.value, str):
            first, *rest = term.value.split(".")
            named.append(Name(first))
            for part in rest:
                named[-1] = Attr(named[-1], part)
    return [value for term in named for value in evaluator.values(term, frame.function.closure)]


def _assigned(frame: Frame, name: str) -> list[Written]:
    """What a method leaves in an attribute of its first parameter."""
    receiver = frame.scope.params[0] if frame.scope.params else None
    if final := receiver and frame.scope.final.get(f"{receiver.name}.{name}"):
        return [Written(final, frame)]
    return [
        Written(put.value, frame)
        for put in puts(frame.scope)
        if not put.keys and is_field(put.holder, frame) and last_name(put.holder) == name
    ]


def is_field(term: Term, frame: Frame) -> bool:
    """Whether this is an attribute of a method's own receiver."""
    if not isinstance(term, Attr) or not frame.definition.owner:
        return False
    is_first = [bare(term.base)] == frame.scope.params[:1]
    return is_first and not frame.definition.is_decorated("staticmethod")
