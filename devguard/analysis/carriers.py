"""Follows things whose plain call is a launch, such as a TileLang kernel, from name to name.

A Triton launch shows by its brackets. These do not, so their callers have to be looked for.
"""

from collections.abc import Iterator

from devguard.analysis.launches import Launches
from devguard.analysis.mentions import users
from devguard.analysis.module import Module
from devguard.analysis.syntax.facts import Free, Index, Items, Term, last_name
from devguard.analysis.values import Definition, Frame, Function, Outside, Plain, Result
from devguard.summary import NO_CARRIERS, Carriers


def spread(finder: Launches, start: Module) -> Carriers:
    """Where the launchers that this file makes or imports end up."""
    package, finder.carriers = finder.resolver.package, NO_CARRIERS
    queue = [(start, unit) for unit in start.seeds.carriers]
    followed: set[tuple[Module, str]] = set()
    for module, unit in queue:
        for name, is_global in _handed_on(finder, module, unit):
            if (module, name) in followed:
                continue
            followed.add((module, name))
            finder.carriers = finder.carriers._replace(words=finder.carriers.words | {name})
            if is_global:
                found = [(user.module, user.unit) for user in users(package, module, name)]
            else:
                found = [(module, mention.unit) for mention in module.mentions(name)]
            queue += [(m, u) for m, u in dict.fromkeys(found) if m.outline.units[u].kind != "class"]
    units = frozenset((m.path, unit) for m, unit in queue if m.path in package.modules)
    return finder.carriers._replace(units=units)


def _handed_on(finder: Launches, module: Module, unit: int) -> Iterator[tuple[str, bool]]:
    """The names under which the unit leaves one, and whether other files can see them."""
    if module.is_kernel(unit):
        own = Definition.of(module, unit, 1)
        if finder.is_builder(Function(own)):
            yield own.name, own.parent is None
        return
    for function in Definition.all_in(module, unit):
        scope, frame = function.scope, function.frame
        for store in scope.stores:
            if _holds(finder, store.value, frame):
                target = store.target.base if isinstance(store.target, Index) else store.target
                yield last_name(target), isinstance(target, Free) and not function.owner
        returned = [term for _, term in scope.returns if _holds(finder, term, frame)]
        if any(
            finder.is_builder(v) for term in returned for v in finder.resolver.values(term, frame)
        ):
            decorators = finder.carriers.decorators | {function.name}
            finder.carriers = finder.carriers._replace(decorators=decorators)
        if function.kind == "def" and (returned or finder.is_builder(Function(function))):
            yield function.name, function.parent is None


def _holds(finder: Launches, term: Term, frame: Frame, depth: int = 2) -> bool:
    if not finder.may_carry(term, frame.definition.module):
        return False
    for value in finder.resolver.values(term, frame):
        makers = finder.resolver.packs.roles(value.name) & {"callable-kernels", "kernel-builders"}
        if finder.launches_when_called(value) or finder.is_builder(value):
            return True
        if (isinstance(value, Outside) and makers) or (
            isinstance(value, Result)
            and "kernel-modules" in finder.resolver.packs.roles(value.name)
        ):
            return True
        if depth and isinstance(value, Plain) and isinstance(value.term, Items):
            items = value.term.values
            if any(_holds(finder, each, value.frame, depth - 1) for each in items):
                return True
    return False
