"""The summaries of one package: from the last run where their inputs are unchanged, else afresh."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from devguard.analysis.package import Package
from devguard.analysis.tracking import with_inputs
from devguard.cache import Knowledge
from devguard.findings import FunctionId
from devguard.parallel import share
from devguard.summary import Carriers, FileSummary, Node
from devguard.ways import Ways

if TYPE_CHECKING:
    from devguard.summarise import Summariser

Question = tuple[Any, ...]
Answers = dict[Question, tuple[Any, int]]


class Project:
    def __init__(
        self,
        package: Package,
        fix_guard: str,
        old: Knowledge | None,
        progress: Callable[[int, int], None],
    ) -> None:
        self.package = package
        self.fix_guard = fix_guard
        changed = package.changes_since(old) if old else -1
        self._known: Answers = (
            {q: a for q, a in old.answers.items() if not a[1] & changed} if old else {}
        )
        self._fresh: Answers = {}  # worked out since the last batch was handed in
        self._used: Answers = {}
        self._exact: set[FunctionId] = set()
        self._carriers: Carriers = (
            self._ask(("carriers",), lambda: self._summariser.carriers())
            if package.has_carriers
            else Carriers({}, frozenset(), frozenset())
        )
        seeded = [path for path, module in package.modules.items() if module.record.seeds]
        paths = sorted({*seeded, *self._carriers.units})
        self._work_ahead(
            [path for path in paths if self._about_file(path) not in self._known], progress
        )
        self.files = {path: self._file(path) for path in paths}
        self.ways = self._find_ways()

    @cached_property
    def _summariser(self) -> "Summariser":
        from devguard.summarise import Summariser

        return Summariser(self.package, self.fix_guard)

    def _ask(self, question: Question, work: Callable[[], Any]) -> Any:
        if question not in self._known:
            self._known[question] = self._fresh[question] = with_inputs(work)
        self._used[question] = answer = self._known[question]
        return answer[0]

    def _about_file(self, path: str) -> Question:
        units, words, decorators = self._carriers
        return ("file", path, *units[path], words, decorators) if path in units else ("file", path)

    def _file(self, path: str) -> FileSummary:
        question = self._about_file(path)
        summary: FileSummary = self._ask(
            question, lambda: self._summariser.file(path, self._carriers)
        )
        return summary

    def _node(self, function: FunctionId) -> Node:
        exact = function in self._exact
        node: Node = self._ask(
            ("node", function, exact), lambda: self._summariser.node(function, exact)
        )
        return node

    def _above(
        self, functions: Iterable[FunctionId], found: dict[FunctionId, Node]
    ) -> dict[FunctionId, Node]:
        """Adds these functions and their callers, as far up as the first guard on each way."""
        stack = list(functions)
        while stack:
            function = stack.pop()
            if function not in found:
                node = found[function] = self._node(function)
                stack += [
                    edge.caller for edge in node.edges if edge.caller and not edge.effect.decides
                ]
        return found

    def _work_ahead(self, paths: list[str], progress: Callable[[int, int], None]) -> None:
        """Answers the questions about these files on all cores."""
        visited: dict[FunctionId, Node] = {}

        def work(path: str) -> tuple[Answers, dict[str, bytes]]:
            self._fresh = {}
            self._above(self._file(path).open_functions, visited)
            return self._fresh, self.package.outside

        if paths and self._summariser:  # loaded once, before forking
            for done, (_, (answers, outside)) in enumerate(share(paths, work), 1):
                self._known |= answers
                self.package.outside |= outside
                progress(done, len(paths))

    def _find_ways(self) -> Ways:
        functions = [each for summary in self.files.values() for each in summary.open_functions]
        while True:
            ways = Ways(self._above(functions, {}))
            # A rough edge from an unguarded caller is open whatever it really is. Others are not.
            doubtful = {
                function
                for function, edges in ways.edges.items()
                if any(edge.is_rough and not ways.is_open(edge) for edge in edges)
            }
            if not doubtful:
                return ways
            self._exact |= doubtful

    def knowledge(self) -> Knowledge:
        records = {path: module.record for path, module in self.package.modules.items()}
        return Knowledge(records, self._used, self.package.outside)
