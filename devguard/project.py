"""The summaries of one package: from the last run where their inputs are unchanged, else afresh."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from devguard.analysis.package import Package
from devguard.analysis.tracking import with_inputs
from devguard.cache import Knowledge
from devguard.findings import FunctionId
from devguard.graph import Graph
from devguard.parallel import share
from devguard.summary import NO_CARRIERS, Carriers, FileSummary, Node
from devguard.ways import Ways

if TYPE_CHECKING:
    from devguard.summarise import Summariser

_SMALL_PACKAGE = 100  # files
Item = TypeVar("Item")
Question = tuple[Any, ...]  # the name of a method of `Summariser`, then its arguments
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
        """With `thorough`, every way to each launch is found. Else one unguarded way will do."""
        self.package = package
        self.fix_guard = fix_guard
        self._progress = progress
        self._thorough = thorough or len(package.modules) <= _SMALL_PACKAGE
        changed = package.changes_since(old) if old else 0
        self._known: Answers = (
            {q: a for q, a in old.answers.items() if not a[1] & changed} if old else {}
        )
        self._fresh: Answers = {}  # worked out since a worker last handed in
        self._exact: set[FunctionId] = set()
        self.files = self._summarise_files()
        self.ways = self._find_ways()

    def knowledge(self) -> Knowledge:
        records = {path: module.record for path, module in self.package.modules.items()}
        return Knowledge(records, self._known, self.package.outside)

    @cached_property
    def _summariser(self) -> "Summariser":
        from devguard.summarise import Summariser

        return Summariser(self.package, self.fix_guard)

    def _ask(self, *question: Any) -> Any:
        if question not in self._known:
            method = getattr(self._summariser, question[0])
            self._known[question] = self._fresh[question] = with_inputs(
                lambda: method(*question[1:])
            )
        return self._known[question][0]

    def _on_all_cores(self, items: list[Item], ask: Callable[[Item], object]) -> None:
        def work(item: Item) -> tuple[Answers, dict[str, bytes]]:
            self._fresh = {}
            ask(item)
            return self._fresh, self.package.outside

        if items:
            import_module("devguard.summarise")  # once, before forking
        for done, (_, (answers, outside)) in enumerate(share(items, work), 1):
            self._known |= answers
            self.package.outside |= outside
            self._progress(done, len(items))

    def _summarise_files(self) -> dict[str, FileSummary]:
        hits = {path: m.record.hits for path, m in self.package.modules.items() if m.record.hits}
        starts = [path for path, each in hits.items() if each.may_carry]
        graph = Graph(self._node, self._thorough)

        def carriers(paths: list[str]) -> dict[str, Carriers]:
            return _by_file([self._ask("carriers", path) for path in paths])

        def summarise(path: str, its: Carriers) -> None:
            graph.add(self._ask("file", path, its).open_functions)

        def alone(path: str) -> None:
            """Most files are handed no launcher by another, so this is their final summary."""
            summarise(path, carriers([path] * hits[path].may_carry).get(path, NO_CARRIERS))

        summarised = {question[1] for question in self._known if question[0] == "file"}
        self._on_all_cores([path for path in hits if path not in summarised], alone)
        final = dict.fromkeys(hits, NO_CARRIERS) | carriers(starts)
        left = [item for item in final.items() if ("file", *item) not in self._known]
        self._on_all_cores(left, lambda item: summarise(*item))
        return {path: self._ask("file", path, final[path]) for path in sorted(final)}

    def _node(self, function: FunctionId) -> Node:
        node: Node = self._ask("node", function, function in self._exact, self._thorough)
        return node

    def _find_ways(self) -> Ways:
        functions = [each for summary in self.files.values() for each in summary.open_functions]
        while True:
            graph = Graph(self._node, self._thorough)
            graph.add(functions)
            ways = Ways(graph.nodes)
            if not (doubtful := ways.doubtful()):
                return ways
            self._exact.update(doubtful)
            unknown = [f for f in doubtful if ("node", f, True, self._thorough) not in self._known]
            self._on_all_cores(unknown, self._node)


def _by_file(spreads: list[Carriers]) -> dict[str, Carriers]:
    """What each file is reached by."""
    found: dict[str, Carriers] = defaultdict(lambda: NO_CARRIERS)
    for spread in spreads:
        for path, unit in spread.units:
            units, words, decorators = found[path]
            found[path] = Carriers(
                units | {(path, unit)}, words | spread.words, decorators | spread.decorators
            )
    return found
