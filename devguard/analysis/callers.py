"""Finds every way into one function: its calls, and the reasons that make it an entry point."""

from collections.abc import Iterator
from dataclasses import dataclass

from devguard.analysis.classes import Classes
from devguard.analysis.contexts import NO_EFFECT, Effect, Kind
from devguard.analysis.devices import Devices, Place
from devguard.analysis.guards import Guards, runs_later
from devguard.analysis.mentions import is_global, reach, unit_definition
from devguard.analysis.module import Module
from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import Attr, Call, Free, Store, Term, alternatives, last_name
from devguard.analysis.syntax.references import Reference, inner_word
from devguard.analysis.syntax.sketch import Mention
from devguard.analysis.values import Class, Definition, Function, Instance, Outside, Value

BY_ENGINE = Effect(Kind.GUARD, written="the autograd engine")
_OWN_TENSORS = Effect(Kind.GUARD, written="tensors made on the current device")


@dataclass(frozen=True)
class Edge:
    """A call from `caller`. With no caller, `entry` says how unknown code gets in."""

    module: Module
    row: int = 0
    caller: Definition | None = None
    effect: Effect = NO_EFFECT
    entry: str = ""


@dataclass(frozen=True)
class Callers:
    resolver: Resolver
    devices: Devices
    guards: Guards
    classes: Classes

    def of(self, function: Definition) -> list[Edge]:
        return list(dict.fromkeys(_Search(self, function).edges()))


