"""Finds the launches, in files that were not named, with an open way through a file that was."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from devguard.linter.devices.model import Edge
from devguard.linter.devices.ways import Point, few_at_a_time, reached
from devguard.linter.driver.project import Project
from devguard.linter.driver.records import Pending
from devguard.linter.findings import FunctionId, Place


class Through:
    """Reads down from the named files first, so that only the callers on such a way are read."""

    def __init__(self, project: Project, named: set[str]) -> None:
        self._project, self._named, self._ways = project, named, project.ways()

    @cached_property
    def _files_above(self) -> dict[Place, set[str]]:
        """Each unit below the named files, with the files through which it is reached."""
        project, found = self._project, defaultdict[Place, set[str]](set)
        level = sorted({each for path in self._named for each in project.ask("starts", path)})
        found.update((each, set()) for each in level)
        while level:
            unknown = [each for each in level if not project.knows("below", *each)]
            project.on_all_cores(unknown, lambda each: project.ask("below", *each))
            reached = list[Place]()
            for above in level:
                for each in project.ask("below", *above):
                    reached += [each] * (each not in found and each[0] in project.records)
                    found[each].update(project.inputs("below", *above))
            level = sorted(reached)
        return found

    def is_below(self, function: FunctionId) -> bool:
        return function[:2] in self._files_above

    def is_on_a_way(self, launch: Pending) -> bool:
        return not self._named.isdisjoint(launch.helper_files) or any(self.open_edges(launch))

    def open_edges(self, launch: Pending) -> Iterator[Edge]:
        """Those of the launch's open ways that are in a named file, or rest on a guard of one.

        The nearest come first, and callers are read only as they are needed.
        """
        starts = [(launch.function, need) for need in launch.needs or ()]
        return (
            edge
            for function, need in reached(starts, self._up)
            for edge in self._edges(function)
            if self._is_named(edge) and self._ways.is_open(edge, need)
        )

    def _up(self, point: Point) -> list[Point]:
        function, need = point
        return [
            (e.caller, left) for e in self._edges(function) if e.caller for left in e.apply(need)
        ]

    def _is_named(self, edge: Edge) -> bool:
        return edge.path in self._named or not self._named.isdisjoint(edge.helper_files)

    def _edges(self, function: FunctionId) -> Iterator[Edge]:
        if not self.is_below(function):
            return iter(())
        files = (each for each in self._files_above[function[:2]] if each in self._project.records)
        within = frozenset({*files, function.path})
        return few_at_a_time(lambda limit: self._project.ask("edges", function, limit, within))
