"""Builds the scopes of a unit while its tree is visited, and keeps the place in its text.

libcst's position metadata costs three times the parse. So the visitors go through the tokens in
the order of the text, and move a cursor past each word, literal and bracket.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from devguard.linter.syntax.targets import Slot, Target, unpacked
from devguard.linter.syntax.terms import (
    NONE,
    Call,
    Define,
    Jump,
    Name,
    Param,
    Scope,
    Statement,
    Step,
    Store,
    Term,
    Test,
)
from devguard.linter.syntax.variables import Variables


class Builder:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.scopes = [Scope("top", "", None, 0)]
        self.now = Variables(self.scopes[0])
        self.statement: Statement | None = None
        self._nesting = 0

    def skip(self, token: str) -> None:
        self.at = self.text.index(token, self.at) + len(token)

    def add(self, call: Call) -> Call:
        self.now.steps.append(call)
        self.now.scope.calls.append(call)
        return call

    def _under(self, test: Test, read: Callable[[], Term]) -> tuple[Term, list[Step]]:
        """Reads a part of an expression that runs only on a condition."""
        now, steps = self.now, list[Step]()
        outer = now.path, now.steps
        # A long chain of conditions would make the paths quadratic. Dropping one is always safe.
        now.path, now.steps = (*now.path, test) if self._nesting < 50 else now.path, steps
        self._nesting += 1
        term = read()
        self._nesting -= 1
        now.path, now.steps = outer
        return term, steps

    def _suspend(self) -> None:
        statement = self.statement
        while statement:
            statement.suspends, statement = True, statement.parent

    def _yield(self, value: Term) -> None:
        self._suspend()
        jump = Jump("yield", value, self.now.path)
        self.now.steps.append(jump)
        self.now.scope.yields.append(jump)

    def dropped(self, term: Term) -> Term:
        self.now.scope.others.append(term)
        return term

    @contextmanager
    def scope(self, kind: str, name: str, params: list[Param]) -> Iterator[Scope]:
        outer = self.now, self.statement, self._nesting
        scope = Scope(kind, name, self.now.scope, len(self.scopes), self.at, params=params)
        scope.define, scope.captured = Define(scope), self.now.held.copy()
        scope.bindings = {each.name: [each] for each in params}
        self.scopes.append(scope)
        self.now.scope.children.append(scope)
        self.now, self.statement, self._nesting = Variables(scope), None, 0
        self.now.held = {each.name: each for each in params}
        yield scope
        self.finish()
        shared = self.now.shared | {n for n, how in scope.declared.items() if how == "nonlocal"}
        self.now, self.statement, self._nesting = outer
        self.now.shared |= shared

    def finish(self) -> None:
        now = self.now
        if now.is_reached:
            self.leave("return", NONE)
        now.scope.end = self.at
        # A function's own variables end with it.
        is_kept = now.scope.stores or now.scope.kind in ("top", "class")
        now.scope.final = now.merge(now.exits, 0, self.at) if now.exits and is_kept else {}

    def leave(self, kind: str, value: Term) -> None:
        now = self.now
        jump = Jump(kind, value, now.path)
        now.steps.append(jump)
        if kind == "return":
            now.scope.returns.append(jump)
            now.exits += now.here()
        elif value is not NONE:
            self.dropped(value)
        if now.loops and kind != "raise":
            now.loops[-1][kind] += now.here()
        now.is_reached = False

    def assign(self, target: Target, value: Term, start: int) -> None:
        now = self.now
        for slot, part in unpacked(target, value):
            if isinstance(slot, str):
                if slot not in now.scope.declared:
                    now.bind(slot, part, self.at)
                    continue
                slot = Slot(Name(slot), slot)
            now.scope.stores.append(Store(slot.term, part, start, self.at, now.path))
            if slot.key:
                now.bind(slot.key, part, self.at, slot.term)
