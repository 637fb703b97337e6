"""The summaries of one package: from the last run where their inputs are unchanged, else afresh."""

from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from devguard.analysis.package import Package
from devguard.analysis.tracking import with_inputs
from devguard.cache import Knowledge
from devguard.findings import FunctionId
from devguard.parallel import share
from devguard.summary import Carriers, FileSummary, Node
from devguard.ways import Ways

if TYPE_CHECKING:
    from devguard.summarise import Summariser

_SMALL_PACKAGE = 100  # files
Item = TypeVar("Item")
Question = tuple[Any, ...]
Answers = dict[Question, tuple[Any, int]]


class Project:
    def __init__(
        self,
        package: Package,
        fix_guard: str,
        old: Knowledge | None,
        progress: Callable[[int, int], None],
        thorough: bool,
    ) -> None:
        self._thorough = thorough or len(package.modules) <= _SMALL_PACKAGE
        self.package = package
        self.fix_guard = fix_guard
        changed = package.changes_since(old) if old else -1
        self._known: Answers = (
            {q: a for q, a in old.answers.items() if not a[1] & changed} if old else {}
        )
        self._fresh: Answers = {}  # worked out since the last batch was handed in
        self._exact: set[FunctionId] = set()
        self._progress = progress
        self._carriers = Carriers({}, frozenset(), frozenset())
        hits = {path: m.record.hits for path, m in package.modules.items() if m.record.hits}
        if any(each.may_carry for each in hits.values()):
            # Workers start on the other files meanwhile, on a cold run.
            others = [path for path, each in hits.items() if not each.may_carry]
            self._summarise(others * (not old), self._find_carriers)
        paths = sorted({*hits, *self._carriers.units})
        self._summarise(paths)
        self.files = {path: self._file(path) for path in paths}
        self.ways = self._find_ways()

    @cached_property
    def _summariser(self) -> "Summariser":
        from devguard.summarise import Summariser

        return Summariser(self.package, self.fix_guard)

    def _ask(self, question: Question, work: Callable[[], Any]) -> Any:
        if question not in self._known:
            self._known[question] = self._fresh[question] = with_inputs(work)
        return self._known[question][0]

    def _about_file(self, path: str) -> Question:
        units, words, decorators = self._carriers
        return ("file", path, *units[path], words, decorators) if path in units else ("file", path)

    def _file(self, path: str) -> FileSummary:
        question = self._about_file(path)
        summary: FileSummary = self._ask(
            question, lambda: self._summariser.file(path, self._carriers)
        )
        return summary

    def _about_function(self, function: FunctionId) -> Question:
        return "node", function, function in self._exact, self._thorough

    def _node(self, function: FunctionId) -> Node:
        question = self._about_function(function)
        node: Node = self._ask(question, lambda: self._summariser.node(*question[1:]))
        return node

    def _explore(
        self, function: FunctionId, found: dict[FunctionId, Node], exposed: set[FunctionId]
    ) -> None:
        """Adds the function and its callers, up to the first guard on each way.

        Unless `thorough`, one unguarded way settles the matter, and the search ends there.
        """
        trail: list[tuple[FunctionId | None, Iterator[FunctionId]]] = [(None, iter([function]))]
        while trail:
            caller = next(trail[-1][1], None)
            if caller is None:
                trail.pop()
                continue
            if caller not in found:
                node = found[caller] = self._node(caller)
                trail.append((caller, iter(node.unguarded_callers)))
                exposed.update([caller] * node.is_entry)
            if caller in exposed and not self._thorough:
                exposed.update(each for each, _ in trail if each)
                return

    def _graph(
        self, functions: list[FunctionId], found: dict[FunctionId, Node], exposed: set[FunctionId]
    ) -> dict[FunctionId, Node]:
        for function in functions:
            self._explore(function, found, exposed)
            # Where some callers are guarded, the report counts them all.
            node = found[function]
            is_safe = [each in found and each not in exposed for each in node.unguarded_callers]
            if any(is_safe[:1]) or any(edge.caller and edge.effect.decides for edge in node.edges):
                for caller in node.unguarded_callers:
                    self._explore(caller, found, exposed)
        return found

    def _find_carriers(self) -> None:
        self._carriers = self._ask(("carriers",), lambda: self._summariser.carriers())

    def _summarise(self, paths: list[str], first: Callable[[], None] = lambda: None) -> None:
        """Answers the open questions about these files, and about the ways into them."""
        found, exposed = dict[FunctionId, Node](), set[FunctionId]()
        paths = [path for path in paths if self._about_file(path) not in self._known]
        self._on_all_cores(
            paths, lambda path: self._graph(self._file(path).open_functions, found, exposed), first
        )

    def _on_all_cores(
        self,
        items: list[Item],
        ask: Callable[[Item], object],
        first: Callable[[], None] = lambda: None,
    ) -> None:
        def work(item: Item) -> tuple[Answers, dict[str, bytes]]:
            self._fresh = {}
            ask(item)
            return self._fresh, self.package.outside

        if items:
            import_module("devguard.summarise")  # once, before forking
        for done, (_, (answers, outside)) in enumerate(share(items, work, first), 1):
            self._known |= answers
            self.package.outside |= outside
            self._progress(done, len(items))

    def _find_ways(self) -> Ways:
        functions = [each for summary in self.files.values() for each in summary.open_functions]
        while doubtful := (ways := Ways(self._graph(functions, {}, set()))).doubtful():
            self._exact.update(doubtful)
            self._on_all_cores(
                [f for f in doubtful if self._about_function(f) not in self._known], self._node
            )
        return ways

    def knowledge(self) -> Knowledge:
        records = {path: module.record for path, module in self.package.modules.items()}
        return Knowledge(records, self._known, self.package.outside)
