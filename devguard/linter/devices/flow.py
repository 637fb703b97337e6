"""The one pass over a function's steps, which gives each call the state that it may run in."""

from collections.abc import Callable
from typing import NamedTuple

from devguard.linter.devices.branches import Branches, knowing
from devguard.linter.devices.calls import Calls
from devguard.linter.devices.conditions import LIVE, Conditions
from devguard.linter.devices.contexts import Contexts
from devguard.linter.devices.model import Ambient, Devices
from devguard.linter.devices.placement import Placement
from devguard.linter.devices.state import Current, Situation, State, joined
from devguard.linter.devices.streams import Streams
from devguard.linter.semantic.evaluator import Evaluator, Reach
from devguard.linter.semantic.values import Frame, Function, Suspended, maker_of
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Call,
    If,
    Jump,
    Loop,
    Name,
    Op,
    Step,
    Term,
    Try,
    With,
    bare,
)

# How a block may end: "next", "break", "continue", "exhaust", "raise", or a `return`.
# A `yield` is listed too, with the state in which it is reached.
Ends = dict[str | Jump, State]
_MAX_ROUNDS = 8


class Run(NamedTuple):
    returned: State
    raised: State
    yielded: State


class Trace:
    def __init__(self, entry: State) -> None:
        self.entry = entry
        self.before: dict[Term, State] = {}
        self.switches: list[Call] = []
        self.run = Run(entry, (), entry)


def _merge(into: Ends, more: Ends) -> Ends:
    for kind, state in more.items():
        known = into.get(kind)
        into[kind] = joined(known, state) if known and known is not state else state
    return into


