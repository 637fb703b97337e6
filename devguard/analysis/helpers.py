"""A quick look, with no parse, at whether a context manager or decorator may touch the device."""

from typing import NamedTuple

from devguard.analysis.mentions import is_global
from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import Free, Term
from devguard.analysis.syntax.sketch import Chain
from devguard.analysis.tracking import tracked
from devguard.analysis.values import Class, Definition, Frame, Function, Outside

_SWITCHING_ROLES = frozenset(
    ("guards", "tensor-guards", "any-guards", "false-guards", "guard-decorators", "stream-guards")
) | {"graph-captures", "new-stream", "set-device", "set-stream", "backward-hooks"}
_DEPTH = 4  # helpers that use helpers


class Survey(NamedTuple):
    may_switch: bool = False
    files: frozenset[str] = frozenset()  # that define the name, and what it uses in turn


def _merge(surveys: list[Survey]) -> Survey:
    files = frozenset[str]().union(*(each.files for each in surveys))
    return Survey(any(each.may_switch for each in surveys), files)


class Helpers:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def may_switch(self, definition: Definition) -> bool:
        """False if no `with` in the unit can touch the device."""
        contexts = definition.module.sketch(definition.unit).contexts
        return any(not each.called or self.may_wrap(each, definition) for each in contexts)

    def may_wrap(self, chain: Chain, within: Definition) -> bool:
        return self._of_chain(chain, within, _DEPTH).may_switch

    def files(self, definition: Definition) -> frozenset[str]:
        """The files that define what the unit enters or is decorated with: its would-be guards."""
        module = definition.module
        sketch = module.sketch(definition.unit)
        chains = [*sketch.contexts, *module.decorators(definition.unit)]
        if any(len(each.parts) == 1 and not each.called for each in sketch.contexts) or (
            sketch.may_guard_unseen and module.contains(definition.unit, "enter_context")
        ):
            chains += [each for each in module.handed_on(definition.unit) if each.called]
        return _merge([self._of_chain(chain, definition, _DEPTH) for chain in chains]).files

    def _of_chain(self, chain: Chain, within: Definition, depth: int) -> Survey:
        is_method = len(chain.parts) == 2 and chain.parts[0] in ("self", "cls") and chain.called
        if is_method or is_global(within.module, chain.parts[0]):
            return self.of_term(within.term_for(chain), within.frame, depth)
        roles = self._resolver.packs.roles(".".join(chain.parts))
        return Survey(chain.called and not roles.isdisjoint(_SWITCHING_ROLES))

    def of_term(self, term: Term, frame: Frame, depth: int = _DEPTH) -> Survey:
        found = []
        if isinstance(term, Free):
            home, _ = self._resolver.package.binder(frame.definition.module, term.name)
            found.append(Survey(files=frozenset([home.path])))
        for value in self._resolver.values(term, frame):
            if isinstance(value, Function | Class) and depth:
                found.append(self._of_helper(value.definition, depth - 1))
            elif isinstance(value, Outside):
                roles = self._resolver.packs.roles(value.name)
                found.append(Survey(not roles.isdisjoint(_SWITCHING_ROLES)))
        return _merge(found)

    @tracked(Survey())
    def _of_helper(self, helper: Definition, depth: int) -> Survey:
        module = helper.module
        switches = module.contains(helper.unit, "set_device", "set_stream", ").device(")
        chains = [*module.handed_on(helper.unit), *module.sketch(helper.unit).bases]
        used = [self._of_chain(chain, helper, depth) for chain in chains]
        return _merge([Survey(switches, frozenset([module.path])), *used])
