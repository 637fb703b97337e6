"""Finds every way into one function: its calls, and the reasons that make it an entry point."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from devguard.analysis.classes import Classes
from devguard.analysis.devices import Devices, Place
from devguard.analysis.guards import Guards, runs_later
from devguard.analysis.mentions import is_global, reach, unit_definition
from devguard.analysis.module import Module
from devguard.analysis.parsing import references_in, scopes_of
from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import Attr, Call, Free, Store, alternatives, last_name
from devguard.analysis.syntax.references import Reference, inner_word
from devguard.analysis.syntax.sketch import Mention
from devguard.analysis.targets import Target
from devguard.analysis.values import Class, Definition, Function, Instance, Value
from devguard.summary import BY_ENGINE, NO_EFFECT, UNPARSED, Edge, Effect, Kind

_OWN_TENSORS = Effect(Kind.GUARD, written="tensors made on the current device")


@dataclass(frozen=True)
class Callers:
    resolver: Resolver
    devices: Devices
    guards: Guards
    classes: Classes

    def of(self, function: Definition, exact: bool) -> Iterator[Edge]:
        """Unless `exact`, a caller that can hold no guard is not parsed, and its edge is rough."""
        if function.kind in ("top", "class"):
            return iter([Edge(function.module.path, entry="runs on import")])
        return _Search(self, function, exact).edges()


class _Search:
    """Follows a function from name to name: imports, aliases, and the instances of its class."""

    def __init__(self, tools: Callers, function: Definition, exact: bool) -> None:
        self.tools, self.function, self.exact = tools, function, exact
        self.resolver, self.package = tools.resolver, tools.resolver.package
        self.target = Target(function, tools.resolver)
        self.pending: deque[tuple[Module, str]] = deque()  # each file to search, and for what
        self.followed: set[tuple[Module, str]] = set()
        self.parsed: set[tuple[Module, int, str]] = set()
        self.selves: set[Definition] = set()  # the classes in which `self.word` may be it

    def edges(self) -> Iterator[Edge]:
        function, module = self.function, self.function.module
        for position, (head, _) in enumerate(function.decorator_heads):
            if self.tools.guards.is_registration(head, function):
                yield self._registration(position, last_name(head))
        if not function.is_outlined:
            for word in (inner_word(function.index), function.name):
                yield from self._from_parse(module, function.unit, word)
        if function.owner:
            yield from self._follow_method(function.owner)
        elif function.parent is None and function.kind == "def":
            yield from self._follow(module, function.name)
        yield from self._search_pending()

    def _registration(self, position: int, registrar: str) -> Edge:
        function, path = self.function, self.function.module.path
        if "backward-hooks" in self.resolver.packs.roles(registrar):
            return Edge(path, effect=BY_ENGINE)
        # `@register(default)` makes it a stand-in that runs when the default is called.
        call = function.scope.decorators[position] if registrar == "register" else None
        if isinstance(call, Call) and call.args:
            for value in self.resolver.values(call.args[0], function.outer_frame):
                default = value.definition if isinstance(value, Function) else None
                if (
                    default
                    and default.module.path in self.package.modules
                    and not self.tools.guards.of_decorators(default).decides
                ):
                    return Edge(path, function.span(call).row, default.id)
        return Edge(path, entry=f"is registered by `@{registrar}`")

    def _search_pending(self) -> Iterator[Edge]:
        while self.pending:
            user, word = self.pending.popleft()
            for mention in user.mentions(word):
                yield from self._from_mention(user, word, mention)

    def _search(self, words: list[tuple[Module, str]]) -> None:
        self.pending += [each for each in dict.fromkeys(words) if each not in self.followed]
        self.followed.update(words)

    def _follow(
        self, module: Module, name: str, among: set[Module] | None = None
    ) -> Iterator[Edge]:
        words, exported_by = reach(self.package, module, name, among)
        self._search(words)
        for user in self.package.with_word("imported", name) if among is None else ():
            if error := user.outline.error:
                yield Edge(user.path, error[1], entry=UNPARSED)
        if exported_by and (self.target.is_public or not self.function.owner):
            yield Edge(exported_by.path, entry="is exported")

    def _follow_attribute(self, owner: Definition, name: str) -> None:
        relatives = self.tools.classes.relatives(owner)
        self.selves.update(relatives)
        self._search([(each.module, name) for each in relatives])

    def _follow_method(self, owner: Definition) -> Iterator[Edge]:
        """The cheapest evidence comes first, since one unguarded way may be all that is wanted."""
        target, name, path = self.target, self.function.name, owner.module.path
        classes, spellers = self.tools.classes, self.package.with_word("attributes", name)
        if target.is_backward:
            yield Edge(path, effect=BY_ENGINE)
        self.selves.update(self.resolver.ancestors(owner))
        self._search(
            [(owner.module, name), *((each, name) for each in spellers if target.is_unique)]
        )
        yield from self._search_pending()
        if target.is_unique and not target.is_public:
            return
        is_traceable = target.is_autograd or target.is_unique or not target.is_public
        if not is_traceable and classes.is_everywhere(owner):
            yield Edge(path, entry="is called on instances in many files")
            return
        if not target.is_unique:
            self.followed.clear()  # its subclasses are known now
            self._follow_attribute(owner, name)
        # Only a file that writes `.name` can call it through the class or an instance.
        among = None if target.is_implicit else set() if target.is_unique else set(spellers)
        for each in classes.family(owner):
            if not each.is_outlined:
                yield from self._from_parse(each.module, each.unit, inner_word(each.index))
            if each.parent is None:
                yield from self._follow(each.module, each.name, among)

    def _from_mention(self, module: Module, word: str, mention: Mention) -> Iterator[Edge]:
        holder, parts = unit_definition(module, mention.unit), mention.chain.parts
        if holder.kind == "class" or module.is_kernel(mention.unit):
            return
        on_self = bool(holder.owner) and parts[0] in (module.sketch(holder.unit).receiver, "super")
        if mention.assigned and (on_self or holder.kind == "top"):
            return
        values: list[Value] = []
        if on_self and holder.owner and holder.owner in self.selves and parts[1:2] == (word,):
            values = self._on_self(holder.owner, holder, mention)
        elif not on_self and (parts[0] == word or is_global(module, parts[0])):
            values = self.resolver.values(holder.term_for(mention.chain), holder.frame)
        if self.target.is_run_by(values, parts[-1], holder, on_self and len(parts) == 2):
            is_plain = mention.chain.called and not mention.in_inner_scope
            if (
                holder.kind == "top"
                or (self.exact and not is_plain)
                or self._may_guard(holder, mention)
            ):
                yield from self._from_parse(module, mention.unit, word)
            else:
                effect = self.tools.guards.of_decorators(holder) if is_plain else NO_EFFECT
                effect = effect if effect.decides and not runs_later(self.function) else NO_EFFECT
                yield Edge(module.path, mention.row, holder.id, effect, is_rough=not is_plain)
        elif held := [value for value in values if self.target.is_held_by(value)]:
            yield from self._from_holder(holder, word, mention, isinstance(held[0], Class))

    def _on_self(self, owner: Definition, holder: Definition, mention: Mention) -> list[Value]:
        if mention.chain.parts[0] != "super":
            return self.resolver.values(holder.term_for(mention.chain), holder.frame)
        options = self.resolver.attribute(Instance(owner, skip_own=True), mention.chain.parts[1])
        return [value for value, _ in options]

    def _may_guard(self, holder: Definition, mention: Mention) -> bool:
        module, helpers = holder.module, self.tools.guards.helpers
        if module.sketch(holder.unit).may_guard_unseen:
            return True
        if mention.passed_to and helpers.may_wrap(mention.passed_to, holder):
            return True
        if not self.target.is_public and module.contains(holder.unit, '"cuda"', "'cuda'", ".cuda("):
            return True
        is_elsewhere = mention.in_inner_scope or not mention.chain.called
        return (mention.in_with or is_elsewhere) and helpers.may_switch(holder)

    def _from_holder(
        self, holder: Definition, word: str, mention: Mention, is_class: bool
    ) -> Iterator[Edge]:
        """A mention of the method's class or of an instance: what becomes of that?"""
        target, module, called = self.target, holder.module, mention.chain.called
        spelled = f".{self.function.name}"
        if holder.kind == "top":
            if is_class or not called:
                yield from self._from_parse(module, holder.unit, word)
            return
        if target.is_autograd or (target.is_unique and not target.is_implicit):
            return  # every call spells it out, and is found that way
        is_made, is_called = is_class and called, module.contains(holder.unit, spelled + "(")
        if not (
            is_called or target.runs_with_instance or (is_made and module.contains(-1, spelled))
        ):
            return
        if self.exact or self.tools.classes.guard_is_near(holder):
            yield from self._from_parse(module, holder.unit, word)
            yield from self._from_parse(module, holder.unit, self.function.name)
        elif is_made or is_called:
            yield Edge(module.path, mention.row, entry="is called on an instance")

    def _from_parse(self, module: Module, unit: int, word: str) -> Iterator[Edge]:
        if (module, unit, word) in self.parsed:
            return
        self.parsed.add((module, unit, word))
        if error := scopes_of(module, unit)[0].error:
            yield Edge(module.path, error[1], entry=UNPARSED)
        for reference in references_in(module, unit, word):
            if reference.is_result and not self.function.owner:
                continue
            holder, term = Definition.of(module, unit, reference.scope), reference.term
            values = self.resolver.values(term, holder.frame)
            on_self = isinstance(term, Attr) and last_name(term.base) in ("self", "cls")
            runs = self.target.is_run_by(values, last_name(term), holder, on_self)
            if reference.role == "called":
                if runs and isinstance(reference.site, Call):
                    yield self._call(reference.site, holder)
            elif runs or any(map(self.target.is_held_by, values)):
                yield from self._handed_on(reference, holder, runs)

    def _call(self, call: Call, holder: Definition) -> Edge:
        devices, frame = self.tools.devices, holder.frame
        effect = self.tools.guards.of_call(call, holder)
        if effect.decides and runs_later(self.function) and not _is_consumed(call, holder):
            effect = NO_EFFECT
        # Only for a private function: a test or a benchmark must not vouch for a public one.
        if not effect.decides and not self.target.is_public and devices.makes_its_own(frame):
            places = {origin.place for origin in devices.launched(call, frame)}
            effect = _OWN_TENSORS if places == {Place.CURRENT} else effect
        return Edge(holder.module.path, holder.span(call).row, holder.id, effect)

    def _handed_on(self, reference: Reference, holder: Definition, runs: bool) -> Iterator[Edge]:
        site = reference.site
        if reference.role == "stored" and isinstance(site, Store):
            name, owner = site.target, holder if holder.kind == "class" else holder.owner
            if isinstance(name, Free) and (holder.kind == "def" or not owner):
                yield from self._follow(holder.module, name.name)
                return
            if owner and (
                isinstance(name, Free)
                or (isinstance(name, Attr) and last_name(name.base) == "self")
            ):
                self._follow_attribute(owner, name.name)
                return
        is_callable = self.target.is_implicit and self.function.name != "__init__"
        if not runs and not is_callable:
            return
        effect = NO_EFFECT
        if reference.role == "passed" and isinstance(site, Call):
            is_hook = "backward-hooks" in self.resolver.packs.roles(last_name(site))
            if is_hook and reference.term is not site.keywords.get("setup_context"):
                effect = BY_ENGINE
            else:
                effect = self.tools.guards.of_argument(site, reference.term, holder.frame)
        row = holder.span(site).row if site else 0
        yield Edge(holder.module.path, row, effect=effect, entry="is passed on as a value")


def _is_consumed(call: Call, holder: Definition) -> bool:
    """False if the generator or coroutine that the call makes is returned or kept for later."""
    scope = holder.scope
    if scope.is_async and "await" in call.obstacle:
        return True
    kept = [*scope.names.values(), *(term for _, term in scope.returns)]
    return not any(call in alternatives(term) for term in kept + [s.value for s in scope.stores])
