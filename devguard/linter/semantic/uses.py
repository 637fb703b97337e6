"""Follows a value forward, to the places that call it or hand it to code that cannot be read."""

from collections import Counter

from devguard.linter.semantic import classes, names
from devguard.linter.semantic.evaluator import KERNEL_MAKERS, Evaluator, decorates_class
from devguard.linter.semantic.members import Members
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.references import Outlet, References, terms_named
from devguard.linter.semantic.registries import dispatchers
from devguard.linter.semantic.stores import LOOKUPS, puts
from devguard.linter.semantic.trails import (
    CALL,
    ON_CALL,
    RUN,
    Found,
    Trail,
    Use,
    calls_among,
    entry,
)
from devguard.linter.semantic.values import (
    Class,
    Frame,
    Instance,
    Namespace,
    Written,
)
from devguard.linter.syntax import terms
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

_MAX_ROUTE = 4
_MAX_OWNERS = 8  # of one attribute; past that, the uses on any instance count
_TOO_FAR = "is handed on too far to follow"
_SAME = ("__call__", "__wrapped__", "__func__", "fn", "func")
_OF_CONTAINERS = (*LOOKUPS, "values", "items", "copy", "popleft")
_CONTAINERS_OWN = frozenset((*dir(list), *dir(dict), *dir(set)))
_PASSING = (terms.ITEM, terms.STAR, terms.ENTERED, terms.AWAIT, "And", "Or", "Add", "BitOr")