class Flow:
    """`setters` are the words by which a call may change the device, or ask which is current.

    `plain` weighs no conditions, which makes it the quick way to rule something out.
    """

    def __init__(self, plain: Evaluator, setters: frozenset[str], backend: str) -> None:
        package, budget = plain.package, plain.budget
        self.plain, self.conditions = plain, Conditions(package, budget, backend, None)
        self.evaluator, self.backend = self.conditions.evaluator, backend
        placing = Evaluator(
            package, budget, self.conditions.choose_places, Reach.FUNCTIONS, self.evaluator
        )
        self.placement = Placement(placing, self.current)
        self.streams = Streams(self.evaluator, self.placement)
        self.contexts, self.calls, self._branches = Contexts(self), Calls(self), Branches(self)
        self.setters, self._roles = setters, package.frameworks.roles
        self._traces: dict[Frame, Trace] = {}
        self._is_still: dict[Frame, bool] = {}
        self._done: dict[tuple[int, Frame, State], Ends] = {}

    def trace(self, frame: Frame) -> Trace:
        if frame not in self._traces:
            entry: State = (Situation(Current(Ambient(frame.definition.id))),)
            if frame.call and frame.caller:
                entry = self.before(frame.call, frame.caller)
            if frame not in self._traces:
                self._traces[frame] = trace = Trace(entry)
                trace.run = self.run(frame, entry)
                self.placement.forget() if trace.before else None
        return self._traces[frame]

    def before(self, site: Term, frame: Frame) -> State:
        trace = self.trace(frame)
        return trace.before.get(site) or trace.entry

    def current(self, call: Call, frame: Frame) -> Devices:
        return frozenset([each.current.device for each in self.before(call, frame)])

    def at(self, site: Call | With | Op, frame: Frame) -> State:
        """Empty where a function that has a guard skips it because nothing can go wrong."""
        state, trace = self.before(site, frame), self.trace(frame)
        path = site.path if isinstance(site, Call | With) else ()
        has_guard = any(
            s.current.device != trace.entry[0].current.device
            for t in trace.before.values()
            for s in t
        )
        if has_guard and state == trace.entry and self.conditions.is_harmless(path, frame):
            return ()
        return state

    def run(self, frame: Frame, state: State) -> Run:
        trace = self._traces.setdefault(frame, Trace(state))
        trace.entry = joined(trace.entry, state)
        if self.is_still(frame):
            return Run(state, state, state)
        ends = self._block(frame.scope.steps, frame, state)
        returned, yielded = (
            self._most_likely({j: s for j, s in ends.items() if _is_jump(j, kind)}, frame)  # type: ignore[misc]
            for kind in ("return", "yield")
        )
        return Run(returned, ends.get("raise", ()), yielded)

    def _most_likely(self, states: dict[Jump, State], frame: Frame) -> State:
        if len({frozenset(each.current for each in state) for state in states.values()}) > 1:
            levels = {jump: self.conditions.level(jump.path, frame) for jump in states}
            states = {j: each for j, each in states.items() if levels[j] == max(levels.values())}
        return joined(*states.values())

    def is_still(self, frame: Frame) -> bool:
        """Whether nothing in it can change the state, as in most functions."""
        if frame not in self._is_still:
            self._is_still[frame] = True  # for a function that calls itself
            self._is_still[frame] = not self._may_change(frame)
        return self._is_still[frame]

    def _may_change(self, frame: Frame) -> bool:
        scope = frame.scope
        if any(self.contexts.may_switch(each.context, frame) for each in scope.withs):
            return True
        if any(self.calls.may_switch(call, frame) for call in scope.calls):
            return True
        items = [each for each in scope.others if isinstance(each, Op) and each.name == terms.ITEM]
        return any(self._generators(each.operands[0], frame) for each in items)

    def _block(self, steps: list[Step], frame: Frame, state: State) -> Ends:
        """Loops and `finally` come back to a block, most often with the same state."""
        key = id(steps), frame, state
        if key not in self._done:
            self._done[key] = self._steps(steps, frame, state)
        return self._done[key].copy()

    def _steps(self, steps: list[Step], frame: Frame, state: State) -> Ends:
        ends: Ends = {}
        is_reached = True
        for step in steps:  # dead code is checked too, in the last state that was reached
            found = _STEPS[type(step)](self, step, frame, state)
            after = found.pop("next", ())
            _merge(ends, found if is_reached else {})
            state, is_reached = after or state, is_reached and bool(after)
        return _merge(ends, {"next": state} if is_reached else {})

    def _note(self, site: Term, frame: Frame, state: State) -> None:
        before = self._traces[frame].before
        before[site] = joined(before[site], state) if site in before else state

    def _call(self, call: Call, frame: Frame, state: State) -> Ends:
        self._note(call, frame, state)
        for each in call.args:
            if terms.is_starred(each):
                self._note(each, frame, state)
        raised: list[State] = []
        may_switch = self.calls.may_switch(call, frame)
        after = self.calls.after(call, frame, state, raised) if may_switch else None
        if after is None:
            return {"next": state, "raise": state}
        if after != state:
            self._traces[frame].switches.append(call)
        return {"next": after, "raise": joined(*raised)} if any(raised) else {"next": after}

    def _jump(self, jump: Jump, frame: Frame, state: State) -> Ends:
        if jump.kind == "yield":
            self._note(jump.value, frame, state)
            return {"next": state, "raise": state, jump: state}
        if jump.kind != "return":
            return {jump.kind: state}
        self._note(bare(jump.value), frame, state) if isinstance(bare(jump.value), Op) else None
        return {jump: state}

    def _if(self, step: If, frame: Frame, state: State) -> Ends:
        blocks = (step.otherwise, step.then)
        entries = [self._branches.taking(step.test, truth, frame, state) for truth in (False, True)]
        sides = [
            self._block(b, frame, e) if e else {} for b, e in zip(blocks, entries, strict=True)
        ]
        nexts = [side.pop("next", ()) for side in sides]
        if "exhaust" in sides[0] and isinstance(bare(step.test), terms.Const):  # `while True:`
            sides[0].clear()
        if all(nexts) and {s[:2] for s in nexts[0]} != {s[:2] for s in nexts[1]}:
            odds = self.conditions.odds(step.test, frame)
            if odds[0] != odds[1]:
                sides[odds[0] > odds[1]].clear()
                nexts[odds[0] > odds[1]] = ()
            elif step.test is not terms.OPAQUE:
                nexts = [knowing(each, step.test, bool(n), frame) for n, each in enumerate(nexts)]
        ends = _merge(*sides)
        return ends | {"next": joined(*nexts)} if any(nexts) else ends

    def _loop(self, loop: Loop, frame: Frame, state: State) -> Ends:
        known = frozenset().union(*(each.facts for each in state))
        start, ends, held = state, Ends(), self._generators(loop.over, frame)
        for _ in range(_MAX_ROUNDS):
            if loop.over:
                for user in frame.scope.users.get(loop.over, ()):
                    self._note(user, frame, state) if isinstance(user, Op) else None
            inside = self.contexts.enter(loop.over, frame, state) if held and loop.over else state
            ends = self._block(loop.body, frame, inside)
            again = joined(ends.pop("next", ()), ends.pop("continue", ()))
            again = self.contexts.leave(held, frame, again)
            # A condition may come out otherwise in the next round.
            again = joined(state, (each._replace(facts=each.facts & known) for each in again))
            if again == state:
                break
            state = again
            self.placement.forget()
        exhausted = ends.pop("exhaust", ()) if loop.over is None else state
        broken = self.contexts.leave(held, frame, ends.pop("break", ()))
        if broken and broken != start and self.conditions.odds(loop.found, frame)[False] < LIVE:
            exhausted = ()
        _merge(ends, self._block(loop.otherwise, frame, exhausted) if exhausted else {})
        return _merge(ends, {"next": broken} if broken else {})

    def _generators(self, over: Term | None, frame: Frame) -> tuple[Suspended, ...]:
        """A generator that yields inside a guard lends its device to the loop's body."""
        call = over and bare(over)
        is_plain = isinstance(call, Call) and (
            isinstance(call.func, Name) or isinstance(bare(getattr(call.func, "base", call)), Name)
        )
        values = self.plain.values(call.func, frame) if isinstance(call, Call) and is_plain else ()
        if not over or not any(
            isinstance(v, Function) and v.definition.scope.yields for v in values
        ):
            return ()
        found = self.evaluator.values(over, frame)
        return tuple(v for v in found if isinstance(v, Suspended) and not self.is_still(v.frame))

    def _with(self, step: With, frame: Frame, state: State) -> Ends:
        self._note(step, frame, state)
        if not self._matters(step, frame):
            return self._block(step.body, frame, state)
        inside = self.contexts.enter(step.context, frame, state)
        keys = self.evaluator.values(step.context, frame)
        ends = self._block(step.body, frame, inside)
        ends = {
            k: s if _is_jump(k, "yield") else self.contexts.leave(keys, frame, s)
            for k, s in ends.items()
        }
        if "raise" in ends and any("suppressors" in self._roles(maker_of(each)) for each in keys):
            _merge(ends, {"next": ends["raise"]})
        return ends

    def _matters(self, step: With, frame: Frame) -> bool:
        """Whether the context may switch, look as if it did, or change what happens at its end."""
        names = [getattr(each, "name", "") for each in self.plain.values(step.context, frame)]
        return self.contexts.may_switch(step.context, frame) or any(
            self._roles(name) & {"exit-stacks", "suppressors"} for name in names
        )

    def _try(self, step: Try, frame: Frame, state: State) -> Ends:
        ends = self._block(step.body, frame, state)
        done, failed = ends.pop("next", ()), ends.get("raise") or state
        _merge(ends, self._block(step.otherwise, frame, done) if done else {})
        for handler in step.handlers:
            _merge(ends, self._block(handler, frame, failed))
        found: Ends = {}
        for kind, each in ends.items():
            after: Ends = (
                {"next": each} if _is_jump(kind, "yield") else self._block(step.final, frame, each)
            )
            if "next" in after:
                _merge(found, {kind: after.pop("next")})
            after.pop("raise", None)  # a restore need not expect the clean-up before it to fail
            _merge(found, after)
        return found


def _is_jump(end: str | Jump, kind: str) -> bool:
    return isinstance(end, Jump) and end.kind == kind


_STEPS: dict[type, Callable[..., Ends]] = {
    Call: Flow._call,
    Jump: Flow._jump,
    If: Flow._if,
    Loop: Flow._loop,
    With: Flow._with,
    Try: Flow._try,
}
