"""Follows a method or a field to its uses: in its class, in subclasses, and through instances."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from devguard.linter.semantic import classes
from devguard.linter.semantic.evaluator import Evaluator
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.references import References, terms_named
from devguard.linter.semantic.trails import CALL, ON_CALL, Found, Trail, Use, calls_among, entry
from devguard.linter.semantic.values import (
    Class,
    Derived,
    Frame,
    Instance,
    Super,
    Value,
    Written,
    open_frame,
)
from devguard.linter.syntax import search, terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Define,
    Index,
    Name,
    Param,
    Term,
)

if TYPE_CHECKING:
    from devguard.linter.semantic.uses import Follower

_UNNAMED = (*ON_CALL, "__init__")  # they run when an object or its class is called


class Members:
    def __init__(self, evaluator: Evaluator, references: References, follower: Follower) -> None:
        self._evaluator, self._classes = evaluator, evaluator.classes
        self._references, self._follow, self._step = references, follower.follow, follower.step
        self._seen: set[tuple[Class, str, Trail]] = set()

    def uses(self, of: Class, name: str, trail: Trail) -> Found:
        """The value is an attribute of the class, or of its instances."""
        of = trail.instance.of if trail.instance else of
        if (of, name, trail) in self._seen:
            return
        self._seen.add((of, name, trail))
        body, inner = of.closure.nested(of.definition), trail.then(name)
        if name in ("backward", "vjp") and self._classes.inherits(of, "autograd-functions"):
            yield Use("backward", body)
            inner = inner._replace(is_hidden=True)
        elif name.startswith("__") and name.endswith("__") and name not in ("__init__", "__call__"):
            yield entry(body, None, "is called by Python itself")
        for part in () if trail.instance else classes.bodies(of, name, is_binder=False):
            for term in part.scope.named.get(name, ()):  # as in `__call__ = forward`
                yield from self._follow(term, part, trail) if isinstance(term, Name) else ()
        if trail.instance and trail.instance.made:
            for each in self._classes.own_lineage(of):
                yield from self._on_receiver(each, inner, trail.instance)
            yield from self._follow(*trail.instance.made, inner)
        else:
            yield from self._of_any_instance(of, inner)

    def _of_any_instance(self, of: Class, trail: Trail) -> Found:
        """The near uses come first. They are cheap, and one that is unguarded ends a search."""
        name, is_used = trail.route[0], False
        is_unnamed = name in _UNNAMED
        near = chain(
            (
                use
                for each in self._classes.own_lineage(of)
                for use in self._on_receiver(each, trail, None if each is of else Instance(of))
            ),
            () if is_unnamed else self._where_known(of, trail),
        )
        for use in near:
            is_used = True
            yield use
        if is_used or is_unnamed:
            yield from self._follow(
                of.definition.scope.define, of.closure, trail._replace(is_class=True)
            )
            yield from self._on_any_receiver(of, of.definition.module, trail) if is_unnamed else ()
            yield from self._where_self_goes(of, trail)
        elif not trail.is_private and self._is_named_elsewhere(of, name):
            yield entry(of.closure, None, "may be called on an object of unknown type")

    def _where_self_goes(self, of: Class, trail: Trail) -> Found:
        """The calls on an instance that one of its own methods calls or hands on."""
        name, module = trail.route[0], of.definition.module
        signs = ("(",) if name in ON_CALL else (",", ")") * self._is_named_elsewhere(of, name)
        for index, unit in enumerate(module.units):
            if unit.owner != of.definition.unit or unit.kind != "def":
                continue
            wanted = (",",) if not signs and index in module.mentions("getattr") else signs
            if wanted and search.first_parameter_precedes(module.source, unit, wanted):
                for method in classes.methods([open_frame(module.definitions(index)[0])]):
                    yield from self._given_itself(method, trail._replace(is_hidden=True))

    def _given_itself(self, method: Frame, trail: Trail) -> Found:
        own = method.scope.params[0]
        if not method.definition.is_decorated("staticmethod", "classmethod"):
            for user in (each for each in method.scope.users[own] if isinstance(each, Call)):
                found = self._step(own, user, method, trail)
                yield from calls_among(found)

    def _is_named_elsewhere(self, of: Class, name: str) -> bool:
        paths = self._evaluator.package.paths_with("attributes", name)
        return any(path != of.definition.module.path for path in paths)

    def _where_known(self, of: Class, trail: Trail) -> Found:
        """`anything.name` in the files that name the class, or an object of its own file."""
        package, module = self._evaluator.package, of.definition.module
        yield from self._on_any_receiver(of, module, trail)
        having = set(package.paths_with("attributes", trail.route[0])) - {module.path}
        words = [of.definition.scope.name]
        for unit in module.mentions(words[0]) if having else ():
            is_top = module.units[unit].owner < 0
            words += (
                module.definitions(unit)[0].scope.final
                if is_top and not module.units[unit].name
                else [module.units[unit].name] * is_top
            )
        paths = having & {path for word in words for path in package.paths_naming(word)}
        for user in self._references.modules(sorted(paths)):
            yield from self._on_any_receiver(of, user, trail)

    def _on_receiver(self, of: Class, trail: Trail, receiver: Instance | None) -> Found:
        """`self.name` and `super().name` in the methods of a class."""
        name = trail.route[0]
        for method in classes.methods(classes.bodies(of, name, is_binder=False), receiver):
            for term, frame in _attributes(method, name):
                if any(
                    _is_receiver(each, method) for each in self._evaluator.values(term.base, frame)
                ):
                    yield from self._follow(term, frame, trail.onward())

    def _on_any_receiver(self, of: Class, module: Module, trail: Trail) -> Found:
        """A receiver of unknown type may be an instance. Then only a call counts as a use."""
        name = trail.route[0]
        # `loss.backward()` is a tensor's method. It reaches a Function's through the engine.
        is_static = name == "backward" and self._classes.inherits(of, "autograd-functions")
        for unit, offsets in module.mentions(name).items() if name[:2] != "__" else ():
            is_read = any(search.before(module.source, at) == "." for at in offsets)
            for term, frame in terms_named(module, unit, name) if is_read else ():
                bases = self._evaluator.typed(term.base, frame) if isinstance(term, Attr) else []
                if any(self._has_member_of(each, of, name) for each in bases):
                    yield from self._follow(term, frame, trail.onward())
                elif any(map(_is_untyped, bases)) and trail.route[1:] == (CALL,) and not is_static:
                    found = self._follow(term, frame, trail.onward())
                    yield from calls_among(found)

    def _has_member_of(self, value: Value, of: Class, name: str) -> bool:
        """Whether its `name` may be that class's: by inheritance, or as an override."""
        its = value.receiver if isinstance(value, Super) else value
        its = its.of if isinstance(its, Instance) else its
        if not isinstance(its, Class):
            return False
        if isinstance(value, Instance) and not value.made and its in self._classes.lineage(of):
            return True
        found = self._classes.members(its, name, value.after if isinstance(value, Super) else None)
        homes = [classes.class_of(each.frame) for each in found]
        return of in homes or (not homes and of in self._classes.lineage(its))

    def class_let_go(self, user: Term, frame: Frame, trail: Trail) -> Found:
        """A class that is picked at run time may have its instances made and used anywhere."""
        users = frame.scope.users.get(user, ())
        is_test = users and all(
            isinstance(u, Call) and terms.last_name(u.func).startswith("is") for u in users
        )
        if not trail.is_private and not is_test and not any(isinstance(u, Index) for u in users):
            yield entry(frame, None, "belongs to a class that is handed on as a value")

    def in_header(self, term: Term, user: Define, frame: Frame, trail: Trail) -> Found:
        """It is a base of a class, or the default or the type of a parameter."""
        definition, name = frame.definition.sibling(user.scope), trail.route[0]
        if term in user.scope.bases and trail.is_class:
            child = Class(definition, frame)
            overrides = any(name in body.scope.final for body in classes.bodies(child, name))
            yield from self._on_receiver(child, trail, None)
            others = [each for each in user.scope.bases if each is not term and not overrides]
            for mixin in (v for each in others for v in self._evaluator.values(each, frame)):
                if isinstance(mixin, Class):
                    yield from self._on_receiver(mixin, trail, None)
            yield from () if overrides else self._follow(user, frame, trail)
        for param in user.scope.params:
            if param.default is term:
                yield from self._follow(param, frame.nested(definition), trail)
            elif param.annotation is term and trail.is_class and name != "__init__":
                inner = trail._replace(is_class=False)
                found = self._follow(param, frame.nested(definition), inner)
                yield from calls_among(found)


def _attributes(frame: Frame, name: str) -> Iterator[tuple[Attr, Frame]]:
    yield from ((t, frame) for t in frame.scope.named.get(name, ()) if isinstance(t, Attr))
    for child in frame.scope.children:
        yield from _attributes(frame.nested(frame.definition.sibling(child)), name)


def _is_receiver(value: object, method: Frame) -> bool:
    first = Written(method.scope.params[0], method)
    return isinstance(value, Super) or value in (first, method.function.receiver)


def _is_untyped(value: object) -> bool:
    if isinstance(value, Derived):
        return value.name.startswith("?")
    return (
        isinstance(value, Written) and isinstance(value.term, Param) and not value.term.annotation
    )
