"""Searches upward from a need, for a way in on which nothing meets it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from devguard.linter.devices.model import ENGINE, UNCALLED, Edge, Need
from devguard.linter.findings import FunctionId

Point = tuple[FunctionId, Need]
Edges = Callable[[FunctionId, int], tuple[Edge, ...]]  # the first so many into a function


class Way(NamedTuple):
    """The last step of an open way into `function`."""

    function: FunctionId
    edge: Edge
    above: Way | None
    need: Need  # as it is left at the entry point


class Ways:
    def __init__(self, edges: Edges, may_be_mixed: Callable[[FunctionId], bool]) -> None:
        self.may_be_mixed = may_be_mixed  # whether some of its direct callers may be guarded
        self._edges = edges
        self._known: dict[tuple[Point, bool], Way | None] = {}
        self._sources: dict[FunctionId, bool] = {}

    def edges(self, function: FunctionId) -> Iterator[Edge]:
        edge = None
        for edge in few_at_a_time(partial(self._edges, function)):
            yield edge
        if edge is None:
            yield Edge(function.path, 0, entry=UNCALLED)

    def is_decorated(self, function: FunctionId, need: Need) -> bool:
        """Whether the function's own decorators meet the need, on every way in."""
        return not any(
            Edge("", 0, tuple(h for h in edge.hops if h.is_decorator)).apply(need)
            for edge in self.edges(function)
        )

    def _all(self, function: FunctionId) -> Iterator[Edge]:
        is_entered = False
        for edge in self.edges(function):
            is_entered |= not edge.caller
            yield edge
        if not is_entered and self._is_source(function):
            yield Edge(function.path, 0, entry="has no caller outside its own cycle")

    def _is_source(self, function: FunctionId) -> bool:
        """Whether all that calls it, however far up, is called by it in turn."""
        if function not in self._sources:
            below: dict[FunctionId, list[FunctionId]] = {function: []}
            stack = [(function, self.edges(function))]
            while stack:
                each, edges = stack[-1]
                edge = next(edges, None)
                if edge is None:
                    stack.pop()
                elif not edge.caller or self._sources.get(edge.caller) is False:
                    self._sources.update((member, False) for member, _ in stack)
                    return False
                elif edge.caller in below:
                    below[edge.caller].append(each)
                else:
                    below[edge.caller] = [each]
                    stack.append((edge.caller, self.edges(edge.caller)))
            self._sources[function] = len(closure([function], below.__getitem__)) == len(below)
        return self._sources[function]

    def steps(self, point: Point) -> Iterator[tuple[Edge, Need]]:
        return ((edge, left) for edge in self._all(point[0]) for left in edge.apply(point[1]))

    def to(self, function: FunctionId, need: Need) -> Way | None:
        """A way with no guard at all comes before one with a wrong guard."""
        plain = None if need.is_wrong_guard else self._search((function, need), True)
        return plain or self._search((function, need), False)

    def _search(self, start: Point, is_plain: bool) -> Way | None:
        if (start, is_plain) in self._known:
            return self._known[start, is_plain]
        stack, taken, seen = [(start, self.steps(start))], list[Edge](), {start}
        while stack:
            step = next(stack[-1][1], None)
            if step is None:
                stack.pop()
                del taken[-1:]
                continue
            edge, need = step
            if is_plain and need.is_wrong_guard:
                continue
            above = (edge.caller, need) if edge.caller else None
            way = self._known.get((above, is_plain)) if above else None
            if way or not above:
                for (point, _), each in zip(stack[::-1], [edge, *taken[::-1]], strict=True):
                    way = Way(point[0], each, way, way.need if way else need)
                    self._known[point, is_plain] = way
                return way
            if (above, is_plain) not in self._known and above not in seen:
                seen.add(above)
                stack.append((above, self.steps(above)))
                taken.append(edge)
        self._known.update(((point, is_plain), None) for point in seen)
        return None

    def is_open(self, edge: Edge, need: Need) -> bool:
        return any(not edge.caller or self.to(edge.caller, left) for left in edge.apply(need))

    def above(self, function: FunctionId, needs: tuple[Need, ...]) -> list[Point]:
        """Every point to which the needs are passed up."""
        starts = [(function, need) for need in needs]
        return closure(starts, lambda p: [(e.caller, n) for e, n in self.steps(p) if e.caller])

    def last_edges(self, function: FunctionId, needs: tuple[Need, ...]) -> list[Edge]:
        """The edges at which the needs are met."""
        points = self.above(function, needs)
        return [edge for each, need in points for edge in self._all(each) if not edge.apply(need)]


def few_at_a_time(first: Callable[[int], tuple[Edge, ...]]) -> Iterator[Edge]:
    """Since one is often enough, and each is slow to find."""
    done, limit = 0, 1
    while True:
        found = first(limit)
        yield from found[done:]
        if len(found) < limit:
            return
        done, limit = limit, limit * 2


def is_backward(edge: Edge) -> bool:
    return edge.entry == ENGINE


def closure[Node](start: list[Node], step: Callable[[Node], Iterable[Node]]) -> list[Node]:
    return list(reached(start, step))


def reached[Node](start: list[Node], step: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Nearest first. A node's step is taken only when the next node is asked for."""
    found = dict.fromkeys(start)
    queue = list(found)
    for each in queue:
        yield each
        for more in step(each):
            if more not in found:
                found[more] = None
                queue.append(more)
