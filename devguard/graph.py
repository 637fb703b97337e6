"""Collects as much of the call graph above the launches as their verdicts need."""

from collections.abc import Callable, Iterator

from devguard.findings import FunctionId
from devguard.summary import Node


class Graph:
    """Some functions and their callers, up to the first guard on each way."""

    def __init__(self, node: Callable[[FunctionId], Node], thorough: bool) -> None:
        self.nodes: dict[FunctionId, Node] = {}
        self._node = node
        self._thorough = thorough
        self._exposed: set[FunctionId] = set()

    def add(self, functions: list[FunctionId]) -> None:
        for function in functions:
            self._climb(function)
            # Where some callers are guarded, the report counts them all.
            node = self.nodes[function]
            is_safe = [c in self.nodes and c not in self._exposed for c in node.unguarded_callers]
            if any(is_safe[:1]) or any(edge.caller and edge.effect.decides for edge in node.edges):
                for caller in node.unguarded_callers:
                    self._climb(caller)

    def _climb(self, function: FunctionId) -> None:
        """Depth first. Unless thorough, it ends at the first entry point, which settles it."""
        trail: list[tuple[FunctionId | None, Iterator[FunctionId]]] = [(None, iter([function]))]
        while trail:
            caller = next(trail[-1][1], None)
            if caller is None:
                trail.pop()
                continue
            if caller not in self.nodes:
                node = self.nodes[caller] = self._node(caller)
                trail.append((caller, iter(node.unguarded_callers)))
                self._exposed.update([caller] * node.is_entry)
            if caller in self._exposed and not self._thorough:
                self._exposed.update(each for each, _ in trail if each)
                return