class Follower:
    """Yields lazily, so that a search which needs one use reads only the code that leads to it."""

    def __init__(
        self, evaluator: Evaluator, within: frozenset[str] | None = None, budget: int = 3000
    ) -> None:
        """`budget` bounds the steps through containers and objects. Plain uses are free."""
        self._evaluator, self._budget = evaluator, budget
        self._references = References(evaluator, within)
        self._members = Members(evaluator, self._references, self)
        self._seen: set[object] = set()
        self._stores = Counter[Attr]()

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
            yield from [entry(frame, None, _TOO_FAR)] * (self._budget >= -1)
            return
        if isinstance(term, Local | Param):
            yield from self._bound(term, frame, trail)
        for user in frame.scope.users.get(term, ()):
            yield from self.step(term, user, frame, trail)

    def step(self, term: Term, user: Term, frame: Frame, trail: Trail) -> Found:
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
        elif trail.is_held and self._gives_keys(user, frame):
            return
        elif isinstance(user, Local | Choice) or (isinstance(user, Op) and user.name in _PASSING):
            yield from self.follow(user, frame, trail)
        elif trail.is_class and isinstance(user, Items | Store | Jump):
            yield from self._members.class_let_go(user, frame, trail)
        elif isinstance(user, Items) or (isinstance(user, Index) and user.base is term):
            yield from self.follow(user, frame, trail._replace(is_held=True))
        elif isinstance(user, Attr):
            yield from self._attribute(user.name, user, frame, trail)
        elif isinstance(user, Store) and user.value is term:
            yield from self._stored(user, frame, trail)
        elif isinstance(user, Jump):
            yield from self._returned(user, frame, trail)
        elif isinstance(user, Define):
            yield from self._members.in_header(term, user, frame, trail)

    def _gives_keys(self, user: Term, frame: Frame) -> bool:
        """A loop over a dict never has its values."""
        if not isinstance(user, Op) or user.name != terms.ITEM:
            return False
        over = terms.bare(user.operands[0])
        found = () if isinstance(over, Call) else self._evaluator.values(over, frame)
        held = [each.term if isinstance(each, Written) else None for each in found]
        return bool(held) and all(isinstance(each, Items) and each.kind == "dict" for each in held)

    def _or_escape(self, found: Found, frame: Frame, why: str, trail: Trail) -> Found:
        """A function that is kept, and that nothing here calls, is kept for other code."""
        is_used = (frame, why, trail) in self._seen
        self._seen.add((frame, why, trail))
        for use in found:
            is_used = True
            yield use
        if not is_used and trail.route[0] in (CALL, RUN, *ON_CALL):
            yield entry(frame, None, why)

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
            found = self._members.uses(of, name, trail)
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
        inside = trail.then(name)._replace(is_hidden=True)
        for each in () if trail.is_indirect else self._references.as_a_value(module, name):
            found = self.follow(*each, inside)
            yield from calls_among(found)

    def _attribute(self, name: str, user: Term, frame: Frame, trail: Trail) -> Found:
        first = trail.route[0]
        if name == first or (trail.is_class and (name, first) == ("apply", "forward")):
            yield from self.follow(user, frame, trail.onward())
        elif name in _SAME and first == CALL:
            yield from self.follow(user, frame, trail)
        elif (trail.is_held and name in _OF_CONTAINERS) or (
            "keeps-receiver" in self._evaluator.frameworks.roles(name)
        ):
            yield from self.follow(user, frame, trail.then(CALL))
        elif trail.is_held and first in (CALL, *ON_CALL) and name not in _CONTAINERS_OWN:
            # A namespace, a named tuple or a `ModuleDict`.
            yield from self.follow(user, frame, trail)

    def _called(self, call: Call, frame: Frame, trail: Trail) -> Found:
        route = trail.route
        if trail.is_class and route[0] != "__init__":
            yield from self.follow(call, frame, trail._replace(is_class=False))
            return
        if route[0] in ON_CALL or trail.is_class:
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
                name = evaluator.called_name(callee, call)
                yield from self._given_away(term, call, frame, trail, name)

    def _given_away(self, term: Term, call: Call, frame: Frame, trail: Trail, name: str) -> Found:
        roles = self._evaluator.frameworks.roles(name)
        key = terms.bare(call.args[1]) if name == "builtins.getattr" and call.args[1:] else None
        if isinstance(key, terms.Const) and term is call.args[0]:
            yield from self._attribute(str(key.value), call, frame, trail)
        elif isinstance(key, terms.Const):  # it is the default
            yield from self.follow(call, frame, trail)
        elif "guard-decorators" in roles and trail.route[1:] in ((), (RUN,)):  # not what it returns
            yield Use("guard", frame, call)
        elif "backward-hooks" in roles:
            yield Use("backward", frame, call)
        elif "operators" in roles:
            yield entry(frame, call, "is registered as an operator")
            yield from self.follow(call, frame, trail)
        elif _is_run_at_once(term, call, trail, roles):
            yield Use("call", frame, call, term=term)
        elif "lazy-callers" in roles and trail.route == (CALL,) and _is_function(term, call):
            yield from self.follow(call, frame, trail._replace(route=(RUN,)))
        elif "chains" in roles:
            yield from self.follow(call, frame, trail._replace(is_held=False))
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
            yield entry(frame, call, _TOO_FAR)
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
                yield from self._members.uses(base, holder.name, trail)
            elif isinstance(base, Instance):
                # An object that makes another of its class would give new ones without end.
                self._stores[holder] += 1
                is_few = self._stores[holder] <= _MAX_OWNERS
                mine = trail._replace(instance=base if is_few else None)
                yield from self._members.uses(base.of, holder.name, mine)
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
                    yield entry(frame, None, why)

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


def _is_run_at_once(term: Term, call: Call, trail: Trail, roles: frozenset[str]) -> bool:
    iterates = not roles.isdisjoint(("collections", "consumers"))
    if trail.route == (CALL,):
        return "callers" in roles or (iterates and call.keywords.get("key") is term)
    return iterates and trail.route == (RUN,)


def _is_function(term: Term, call: Call) -> bool:
    """The first argument, unless it is `kernel[grid]`, whose launch has no other place."""
    return call.args[:1] == [term] and not isinstance(terms.bare(term), Index)


def _runs(term: Term) -> bool:
    return isinstance(term, Op) and term.name in (terms.ITEM, terms.STAR, terms.AWAIT)


def _holds(made: Term, term: Term) -> bool:
    """`made` is the tuple or dict of a variadic parameter, or an item of a spread argument."""
    spread = (term, *term.parts()) if terms.is_starred(term) else (term,)
    return any(
        part in spread or (terms.is_starred(part) and term in part.parts()) for part in made.parts()
    )
