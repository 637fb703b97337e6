"""Works out which functions can be reached with no guard held, and by which way."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from devguard.analysis.callers import BY_ENGINE, Callers, Edge
from devguard.analysis.contexts import Effect, Kind
from devguard.analysis.module import Module
from devguard.analysis.values import Definition


@dataclass(frozen=True, eq=False)
class Way:
    """The last step of an unguarded way into `function`."""

    function: Definition
    edge: Edge
    effect: Effect  # the nearest thing on the way that looks like a guard
    before: "Way | None" = None
    start: "Way | None" = None
    length: int = 1


class Ways:
    """The call graph above some functions, as far up as the first guard on each way."""

    def __init__(self, callers: Callers, functions: Iterable[Definition]) -> None:
        self._guards = callers.guards
        self.edges: dict[Definition, list[Edge]] = {}
        self._callees: dict[Definition, list[tuple[Definition, Edge]]] = defaultdict(list)
        self._ways: dict[Definition, Way] = {}
        stack = list(functions)
        while stack:
            function = stack.pop()
            if function not in self.edges:
                guarded = self._guards.of_decorators(function).kind is Kind.GUARD
                self.edges[function] = [] if guarded else callers.of(function)
                for edge in self.edges[function]:
                    if edge.caller:
                        self._callees[edge.caller].append((function, edge))
                        stack += [] if edge.effect.decides else [edge.caller]
        self._add_uncalled()
        self._spread()

    def to(self, function: Definition) -> Way | None:
        """A shortest unguarded way into the function, or None if every way is guarded."""
        return self._ways.get(function)

    def is_open(self, edge: Edge) -> bool:
        """Whether this call can run with the wrong device current."""
        if edge.effect.decides:
            return edge.effect.kind is Kind.WRONG
        return edge.caller is None or edge.caller in self._ways

    def only_in_backward(self, function: Definition) -> bool:
        above = _closure([function], self._unguarded_callers)
        ends = [e for each in above for e in self.edges[each] if e.effect.decides or not e.caller]
        return bool(ends) and all(edge.effect is BY_ENGINE for edge in ends)

    def _unguarded_callers(self, function: Definition) -> list[Definition]:
        return [e.caller for e in self.edges[function] if e.caller and not e.effect.decides]

    def _below(self, function: Definition) -> list[Definition]:
        return [callee for callee, _ in self._callees[function]]

    def _open_below(self, function: Definition) -> list[Definition]:
        return [callee for callee, edge in self._callees[function] if self.is_open(edge)]

    def _add_uncalled(self) -> None:
        """A function with no caller outside its own cycle is an entry point."""

        def above(function: Definition) -> list[Definition]:
            return [edge.caller for edge in self.edges[function] if edge.caller]

        def is_guarded(function: Definition) -> bool:
            return self._guards.of_decorators(function).kind is Kind.GUARD

        def enter(function: Definition) -> None:
            self.edges[function].append(Edge(function.module, entry="has no caller in the package"))

        for function, edges in self.edges.items():
            if not edges and not is_guarded(function):
                enter(function)
        anchors = [
            function
            for function, edges in self.edges.items()
            if is_guarded(function) or any(edge.caller not in self.edges for edge in edges)
        ]
        reached = _closure(anchors, self._below)
        for function in reversed(self.edges):
            if function not in reached:
                cycle, below = _closure([function], above), _closure([function], self._below)
                if cycle.keys() <= below.keys():
                    reached |= below
                    for member in cycle:
                        enter(member)

    def _spread(self) -> None:
        queue: list[Way] = []

        def arrive(function: Definition, edge: Edge, before: Way | None) -> None:
            if function not in self._ways:
                effect = self._guards.of_decorators(function).inside(edge.effect)
                way = Way(function, edge, effect)
                if before:
                    start, effect = before.start or before, effect.inside(before.effect)
                    way = Way(function, edge, effect, before, start, before.length + 1)
                self._ways[function] = way
                queue.append(way)

        for function, edges in self.edges.items():
            pinned = self._guards.of_decorators(function).kind is Kind.WRONG
            for edge in edges:
                if (
                    pinned
                    or edge.effect.kind is Kind.WRONG
                    or (not edge.caller and self.is_open(edge))
                ):
                    arrive(function, edge, None)
        for way in queue:
            for callee, edge in self._callees[way.function]:
                if not edge.effect.decides:
                    arrive(callee, edge, way)

    def through(self, is_named: Callable[[Module], bool]) -> set[Definition]:
        """The functions with an unguarded way on which a named file holds a call or would-be guard."""

        def touches(edge: Edge) -> bool:
            helpers = self._guards.helper_files(edge.caller) if edge.caller else ()
            return any(map(is_named, (edge.module, *helpers)))

        first = [
            f for f in self._ways if any(self.is_open(e) and touches(e) for e in self.edges[f])
        ]
        return set(_closure(first, self._open_below))

    def entry_points(self) -> dict[Definition, list[Definition]]:
        """Each function that unknown code enters unguarded, and those that it then reaches."""
        entries = [way.function for way in self._ways.values() if way.before is None]
        return {entry: list(_closure([entry], self._open_below)) for entry in entries}


def _closure(
    start: list[Definition], step: Callable[[Definition], list[Definition]]
) -> dict[Definition, None]:
    found, stack = dict.fromkeys(start), start.copy()
    while stack:
        for each in step(stack.pop()):
            if each not in found:
                found[each] = None
                stack.append(each)
    return found
