"""Works out which functions can be reached with no guard held, and by which way."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from devguard.findings import FunctionId
from devguard.summary import BY_ENGINE, Edge, Effect, Kind, Node


class Way(NamedTuple):
    """The last step of an unguarded way into `function`."""

    function: FunctionId
    edge: Edge
    effect: Effect  # the nearest thing on the way that looks like a guard
    before: "Way | None" = None
    start: "Way | None" = None
    length: int = 1


class Ways:
    """The call graph above some functions, as far up as the first guard on each way."""

    def __init__(self, nodes: dict[FunctionId, Node]) -> None:
        self.nodes = nodes
        self.edges = {function: list(node.edges) for function, node in nodes.items()}
        self._callees: dict[FunctionId, list[tuple[FunctionId, Edge]]] = defaultdict(list)
        self._ways: dict[FunctionId, Way] = {}
        for function, edges in self.edges.items():
            for edge in edges:
                if edge.caller:
                    self._callees[edge.caller].append((function, edge))
        self._add_uncalled()
        self._spread()

    def to(self, function: FunctionId) -> Way | None:
        """A shortest unguarded way into the function, or None if every way is guarded."""
        return self._ways.get(function)

    def is_open(self, edge: Edge) -> bool:
        """Whether this call can run with the wrong device current."""
        if edge.effect.decides:
            return edge.effect.kind is Kind.WRONG
        # A caller is only left unexplored when its callee is known to be exposed.
        return edge.caller not in self.nodes or edge.caller in self._ways

    def doubtful(self) -> list[FunctionId]:
        """Where a rough edge is not enough. From an unguarded caller, it is open whatever it is."""
        return [
            function
            for function, edges in self.edges.items()
            if any(
                edge.is_rough and (not self.is_open(edge) or edges[-1] == _uncalled(function))
                for edge in edges
            )
        ]

    def only_in_backward(self, function: FunctionId) -> bool:
        above = _closure([function], lambda each: self.nodes[each].unguarded_callers)
        ends = [e for each in above for e in self.edges[each] if e.effect.decides or not e.caller]
        decorated = any(self.nodes[each].decorators.decides for each in above)
        return not decorated and all(edge.effect == BY_ENGINE for edge in ends)

    def _callers(self, function: FunctionId) -> list[FunctionId]:
        return [edge.caller for edge in self.edges[function] if edge.caller]

    def _below(self, function: FunctionId) -> list[FunctionId]:
        return [callee for callee, _ in self._callees[function]]

    def _open_below(self, function: FunctionId) -> list[FunctionId]:
        return [callee for callee, edge in self._callees[function] if self.is_open(edge)]

    def _add_uncalled(self) -> None:
        """A function with no caller outside its own cycle is an entry point."""
        anchors = []
        for function, edges in self.edges.items():
            is_guarded = self.nodes[function].decorators.kind is Kind.GUARD
            if not edges and not is_guarded:
                edges.append(_uncalled(function))
            if is_guarded or any(edge.caller not in self.edges for edge in edges):
                anchors.append(function)
        reached = _closure(anchors, self._below)
        for function in reversed(self.edges):
            if function not in reached:
                cycle = _closure([function], self._callers)
                below = _closure([function], self._below)
                if cycle.keys() <= below.keys():
                    reached |= below
                    for member in cycle:
                        self.edges[member].append(_uncalled(member))

    def _spread(self) -> None:
        queue: list[Way] = []

        def arrive(function: FunctionId, edge: Edge, before: Way | None) -> None:
            if function not in self._ways:
                effect = self.nodes[function].decorators.inside(edge.effect)
                way = Way(function, edge, effect)
                if before:
                    start, effect = before.start or before, effect.inside(before.effect)
                    way = Way(function, edge, effect, before, start, before.length + 1)
                self._ways[function] = way
                queue.append(way)

        for function, edges in self.edges.items():
            is_pinned = self.nodes[function].decorators.kind is Kind.WRONG
            for edge in edges:
                is_entry = edge.caller is None and self.is_open(edge)
                if is_pinned or is_entry or edge.effect.kind is Kind.WRONG:
                    arrive(function, edge, None)
        for way in queue:
            for callee, edge in self._callees[way.function]:
                if not edge.effect.decides:
                    arrive(callee, edge, way)

    def through(self, files: set[str]) -> set[FunctionId]:
        """The functions with an unguarded way on which one of the files has a call or a helper."""

        def touches(edge: Edge) -> bool:
            caller = self.nodes.get(edge.caller) if edge.caller else None
            return edge.path in files or bool(caller and caller.helper_files & files)

        first = [
            f for f in self._ways if any(self.is_open(e) and touches(e) for e in self.edges[f])
        ]
        return set(_closure(first, self._open_below))

    def entry_points(self) -> dict[FunctionId, list[FunctionId]]:
        """Each function that unknown code enters unguarded, and those that it then reaches."""
        entries = [way.function for way in self._ways.values() if way.before is None]
        return {entry: list(_closure([entry], self._open_below)) for entry in entries}


def _uncalled(function: FunctionId) -> Edge:
    return Edge(function.path, entry="has no caller in the package")


def _closure(
    start: list[FunctionId], step: Callable[[FunctionId], list[FunctionId]]
) -> dict[FunctionId, None]:
    found, stack = dict.fromkeys(start), start.copy()
    while stack:
        for each in step(stack.pop()):
            if each not in found:
                found[each] = None
                stack.append(each)
    return found
