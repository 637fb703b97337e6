"""Follows a value forward, to the places that call it or hand it to code that cannot be read."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from devguard.linter.semantic import classes, names
from devguard.linter.semantic.evaluator import KERNEL_MAKERS, Evaluator, decorates_class
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.references import Outlet, References, terms_named
from devguard.linter.semantic.registries import dispatchers
from devguard.linter.semantic.stores import LOOKUPS, puts
from devguard.linter.semantic.values import (
    Class,
    Derived,
    Frame,
    Instance,
    Namespace,
    Super,
    Value,
    Written,
)
from devguard.linter.syntax import search, terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Define,
    Import,
    Index,
    Items,
    Jump,
    Local,
    Name,
    Op,
    Param,
    Store,
    Term,
    With,
)

CALL, RUN = "()", "run"  # steps of a route. A generator or a coroutine is called, and then run.
_MAX_ROUTE = 4
_TOO_FAR = "is handed on too far to follow"
_UNNAMED = ("__call__", "__init__", "forward")  # they run when an object or its class is called
_SAME = ("__call__", "__wrapped__", "__func__", "fn", "func")
_OF_CONTAINERS = (*LOOKUPS, "values", "items", "copy", "popleft")
_CONTAINERS_OWN = frozenset((*dir(list), *dir(dict), *dir(set)))
_PASSING = (terms.ITEM, terms.STAR, terms.ENTERED, terms.AWAIT, "And", "Or", "Add", "BitOr")


class Use(NamedTuple):
    """`kind` is "call", "guard" for a guarding decorator, "backward", or "entry" with a reason."""

    kind: str
    frame: Frame
    site: Call | With | Op | None = None
    why: str = ""
    term: Term | None = None  # what stands for the value there
    is_held: bool = False  # it went through a container, so this may be a use of something else


class Trail(NamedTuple):
    """How to get from the value in hand to a run of the function that is being followed."""

    route: tuple[str, ...]  # attributes, `CALL` and `RUN`
    is_class: bool = False  # calling it gives an instance, on which the route goes on
    is_held: bool = False
    instance: Instance | None = None  # for a method: the one instance that matters
    is_hidden: bool = False  # code that cannot be read does not call it

    def then(self, *steps: str) -> Trail:
        return Trail((*steps, *self.route), False, self.is_held, None, self.is_hidden)

    def onward(self) -> Trail:
        return Trail(self.route[1:], False, self.is_held, None, self.is_hidden)

    @property
    def is_indirect(self) -> bool:
        return self.is_held or self.route[0] not in (CALL, RUN)

    @property
    def is_private(self) -> bool:
        first = self.route[0]
        return self.is_hidden or (first.startswith("_") and not first.endswith("__"))


Found = Iterator[Use | Outlet]


class Follower:
    """Yields lazily, so that a search which needs one use reads only the code that leads to it."""

    def __init__(
        self, evaluator: Evaluator, within: frozenset[str] | None = None, budget: int = 3000
    ) -> None:
        """`budget` bounds the steps through containers and objects. Plain uses are free."""
        self._evaluator, self._classes, self._budget = evaluator, evaluator.classes, budget
        self._references = References(evaluator, within)
        self._seen: set[object] = set()

    def uses(self, frame: Frame) -> Found:
        """Of the function that runs in this open frame."""
        scope, receiver = frame.scope, frame.function.receiver
        route = (CALL, RUN) if scope.yields or scope.is_async else (CALL,)
        instance = receiver if isinstance(receiver, Instance) else None
        return self.follow(scope.define, frame.function.closure, Trail(route, instance=instance))

    def follow(self, term: Term, frame: Frame, trail: Trail) -> Found:
        if (term, frame, trail) in self._seen:
            return
        self._seen.add((term, frame, trail))
        self._budget -= trail.is_indirect
        if len(trail.route) > _MAX_ROUTE or (trail.is_indirect and self._budget < 0):
            yield from [_entry(frame, None, _TOO_FAR)] * (self._budget >= -1)
            return
        if isinstance(term, Local | Param):
            yield from self._bound(term, frame, trail)
        for user in frame.scope.users.get(term, ()):
            yield from self._step(term, user, frame, trail)

    def _step(self, term: Term, user: Term, frame: Frame, trail: Trail) -> Found:
        route = trail.route
        if isinstance(user, Call | Store | Jump) and not self._evaluator.is_possible(
            user.path, frame
        ):
            return
        if isinstance(user, Call):
            if user.func is term:
                yield from self._called(user, frame, trail)
            else:
                yield from self._passed(term, user, frame, trail)
        elif route == (RUN,) and (isinstance(user, With) or _runs(user)):
            assert isinstance(user, With | Op)
            yield Use("call", frame, user, term=term)
        elif isinstance(user, Local | Choice) or (isinstance(user, Op) and user.name in _PASSING):
            yield from self.follow(user, frame, trail)
        elif trail.is_class and isinstance(user, Items | Store | Jump):
            yield from self._class_let_go(user, frame, trail)
        elif isinstance(user, Items) or (isinstance(user, Index) and user.base is term):
            yield from self.follow(user, frame, trail._replace(is_held=True))
        elif isinstance(user, Attr):
            yield from self._attribute(user, frame, trail)
        elif isinstance(user, Store) and user.value is term:
            yield from self._stored(user, frame, trail)
        elif isinstance(user, Jump):
            yield from self._returned(user, frame, trail)
        elif isinstance(user, Define):
            yield from self._in_header(term, user, frame, trail)

    def _class_let_go(self, user: Term, frame: Frame, trail: Trail) -> Found:
        """A class that is picked at run time may have its instances made and used anywhere."""
        users = frame.scope.users.get(user, ())
        is_test = users and all(
            isinstance(u, Call) and terms.last_name(u.func).startswith("is") for u in users
        )
        if not trail.is_private and not is_test and not any(isinstance(u, Index) for u in users):
            yield _entry(frame, None, "belongs to a class that is handed on as a value")

    def _or_escape(self, found: Found, frame: Frame, why: str, trail: Trail) -> Found:
        """A function that is kept, and that nothing here calls, is kept for other code."""
        is_used = (frame, why, trail) in self._seen
        self._seen.add((frame, why, trail))
        for use in found:
            is_used = True
            yield use
        if not is_used and trail.route[0] in (CALL, RUN):
            yield _entry(frame, None, why)

    def _bound(self, variable: Local | Param, frame: Frame, trail: Trail) -> Found:
        if isinstance(variable, Local) and variable.target:
            return  # its `Store` is followed
        name, definition = variable.name, frame.definition
        if definition.is_module or definition.is_class_body:
            if frame.scope.final.get(name) is variable:
                yield from self._published(variable, frame, trail)
        elif frame.scope.children:
            for read in names.reads(name, frame):
                yield from self.follow(*read, trail)

    def _published(self, variable: Local | Param, frame: Frame, trail: Trail) -> Found:
        name, module, unit = variable.name, frame.definition.module, frame.definition.unit
        if of := classes.class_of(frame):
            found = self._member(of, name, trail)
        else:
            found = self._global(
                module, name, unit, trail, isinstance(terms.bare(variable), Import)
            )
        if trail.is_held:
            found = self._or_escape(found, frame, f"is kept in `{name}`", trail)
        return found

    def _global(self, module: Module, name: str, unit: int, trail: Trail, is_import: bool) -> Found:
        if is_import and module.is_init and not name.startswith("_") and not trail.is_private:
            row = module.source.row(module.units[unit].start)
            yield Outlet(module.path, row, "is exported")
        for each in self._references.of(module, name, unit):
            if self._budget < 0 and trail.is_indirect:
                return
            self._evaluator.budget.renew()
            if isinstance(each, Outlet):
                yield from () if trail.is_private else [each]
            elif isinstance(each.term, Import) and each.term.name == "*":
                user = each.frame.definition
                if (user.module, name, trail) not in self._seen:
                    self._seen.add((user.module, name, trail))
                    yield from self._global(user.module, name, user.unit, trail, True)
            else:
                yield from self.follow(*each, trail)

    def _member(self, of: Class, name: str, trail: Trail) -> Found:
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
            yield _entry(body, None, "is called by Python itself")
        if trail.instance and trail.instance.made:
            for each in self._classes.own_lineage(of):
                yield from self._on_receiver(each, inner, trail.instance)
            yield from self.follow(*trail.instance.made, inner)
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
            yield from self.follow(
                of.definition.scope.define, of.closure, trail._replace(is_class=True)
            )
            yield from self._on_any_receiver(of, of.definition.module, trail) if is_unnamed else ()
        elif not trail.is_private and self._is_named_elsewhere(of, name):
            yield _entry(of.closure, None, "may be called on an object of unknown type")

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
                    yield from self.follow(term, frame, trail.onward())

    def _on_any_receiver(self, of: Class, module: Module, trail: Trail) -> Found:
        """A receiver of unknown type may be an instance. Then only a call counts as a use."""
        name = trail.route[0]
        for unit, offsets in module.mentions(name).items() if name[:2] != "__" else ():
            is_read = any(search.before(module.source, at) == "." for at in offsets)
            for term, frame in terms_named(module, unit, name) if is_read else ():
                bases = self._evaluator.typed(term.base, frame) if isinstance(term, Attr) else []
                if any(self._has_member_of(each, of, name) for each in bases):
                    yield from self.follow(term, frame, trail.onward())
                elif any(map(_is_untyped, bases)) and trail.route[1:] == (CALL,):
                    found = self.follow(term, frame, trail.onward())
                    yield from (use for use in found if isinstance(use, Use) and use.kind == "call")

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

    def _attribute(self, user: Attr, frame: Frame, trail: Trail) -> Found:
        first = trail.route[0]
        if user.name == first or (trail.is_class and (user.name, first) == ("apply", "forward")):
            yield from self.follow(user, frame, trail.onward())
        elif user.name in _SAME and first == CALL:
            yield from self.follow(user, frame, trail)
        elif (trail.is_held and user.name in _OF_CONTAINERS) or (
            "keeps-receiver" in self._evaluator.frameworks.roles(user.name)
        ):
            yield from self.follow(user, frame, trail.then(CALL))
        elif (
            trail.is_held and first == CALL and user.name not in _CONTAINERS_OWN
        ):  # a namespace or a named tuple
            yield from self.follow(user, frame, trail)

    def _called(self, call: Call, frame: Frame, trail: Trail) -> Found:
        route = trail.route
        if trail.is_class and route[0] != "__init__":
            yield from self.follow(call, frame, trail._replace(is_class=False))
            return
        if route[0] in ("__call__", "forward") or trail.is_class:
            route = route[1:]
        if route == (CALL,):
            yield Use("call", frame, call, "", call.func, trail.is_held)
        elif route[0] == CALL:
            yield from self.follow(call, frame, trail._replace(route=route).onward())

    def _passed(self, term: Term, call: Call, frame: Frame, trail: Trail) -> Found:
        evaluator = self._evaluator
        if decorates_class(call):
            yield from self.follow(call, frame, trail)
            return
        if dispatched := dispatchers(evaluator, call, frame):  # it runs where they are called
            for each in (Written(call, frame), *dispatched):
                yield from self.follow(*each, trail)
            return
        if put := next((p for p in puts(frame.scope) if p.site is call), None):
            yield from self._kept(put.holder, frame, trail._replace(is_held=True), call)
            return
        entered = set[bool]()  # `_into` follows all the callees at once
        for callee in evaluator.typed(call.func, frame):
            if (is_class := isinstance(callee, Class)) or evaluator.as_functions(callee):
                if is_class not in entered:
                    entered.add(is_class)
                    yield from self._into(term, call, frame, trail, is_class)
            elif not (isinstance(callee, Written) and isinstance(callee.term, terms.Const)):
                roles = evaluator.frameworks.roles(evaluator.called_name(callee, call))
                yield from self._given_away(term, call, frame, trail, roles)

    def _given_away(
        self, term: Term, call: Call, frame: Frame, trail: Trail, roles: frozenset[str]
    ) -> Found:
        if "guard-decorators" in roles and trail.route[1:] in ((), (RUN,)):  # not what it returns
            yield Use("guard", frame, call)
        elif "backward-hooks" in roles:
            yield Use("backward", frame, call)
        elif "operators" in roles:
            yield _entry(frame, call, "is registered as an operator")
            yield from self.follow(call, frame, trail)
        elif (trail.route == (RUN,) and roles & {"collections", "consumers"}) or (
            "callers" in roles and trail.route == (CALL,)
        ):
            yield Use("call", frame, call, term=term)
        elif roles & {"collections", "mappings", "consumers"}:
            yield from self.follow(call, frame, trail._replace(is_held=True))
        elif call.is_decorator or roles & {"wrappers", "caches", *KERNEL_MAKERS}:
            yield from self.follow(call, frame, trail)
        elif "inspectors" not in roles and not trail.is_private:
            why = f"is handed to `{terms.spelling(call.func)}`"
            yield Use("entry", frame, call, why, term)

    def _into(self, term: Term, call: Call, frame: Frame, trail: Trail, is_class: bool) -> Found:
        frames = self._evaluator.frames(call, frame)
        if not frames and is_class:  # a dataclass, or a class of an unread base
            found = self.follow(call, frame, trail._replace(is_held=True))
            yield from self._or_escape(found, frame, "is kept in an object", trail)
        elif not frames:
            yield _entry(frame, call, _TOO_FAR)
        for inner in frames:
            for param, given in inner.arguments.items():
                if not isinstance(given, Written) or given.frame is not frame:
                    continue
                if given.term is term:
                    yield from self.follow(param, inner, trail)
                elif given.term not in frame.scope.users and _holds(given.term, term):
                    yield from self.follow(param, inner, trail._replace(is_held=True))

    def _stored(self, store: Store, frame: Frame, trail: Trail) -> Found:
        put = next(each for each in puts(frame.scope) if each.site is store)
        return self._kept(
            put.holder, frame, trail._replace(is_held=trail.is_held or bool(put.keys))
        )

    def _kept(self, holder: Term, frame: Frame, trail: Trail, call: Call | None = None) -> Found:
        """The value is put into this container, attribute or variable of another scope."""
        why = f"is kept in `{terms.spelling(holder)}`"
        if isinstance(holder, Attr):
            found = self._in_attribute(holder, frame, trail, why)
        elif not isinstance(holder, Name):
            found = self.follow(holder, frame, trail)
        elif home := names.home_of(holder.name, frame):
            found = (
                u for read in names.reads(holder.name, home) for u in self.follow(*read, trail)
            )
        else:
            found = self._global(frame.definition.module, holder.name, -1, trail, False)
        return self._or_escape(found, frame, why, trail)

    def _in_attribute(self, holder: Attr, frame: Frame, trail: Trail, why: str) -> Found:
        for base in self._evaluator.typed(holder.base, frame):
            if isinstance(base, Class):
                yield from self._member(base, holder.name, trail)
            elif isinstance(base, Instance):
                mine = trail._replace(instance=base)
                yield from self._member(base.of, holder.name, mine)
            elif isinstance(base, Namespace) and (
                module := self._evaluator.package.module_at(base.location)
            ):
                yield from self._global(module, holder.name, -1, trail, False)
            else:
                module = frame.definition.module
                for unit in module.mentions(holder.name):
                    for read in terms_named(module, unit, holder.name):
                        if terms.spelling(read.term) == terms.spelling(holder):
                            yield from self.follow(*read, trail)
                if not trail.is_private and not self._evaluator.as_functions(base):
                    yield _entry(frame, None, why)

    def _returned(self, jump: Jump, frame: Frame, trail: Trail) -> Found:
        trail = trail._replace(is_held=trail.is_held or jump.kind == "yield", instance=None)
        if frame.call and frame.caller:
            return self.follow(frame.call, frame.caller, trail)
        receiver = frame.function.receiver
        outer = trail.then(CALL)._replace(instance=receiver if type(receiver) is Instance else None)
        if frame.definition.is_decorated("property", "cached_property"):
            outer = trail
        found = self.follow(frame.scope.define, frame.function.closure, outer)
        return self._or_escape(found, frame, f"is returned by `{frame.scope.name}`", trail)

    def _in_header(self, term: Term, user: Define, frame: Frame, trail: Trail) -> Found:
        """It is a base of a class, or the default or the type of a parameter."""
        definition, name = frame.definition.sibling(user.scope), trail.route[0]
        if term in user.scope.bases and trail.is_class:
            child = Class(definition, frame)
            overrides = any(name in body.scope.final for body in classes.bodies(child, name))
            yield from self._on_receiver(child, trail, None)
            yield from () if overrides else self.follow(user, frame, trail)
        for param in user.scope.params:
            if param.default is term:
                yield from self.follow(param, frame.nested(definition), trail)
            elif param.annotation is term and trail.is_class and name != "__init__":
                inner = trail._replace(is_class=False)
                found = self.follow(param, frame.nested(definition), inner)
                yield from (use for use in found if isinstance(use, Use) and use.kind == "call")


def _entry(frame: Frame, call: Call | None, why: str) -> Use:
    return Use("entry", frame, call, why)


def _runs(term: Term) -> bool:
    return isinstance(term, Op) and term.name in (terms.ITEM, terms.STAR, terms.AWAIT)


def _holds(made: Term, term: Term) -> bool:
    """`made` is the tuple or dict of a variadic parameter, or an item of a spread argument."""
    spread = (term, *term.parts()) if terms.is_starred(term) else (term,)
    return any(
        part in spread or (terms.is_starred(part) and term in part.parts()) for part in made.parts()
    )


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
