"""What taking one side of a test does to the state."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from devguard.linter.devices.conditions import NEVER, Conditions, identity
from devguard.linter.devices.model import Ambient, Cause
from devguard.linter.devices.placement import devices_of
from devguard.linter.devices.state import Situation, State, joined
from devguard.linter.semantic.values import Frame, Written
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Call,
    Name,
    Op,
    Term,
    bare,
    last_name,
    spelling,
)

if TYPE_CHECKING:
    from devguard.linter.devices.flow import Flow

_MAX_FACTS = 3


class Branches:
    def __init__(self, flow: Flow) -> None:
        package, budget, self._flow = flow.plain.package, flow.plain.budget, flow
        self._assuming = cache(lambda facts: Conditions(package, budget, flow.backend, dict(facts)))

    def taking(self, test: Term, truth: bool, frame: Frame, state: State) -> State:
        """The situations in which the test may have this outcome, with what it then proves."""
        if any(each.facts for each in state):
            state = tuple(each for each in state if self._is_possible(test, truth, frame, each))
        for known, other in self._equalities(test, truth, frame, 3):
            was, now = (devices_of(self._flow.placement.device(*each)) for each in (known, other))
            cause = Cause(f"a test of `{spelling(other.term)}`")
            if len(now) == 1 and not isinstance(device := next(iter(now)), Ambient):
                state = joined(
                    each.change(device=device, cause=cause)
                    if isinstance(each.current.device, Ambient) and was == {each.current.device}
                    else each
                    for each in state
                )
        return state

    def _is_possible(self, test: Term, truth: bool, frame: Frame, situation: Situation) -> bool:
        if self._assuming(situation.facts).odds(test, frame)[truth] is not NEVER:
            return True
        return self._assuming(frozenset()).odds(test, frame)[truth] is NEVER  # dead code is checked

    def _equalities(
        self, test: Term, truth: bool, frame: Frame, depth: int
    ) -> Iterator[tuple[Written, Written]]:
        """A read of the current device, and what this outcome proves it equal to."""
        for term, outcome in terms.holds((terms.Test(test, truth),)):
            if isinstance(term, Call) and depth and self._may_ask(term, frame):
                if len(values := self._flow.evaluator.values(term, frame)) == 1:
                    inner = [each for each in values if isinstance(each, Written)]
                    yield from (
                        e for v in inner for e in self._equalities(v[0], outcome, v[1], depth - 1)
                    )
            elif isinstance(term, Op) and term.name == ("Equal" if outcome else "NotEqual"):
                for known, other in (term.operands, term.operands[::-1]):
                    names = (last_name(t.func) for t in terms.walk(known) if isinstance(t, Call))
                    is_read = not self._flow.setters.isdisjoint(names) or _is_plain_call(
                        bare(known)
                    )
                    if is_read and self._flow.conditions.kinds(known, frame) == {"current"}:
                        yield Written(known, frame), Written(other, frame)

    def _may_ask(self, call: Call, frame: Frame) -> bool:
        """Whether it may be a test, written in this file, of which device is current."""
        module = frame.definition.module
        words = self._flow.evaluator.frameworks.words("current-device")
        units = module.candidates(call.func.name) if isinstance(call.func, Name) else ()
        return any(unit in module.mentions(word) for unit in units for word in words)


def _is_plain_call(term: Term) -> bool:
    """Such as a project's own name for `current_device()`."""
    return isinstance(term, Call) and isinstance(term.func, Name) and not term.arguments


def knowing(state: State, test: Term, truth: bool, frame: Frame) -> State:
    facts = [
        (identity(t, frame), outcome) for t, outcome in terms.holds((terms.Test(test, truth),))
    ]
    return tuple(
        each._replace(facts=each.facts.union(facts)) if len(each.facts) < _MAX_FACTS else each
        for each in state
    )
