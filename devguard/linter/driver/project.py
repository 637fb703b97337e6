"""Answers about one package: from the last run where their inputs are unchanged, else afresh."""

import os
import pickle
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from devguard.linter.devices.model import Edge
from devguard.linter.devices.ways import Ways
from devguard.linter.driver.cache import Answers, Knowledge, Question, unpickled
from devguard.linter.driver.memory import collect, text_allowed
from devguard.linter.driver.parallel import share
from devguard.linter.semantic.files import Record, fingerprint
from devguard.linter.semantic.memo import Search, touch_all, with_inputs

if TYPE_CHECKING:
    from devguard.linter.semantic.package import Package

_BLANK = Record(None)
_TEXT_ONLY = ("setters", "own_setters", "below", "starts")  # they do not depend on the setters


class Project:
    """With `is_reference`, nothing is left unparsed because of its text."""

    def __init__(
        self,
        records: dict[str, Record],
        open_package: Callable[[], Package],
        old: Knowledge | None,
        progress: Callable[[int, int], None],
        is_reference: bool,
    ) -> None:
        self.records, self.is_reference = records, is_reference
        self.searches: dict[object, Search[Edge]] = {}
        self.pause: Callable[[], object] = int  # the server raises from it; what is known is kept
        self._open_package, self._progress = open_package, progress
        self._package: Package | None = None
        self._outside: dict[str, bytes] = {}
        self._known: Answers = {}
        self._fresh: Answers = {}  # worked out since a worker last handed in
        self._values: dict[Question, Any] = {}
        if old and all(fingerprint(path) == before for path, before in old.outside.items()):
            changed = _changed_inputs(old.records, records)
            self._outside = dict(old.outside)
            self._known = {q: a for q, a in old.answers.items() if changed.isdisjoint(a[1])}
            if ("setters",) not in self._known:
                before = old.answers.get(("setters",))
                if not before or unpickled(before[0]) != self.ask("setters"):
                    self._known = {q: a for q, a in self._known.items() if q[0] in _TEXT_ONLY}

    @property
    def package(self) -> Package:
        """A run in which nothing has changed does not even import it."""
        if self._package is None:
            self._package = self._open_package()
            self._package.outside = self._outside
        return self._package

    @property
    def setters(self) -> frozenset[str]:
        """Not an input of any answer, since all are dropped if it changes."""
        found: frozenset[str] = self._value(("setters",))[1]
        return found

    def setters_of(self, path: str) -> frozenset[str]:
        found: frozenset[str] = self._value(("setters",))[0].get(path, frozenset())
        return found

    @staticmethod
    def folder_of(path: str) -> str:
        return path.rpartition(os.sep)[0]

    def knowledge(self) -> Knowledge:
        return Knowledge(self.records, self._known, self._outside)

    def knows(self, *question: Any) -> bool:
        return question in self._known

    def ask(self, *question: Any) -> Any:
        value = self._value(question)
        touch_all(self._known[question][1])
        return value

    def remember[Answer](self, question: Question, work: Callable[[], Answer]) -> Answer:
        """For work whose inputs are not traced: its answer holds until any file changes."""
        if question not in self._known:
            self._values[question] = work()
            self._known[question] = pickle.dumps(self._values[question]), ("any file",)
        found: Answer = self._value(question)
        return found

    def inputs(self, *question: Any) -> tuple[str, ...]:
        return self._known[question][1]

    def _value(self, question: Question) -> Any:
        self.pause()
        if question not in self._known:
            work = getattr(import_module("devguard.linter.driver.questions"), question[0])
            value, inputs = with_inputs(lambda: work(self, *question[1:]), is_apart=True)
            self._known[question] = self._fresh[question] = pickle.dumps(value), inputs
            self._values[question] = value
        elif question not in self._values:
            self._values[question] = unpickled(self._known[question][0])
        return self._values[question]

    def let_go(self) -> None:
        """Of the files that were read. The answers stay."""
        self.package.let_go()
        self.searches.clear()

    def ways(self) -> Ways:
        return Ways(partial(self.ask, "edges"), partial(self.ask, "is_named_in_a_with"))

    def on_all_cores[Item](self, items: list[Item], ask: Callable[[Item], object]) -> None:
        def work(item: Item) -> tuple[Answers, dict[str, bytes]]:
            self._fresh = {}
            ask(item)
            if self._package and self._package.bytes_held > text_allowed(len(items)):
                self.let_go()
                collect(keeps_parses=False)
            return self._fresh, self._outside

        if items:  # once, before forking
            import_module("devguard.linter.driver.questions")
            import_module("devguard.linter.syntax.statements")
        for done, (_, (answers, outside)) in enumerate(share(items, work), 1):
            self._known |= answers
            self._outside |= outside
            self._progress(done, len(items))


def _changed_inputs(old: dict[str, Record], new: dict[str, Record]) -> set[str]:
    changed = set[str]()
    for path in old.keys() | new.keys():
        before, now = old.get(path, _BLANK), new.get(path, _BLANK)
        if before is now or (before.digest == now.digest and _BLANK not in (before, now)):
            continue
        changed |= {path, "any file"}
        if _BLANK in (before, now):
            changed.update(f"exists {part}" for part in path.removesuffix(".py").split(os.sep))
        for kind in ("imported", "attributes"):
            words = {*getattr(before, kind).split()} ^ {*getattr(now, kind).split()}
            changed.update(f"{kind} {word}" for word in words)
    return changed