class _Search:
    """Follows a function from name to name: imports, aliases, and the instances of its class."""

    def __init__(self, tools: Callers, function: Definition) -> None:
        self.tools, self.function, self.owner = tools, function, function.owner
        self.resolver, self.package = tools.resolver, tools.resolver.package
        self.pending: list[tuple[Module, str]] = []
        self.followed: set[tuple[Module, str]] = set()
        self.read: set[tuple[Module, int, str]] = set()
        self.family = tools.classes.family(self.owner) if self.owner else []
        self.is_autograd = any(
            self.resolver.inherits(each, "autograd-functions") for each in self.family
        )
        name = function.name
        self.runs_with_instance = name in ("__call__", "forward") and not self.is_autograd
        self.is_public = not name.startswith("_") or name.endswith("__")
        # `anything.name(...)` can only mean this function.
        self.is_unique = "_" in name.rstrip("_") and len(self.package.using(f"def:{name}")) == 1
        self.gave_up = False

    def edges(self) -> Iterator[Edge]:
        function, module = self.function, self.function.module
        if function.kind in ("top", "class"):
            yield Edge(module, entry="runs on import")
            return
        yield from self._registrations()
        if not function.is_outlined:
            for word in (inner_word(function.index), function.name):
                yield from self._parsed(module, function.unit, word)
        if self.owner:
            yield from self._start_method()
        elif function.parent is None and function.kind == "def":
            yield from self._follow(module, function.name)
        for user, word in self.pending:
            for mention in user.mentions(word):
                yield from self._mentioned(user, word, mention)

    def _registrations(self) -> Iterator[Edge]:
        function = self.function
        for head, _ in function.decorator_heads:
            if "backward-hooks" in self.resolver.packs.roles(last_name(head)):
                yield Edge(function.module, effect=BY_ENGINE)
            elif self.tools.guards.is_registration(head, function):
                yield Edge(function.module, entry=f"is registered by `@{last_name(head)}`")

    def _start_method(self) -> Iterator[Edge]:
        name = self.function.name
        if self.is_autograd and name == "backward":
            yield Edge(self.function.module, effect=BY_ENGINE)
            self.is_public = False
        assert self.owner is not None
        files = [each.module for each in self.tools.classes.relatives(self.owner)]
        self._search([(each, name) for each in files + self.package.using(name) * self.is_unique])
        for each in self.family if self.is_public or self.is_autograd else ():
            if not each.is_outlined:
                yield from self._parsed(each.module, each.unit, inner_word(each.index))
            if each.parent is None:
                yield from self._follow(each.module, each.name)

    def _search(self, words: list[tuple[Module, str]]) -> None:
        self.pending += [each for each in dict.fromkeys(words) if each not in self.followed]
        self.followed.update(words)

    def _follow(self, module: Module, name: str) -> Iterator[Edge]:
        words, exported_by = reach(self.package, module, name)
        self._search(words)
        if exported_by and (self.is_public or not self.owner):
            yield Edge(exported_by, entry="is exported")

    def _mentioned(self, module: Module, word: str, mention: Mention) -> Iterator[Edge]:
        holder, parts = unit_definition(module, mention.unit), mention.chain.parts
        if holder.kind == "class" or module.is_kernel(mention.unit):
            return
        sketch = module.sketch(mention.unit)
        on_self = bool(holder.owner) and parts[0] in (sketch.receiver, "super")
        is_static = parts[0] == word or is_global(module, parts[0])
        if mention.assigned and (on_self or holder.kind == "top"):
            return
        values: list[Value] = []
        if parts[0] == "super" and holder.owner:
            base = Instance(holder.owner, skip_own=True)
            values = [value for value, _ in self.resolver.attribute(base, parts[-1])]
        elif is_static or (on_self and parts[1] == word):
            values = self.resolver.values(holder.term_for(mention.chain), holder.frame)
        hit = self._hits(values, parts[-1], holder if on_self and len(parts) == 2 else None)
        if not hit and not self._needs_parse(values, mention, holder):
            if self.gave_up:
                yield Edge(module, mention.row, entry="is called on an instance")
                self.pending.clear()
            return
        plain = hit and mention.chain.called and sketch.is_simple and holder.kind == "def"
        private = not self.is_public and module.contains(mention.unit, "cuda")
        if plain and not private and not self.tools.guards.may_switch(holder):
            yield Edge(module, mention.row, holder)
        else:
            yield from self._parsed(module, mention.unit, word)

    def _needs_parse(self, values: list[Value], mention: Mention, holder: Definition) -> bool:
        """For a mention that is not the function itself, but may lead to it."""
        if self.owner is None:  # as in `function.fn`, or under another name in an inner scope
            sketch = holder.module.sketch(holder.unit)
            return (
                not sketch.is_simple and len(mention.chain.parts) == 1 and not mention.chain.called
            )
        if not any(self._carries(value) for value in values):
            return False
        if holder.kind == "top" or any(isinstance(value, Instance) for value in values):
            return True
        if self.is_autograd:
            return not mention.chain.called
        if not (self.runs_with_instance or holder.module in self.package.using(self.function.name)):
            return False
        near = self.tools.classes.guard_is_near(holder)
        self.gave_up = not near and mention.chain.called and not self.is_unique
        return near

    def _carries(self, value: Value) -> bool:
        return isinstance(value, Class | Instance) and value.definition in self.family

    def _hits(self, values: list[Value], name: str, through_self: Definition | None = None) -> bool:
        """Whether calling one of these values runs the function."""
        function = self.function
        for value in values:
            if isinstance(value, Function) and value.definition is function:
                return True
            if self._carries(value) and (
                self.runs_with_instance
                if isinstance(value, Instance)
                else function.name == "__init__"
            ):
                return True
        if name != function.name:
            return False
        if through_self and through_self.owner and self.owner:  # a base class calls its override
            return self.tools.classes.descends(self.owner, through_self.owner)
        unknown = all(isinstance(value, Outside) and value.owner for value in values)
        return self.is_unique and unknown and not any(v.name.startswith("torch.") for v in values)

    def _parsed(self, module: Module, unit: int, word: str) -> Iterator[Edge]:
        if (module, unit, word) in self.read:
            return
        self.read.add((module, unit, word))
        for reference in module.references(unit, word):
            if reference.is_result and not self.owner:
                continue
            holder, term = Definition.of(module, unit, reference.scope), reference.term
            values = self.resolver.values(term, holder.frame)
            on_self = isinstance(term, Attr) and last_name(term.base) in ("self", "cls")
            hit = self._hits(values, last_name(term), holder if on_self else None)
            if hit and reference.role == "called" and isinstance(reference.site, Call):
                yield self._call(reference.site, holder)
            elif hit or (reference.role != "called" and any(map(self._carries, values))):
                yield from self._handed_on(reference, holder, hit)

    def _call(self, call: Call, holder: Definition) -> Edge:
        tools, frame = self.tools, holder.frame
        effect = tools.guards.of_call(call, holder)
        if effect.decides and runs_later(self.function) and not _is_consumed(call, holder):
            effect = NO_EFFECT
        if not effect.decides and not self.is_public and tools.devices.makes_its_own(frame):
            if {origin.place for origin in tools.devices.launched(call, frame)} == {Place.CURRENT}:
                effect = _OWN_TENSORS
        return Edge(holder.module, holder.module.call_span(call.at).row, holder, effect)

    def _handed_on(self, reference: Reference, holder: Definition, hit: bool) -> Iterator[Edge]:
        module, site = holder.module, reference.site
        if reference.role == "stored" and isinstance(site, Store):
            target: Term = site.target
            if isinstance(target, Free) and holder.parent is None:
                yield from self._follow(module, target.name)
                return
            owner = holder if holder.kind == "class" else holder.owner
            if owner and (
                isinstance(target, Free) or last_name(getattr(target, "base", target)) == "self"
            ):
                relatives = self.tools.classes.relatives(owner)
                self._search([(each.module, last_name(target)) for each in relatives])
                return
        if not hit and not (self.is_autograd or self.runs_with_instance):
            return
        if self.is_autograd and not hit and not self.is_public:
            return
        effect = NO_EFFECT
        if reference.role == "passed" and isinstance(site, Call):
            if "backward-hooks" in self.resolver.packs.roles(last_name(site)):
                effect = BY_ENGINE if "setup_context" not in self.function.name else NO_EFFECT
            else:
                effect = self.tools.guards.of_argument(site, reference.term, holder.frame)
        row = module.call_span(site.at).row if isinstance(site, Call) else 0
        yield Edge(module, row, effect=effect, entry="is passed on as a value")


def _is_consumed(call: Call, holder: Definition) -> bool:
    """False if the generator or coroutine that the call makes is returned or kept for later."""
    scope = holder.scope
    if holder.scope.is_async and "await" in call.obstacle:
        return True
    kept = [*scope.names.values(), *(term for _, term in scope.returns)]
    return not any(call in alternatives(term) for term in kept + [s.value for s in scope.stores])
